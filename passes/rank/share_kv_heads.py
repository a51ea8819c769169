"""Let attention share its key and value heads, where the model has copied each for its group of queries.

    attention(q, repeat(k), repeat(v))   =>   attention(q, k, v)

The backward op then sums over each group itself. The pass works before and after `localize`.
"""

from __future__ import annotations

import operator

import torch
from torch import fx

from shardfx.compiler.ir.build import cast, set_argument
from shardfx.compiler.ir.graph import (
    TensorType,
    argument,
    body,
    call,
    info,
    remove_dead,
    result_types,
    shape,
    tensor_type,
    update,
)
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.queries import is_cast
from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD

aten = torch.ops.aten


def share_kv_heads(graph: fx.Graph) -> None:
    shared: dict[fx.Node, fx.Node] = {}
    for node in body(graph):
        if node.target in (ATTENTION, ATTENTION_BACKWARD):
            repeated = [argument(node, name) for name in ("key", "value")]
            key, value = (
                _before_repeat(operand.all_input_nodes[0] if is_cast(operand) else operand)
                for operand in repeated
            )
            if key is None or value is None or shape(key)[1] != shape(value)[1]:
                continue
            if node.target is ATTENTION or _take_over_sums(node, shape(key)[1]):
                for name, old, source in zip(("key", "value"), repeated, (key, value), strict=True):
                    if old not in shared:
                        with graph.inserting_before(old):
                            shared[old] = _like(source, old, (*shape(source)[:2], *shape(source)[3:]))
                    set_argument(node, name, shared[old])
    remove_dead(graph)


def _before_repeat(node: fx.Node) -> fx.Node | None:
    """The [batch, heads, 1, seq, dim] tensor of which `node` has each head several times in a row."""
    if node.target is not aten.reshape.default or node.all_input_nodes[0].target is not aten.expand.default:
        return None
    expanded = node.all_input_nodes[0]
    if len(shape(expanded)) != 5 or 0 in shape(expanded):
        return None
    batch, heads, group, *rest = shape(expanded)
    source = expanded.all_input_nodes[0]
    fits = shape(node) == (batch, heads * group, *rest) and shape(source) == (batch, heads, 1, *rest)
    return source if fits else None


def _like(value: fx.Node, old: fx.Node, sizes: Shape) -> fx.Node:
    """Reshape `value` to `sizes` and cast it to the dtype of `old`, which autocast may have changed."""
    if value.target is aten.reshape.default and shape(value.all_input_nodes[0]) == sizes:
        value = value.all_input_nodes[0]
    if shape(value) != sizes:
        node_info = info(old).but(type=TensorType(sizes, tensor_type(value).dtype))
        value = call(old.graph, aten.reshape.default, (value, list(sizes)), node_info)
    return cast(value, tensor_type(old).dtype, info(old))


def _take_over_sums(backward: fx.Node, heads: int) -> bool:
    """Have `backward` sum the key and value gradients over head groups, if that is their only use.

    Return whether it now does.
    """
    sums = {result: _group_sum(result, heads) for result in backward.users if result.args[1] in (1, 2)}
    if not all(sums.values()):
        return False
    kinds = [
        TensorType((kind.shape[0], heads, *kind.shape[2:]), kind.dtype) if kind and index in (1, 2) else kind
        for index, kind in enumerate(result_types(backward))
    ]
    update(backward, type=tuple(kinds))
    for result, total in sums.items():
        index = result.args[1]
        assert total is not None and isinstance(index, int)
        with backward.graph.inserting_before(total):
            summed = call(backward.graph, operator.getitem, result.args, info(result).but(type=kinds[index]))
            total.replace_all_uses_with(_like(summed, total, shape(total)))
    return True


def _group_sum(gradient: fx.Node, heads: int) -> fx.Node | None:
    batch, count, *rest = shape(gradient)
    gradient = _only_user(gradient, aten._to_copy.default) or gradient
    grouped = _only_user(gradient, aten.reshape.default)
    total = grouped and _only_user(grouped, aten.sum.dim_IntList)
    if grouped is None or total is None or shape(grouped) != (batch, heads, count // heads, *rest):
        return None
    same_dtype = tensor_type(total).dtype == tensor_type(gradient).dtype
    return total if same_dtype and list(argument(total, "dim") or ()) == [2] else None


def _only_user(node: fx.Node, target: object) -> fx.Node | None:
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].target is target else None
