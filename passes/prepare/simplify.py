"""Put a graph in the small vocabulary that later passes expect, and share repeated work.

Leaves `reshape` and `permute` as the only rearrangements, and no copies, no-op views or dead nodes.
Shards have other strides than the traced tensors, and `reshape`, unlike `view`, accepts any.

    t(t(w))  =>  w        view(clone(x))  =>  reshape(x)        ones_like(loss)  =>  full([], 1)
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.build import full, replace_node
from shardfx.compiler.ir.graph import TensorType, argument, body, call, info, remove_dead, shape, tensor_type
from shardfx.compiler.ir.queries import REARRANGEMENTS, is_cast, sum_terms
from shardfx.compiler.ops.kernels import KERNELS
from shardfx.compiler.rules import rule_for
from shardfx.compiler.rules.factories import FILLS, fill_value
from shardfx.compiler.rules.views import PERMUTES, RESHAPES, permutation

aten = torch.ops.aten

_COPIES = {aten.clone.default, aten.alias.default, aten.detach.default, aten.lift_fresh_copy.default}
# These are the identity when they keep their operand's shape and dtype.
_MAYBE_IDENTITY = {aten.expand.default, aten.slice.Tensor, aten.slice_backward.default, aten._to_copy.default}
_NLL_BACKWARDS, _MEAN = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default), 1
_PRODUCTS = {aten.mm.default, aten.bmm.default}


def simplify(graph: fx.Graph, device: torch.device) -> None:
    seen: dict[Hashable, fx.Node] = {}
    for node in body(graph):
        with graph.inserting_before(node):
            better = _rewrite(node, device)
        if better is node or better.next is node:
            better = seen.setdefault(_value_key(better), better) if better.op == "call_function" else better
        if better is not node:
            replace_node(node, better)
    remove_dead(graph)


def _rewrite(node: fx.Node, device: torch.device) -> fx.Node:
    target = node.target
    if target in RESHAPES:
        return _reshape(node)
    if target in PERMUTES:
        return _permute(node)
    # A tensor without elements depends on nothing, and must not be taken for a sum to be reduced.
    if target in FILLS or (_is_empty(node) and node.all_input_nodes and not info(node).port):
        fill = fill_value(target, node.args, node.kwargs) if target in FILLS else 0
        return full(node.graph, fill, device, info(node))
    if _is_identity(node, device):
        # An op without a rule is given the strides that it was traced with, so those must stay known.
        source = node.all_input_nodes[0]
        if tensor_type(source).stride == tensor_type(node).stride or not any(map(_is_opaque, node.users)):
            return source
    if target in _NLL_BACKWARDS and argument(node, "reduction") != _MEAN:
        _forget_count(node, device)
    if narrow := _cast_back(node):
        return narrow
    if target is aten.add.Tensor and info(node).phase == "backward":
        return _group_products(node)
    return node


def _forget_count(node: fx.Node, device: torch.device) -> None:
    """Replace a loss's count of targets with 1. Only a mean needs it, and backward would wait for it."""
    count = argument(node, "total_weight")
    if count.target is not aten.full.default:
        node.replace_input_with(count, full(node.graph, 1, device, info(node).beside(tensor_type(count))))


def _is_empty(node: fx.Node) -> bool:
    kind = info(node).type
    return isinstance(kind, TensorType) and 0 in kind.shape


def _is_identity(node: fx.Node, device: torch.device) -> bool:
    # Convolutions keep this format, and are faster in it.
    if node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
        return False
    if node.target in _MAYBE_IDENTITY:
        before, after = tensor_type(node.all_input_nodes[0]), tensor_type(node)
        moves = device.type != "cpu" and "device" in node.kwargs
        return (before.shape, before.dtype) == (after.shape, after.dtype) and not moves
    return node.target in _COPIES


def _cast_back(node: fx.Node) -> fx.Node | None:
    """Return `x` if the node is `x.to(float32).to(x.dtype)` for a 16-bit `x`."""
    wide = node.all_input_nodes[0] if is_cast(node) else node
    if wide is node or not is_cast(wide) or any(map(_is_opaque, node.users)):
        return None
    narrow, dtype = wide.all_input_nodes[0], tensor_type(node).dtype
    exact = dtype in (torch.bfloat16, torch.float16) and tensor_type(wide).dtype == torch.float32
    return narrow if exact and tensor_type(narrow).dtype == dtype else None


def _is_opaque(node: fx.Node) -> bool:
    known = node.target in RESHAPES or node.target in PERMUTES or node.target in _COPIES
    return hasattr(node.target, "_schema") and not known and rule_for(node) is None


def _reshape(node: fx.Node) -> fx.Node:
    source = node.all_input_nodes[0]
    # A reshape that has to copy is worth sharing, so look through one only where it cannot have.
    if source.target is aten.reshape.default and (
        len(source.users) == 1 or source.all_input_nodes[0].target is not aten.permute.default
    ):
        inner = source.all_input_nodes[0]
        source = inner if len(source.users) == 1 or inner.target is not aten.expand.default else source
    if shape(source) == shape(node):
        return source
    return _as_call(node, aten.reshape.default, source, list(shape(node)))


def _permute(node: fx.Node) -> fx.Node:
    source, order = node.all_input_nodes[0], permutation(node)
    if source.target is aten.permute.default:
        inner = permutation(source)
        source, order = source.all_input_nodes[0], [inner[dim] for dim in order]
    if order == sorted(order):
        return source
    return _as_call(node, aten.permute.default, source, order)


def _as_call(node: fx.Node, op: Any, *args: Any) -> fx.Node:
    return node if node.target is op and node.args == args else call(node.graph, op, args, info(node))


def _group_products(node: fx.Node) -> fx.Node:
    """(skip + a @ b) + c @ d  =>  skip + (a @ b + c @ d), so that the products can share one reduction."""
    if not sum_terms(node):
        return node
    inner, last = node.all_input_nodes
    if not (sum_terms(inner) and len(inner.users) == 1 and _is_product(last)):
        return node
    skip, first = inner.all_input_nodes
    if _is_product(skip) or not _is_product(first):
        return node
    products = call(node.graph, aten.add.Tensor, (first, last), info(node))
    return call(node.graph, aten.add.Tensor, (skip, products), info(node))


def _is_product(node: fx.Node) -> bool:
    while len(node.users) == 1:
        if node.target in _PRODUCTS:
            return True
        if node.target not in (*REARRANGEMENTS, aten._to_copy.default) and not sum_terms(node):
            break
        node = node.all_input_nodes[0]
    return False


def _value_key(node: fx.Node) -> Hashable:
    """Return a key that is equal for nodes with equal values. It has the phase, to keep recomputation."""
    node_info = info(node)
    is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    # A Function's backward may use up its context.
    if node_info.port or is_random or node.target in KERNELS:
        return node
    key = [node.target, node_info.phase, node_info.microbatch, node_info.stage]
    _flatten(node.args, key)
    _flatten(sorted(node.kwargs.items()), key)
    return tuple(key)


def _flatten(items: Sequence[Any], key: list[Any]) -> None:
    key.append(len(items))
    for item in items:
        if type(item) is int or isinstance(item, fx.Node):
            key.append(item)
        elif isinstance(item, list | tuple):
            key.append(list)
            _flatten(item, key)
        else:  # by text, because 1, 1.0 and True are equal, and so are 0.0 and -0.0
            key.append(repr(item))
