"""Do the arithmetic of a localized graph in fewer passes over memory.

Autograd writes each derivative in general terms, and sums gradients one add at a time. Every rewrite here
keeps a value, up to the order of rounding, and moves no work across a communication.

    pow(x, 1)  =>  x                          add(t, mm(a, b))  =>  addmm(t, a, b)
    div(expand(x), 8)  =>  expand(div(x, 8))  add(t, mul(a, b))  =>  addcmul(t, a, b)
    mul(expand(x), y)  =>  mul(x, y)          accumulate(t, mm(a, b))  =>  mm_into(t, a, b)
    add(slice_backward(a, 0:4), slice_backward(b, 4:8))  =>  cat([a, b])
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.accumulators import accumulate, mm_into
from shardfx.compiler.ir.graph import (
    TensorType,
    body,
    call,
    info,
    is_getitem,
    operands,
    remove_dead,
    section,
    shape,
    tensor_type,
    update,
)
from shardfx.compiler.ir.inplace import POINTWISE
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.queries import is_cast, same_type, sum_terms
from shardfx.compiler.ir.sizes import hint, slice_bounds
from shardfx.compiler.ops.grouped import GROUPED_OUTER, outer_into

aten = torch.ops.aten
_INTO: dict[Any, Callable[..., Any]] = {aten.mm.default: mm_into, GROUPED_OUTER: outer_into}
_SCALINGS, _DIVISIONS = (aten.mul.Tensor, aten.mul.Scalar), (aten.div.Tensor, aten.div.Scalar)
_NEUTRAL = dict.fromkeys((*_SCALINGS, *_DIVISIONS, aten.pow.Tensor_Scalar), 1)
_LARGEST_SCALE = 2**30  # so that the product of two is far from float32's limits


def peephole(graph: fx.Graph, same_ops: bool) -> None:
    """Apply the rewrites, and move each `getitem` next to its op. Sums are fused only under `same_ops`."""
    remove_dead(graph)
    for rewrites in (
        (_identity, _before_expand, _broadcast, _join_slices, _widen_rows_first),
        (_fuse_sum, _fuse_accumulation) if same_ops else (),
    ):
        for node in body(graph):
            for rewrite in rewrites:
                with graph.inserting_before(node):
                    better = rewrite(node)
                if better is not None:
                    node.replace_all_uses_with(better)
                    _erase(node)
                    break
    # A tuple that waited to be taken apart would keep all its members alive.
    for node in reversed(body(graph)):
        if is_getitem(node) and node.prev is not (source := node.all_input_nodes[0]):
            source.append(update(node, section=info(source).section))


def _erase(node: fx.Node) -> None:
    """Erase an unused call, and those that only it used, so that later rewrites count users rightly."""
    unused = [node]
    while unused:
        inputs = unused[-1].all_input_nodes
        node.graph.erase_node(unused.pop())
        calls = (value for value in inputs if value.op == "call_function" and not value.users)
        unused += (value for value in calls if value.target not in collectives.COMMUNICATION)


def _add(
    near: fx.Node, target: Callable[..., Any], *args: Any, sizes: Shape | None = None, **kwargs: Any
) -> fx.Node:
    kind = TensorType(shape(near) if sizes is None else sizes, tensor_type(near).dtype)
    return call(near.graph, target, args, info(near).but(type=kind), kwargs)


def _number(node: fx.Node) -> float | None:
    """The second of two arguments, if it is a real number."""
    number = node.args[1] if len(node.args) == 2 and not node.kwargs else None
    return number if isinstance(number, int | float) else None


def _identity(node: fx.Node) -> fx.Node | None:
    source: Any = node.args[0] if node.args else None
    if node.target is aten.cat.default:
        # An empty piece still has a say in the dtype, and makes a copy where none is needed.
        pieces = [piece for piece in source if math.prod(shape(piece))]
        takes_any_strides = all(user.target is not aten.view.default for user in node.users)
        source = pieces[0] if len(pieces) == 1 and takes_any_strides else None
    elif node.target in _NEUTRAL:
        source = source if _number(node) == _NEUTRAL[node.target] else None
    elif node.target is aten.reshape.default and source.target is node.target and len(source.users) == 1:
        return _reshaped(source, shape(node), node)
    elif node.target not in (aten.alias.default, aten.reshape.default):
        return None
    return source if isinstance(source, fx.Node) and same_type(source, node) else None


def _before_expand(node: fx.Node) -> fx.Node | None:
    source = node.all_input_nodes[0] if node.target in POINTWISE and _number(node) is not None else None
    if source is None or source.target is not aten.expand.default or not same_type(source, node):
        return None
    if not all(user.target in POINTWISE for user in node.users):
        return None
    small = source.all_input_nodes[0]
    done = _add(node, node.target, small, node.args[1], sizes=shape(small))  # type: ignore[arg-type]
    return _add(node, aten.expand.default, done, list(shape(node)))


def _broadcast(node: fx.Node) -> fx.Node | None:
    """Drop the `expand` of an operand that the pointwise op would broadcast anyway."""
    values = operands(node) if node.target in POINTWISE else []
    sources = {value: value.all_input_nodes[0] for value in values if value.target is aten.expand.default}
    if not sources or shape(node) not in (shape(sources.get(value, value)) for value in values):
        return None
    # Without dims, an operand has less say in the result's dtype.
    if not _have_dtype_of(values, node):
        return None
    args = fx.map_arg(node.args, lambda value: sources.get(value, value))
    return _add(node, node.target, *args, **node.kwargs)  # type: ignore[arg-type]


def _widen_rows_first(node: fx.Node) -> fx.Node | None:
    """Cast the rows before an embedding's backward, instead of its large, mostly zero result after."""
    table = node.all_input_nodes[0] if is_cast(node) and "device" not in node.kwargs else None
    if table is None or table.target is not aten.embedding_dense_backward.default or len(table.users) > 1:
        return None
    (rows, *_), dtype = operands(table), tensor_type(node).dtype
    is_smaller = hint(tensor_type(rows).nbytes) < hint(tensor_type(table).nbytes)
    widens = dtype.itemsize > tensor_type(table).dtype.itemsize
    if not (is_smaller and widens and section(table) == section(node)):
        return None
    wide = _add(node, aten._to_copy.default, rows, sizes=shape(rows), dtype=dtype)
    return _add(node, table.target, wide, *table.args[1:])


def _join_slices(node: fx.Node) -> fx.Node | None:
    """Slices that touch are one slice, and a slice of everything needs no zeros around it."""
    spans = [span for term in sum_terms(node) if (span := _span(term))]
    if len(spans) != 2:
        return None
    (dim, start, middle, first), (other_dim, other_start, stop, second) = sorted(
        spans, key=lambda span: span[1]
    )
    if (dim, middle) != (other_dim, other_start):
        return None
    sizes = (*shape(node)[:dim], stop - start, *shape(node)[dim + 1 :])
    joined = _add(node, aten.cat.default, [first, second], dim, sizes=sizes)
    if sizes == shape(node):
        return joined
    return _add(node, aten.slice_backward.default, joined, list(shape(node)), dim, start, stop, 1)


def _span(node: fx.Node) -> tuple[int, int, int, fx.Node] | None:
    """Return `(dim, start, stop, tensor)` if the node pads a tensor with zeros along one dim."""
    if node.target is not aten.slice_backward.default or len(node.users) > 1 or node.args[5] != 1:
        return None
    dim, start, stop = node.args[2:5]
    assert isinstance(dim, int)
    start, stop = slice_bounds(start, stop, shape(node)[dim])  # type: ignore[arg-type]
    return (dim % len(shape(node)), start, stop, node.all_input_nodes[0]) if start < stop else None


def _fuse_sum(node: fx.Node) -> fx.Node | None:
    terms = sum_terms(node)
    if not terms or not tensor_type(node).dtype.is_floating_point:
        return None
    # The later term, so that no operand of a product has to live longer.
    total, term = sorted(terms)
    product = (
        term.all_input_nodes[0] if term.target is aten.reshape.default and len(term.users) == 1 else term
    )
    if len(product.users) > 1 or not total < product or section(product) != section(node):
        return None
    factors = product.args
    if product.target is aten.mm.default:
        with node.graph.inserting_before(product):
            matrix = _reshaped(total, shape(product), product)
            return _reshaped(_add(product, aten.addmm.default, matrix, *factors), shape(node), product)
    if product is term and product.target is aten.mul.Tensor and _have_dtype_of(factors, node):
        (left, scale), (right, other_scale) = map(_unscaled, operands(product))
        with node.graph.inserting_before(product):
            return _add(product, aten.addcmul.default, total, left, right, value=scale * other_scale)
    return None


def _fuse_accumulation(node: fx.Node) -> fx.Node | None:
    """A product is added to its total as it is computed, and a term is widened as it is added."""
    if node.target is not accumulate or node.args[2] != "sum":
        return None
    (total, term), started = operands(node), node.args[3]

    def is_private(value: fx.Node) -> bool:
        return len(value.users) == 1 and section(value) == section(node)

    product = term.all_input_nodes[0] if term.target is aten.reshape.default and is_private(term) else term
    if product.target in _INTO and is_private(product):
        # Where the product is, so that none of its operands has to live longer.
        if total > product:
            product.prepend(total)
        node_info = info(node).but(origin=info(product).origin, ragged=info(product).ragged)
        with node.graph.inserting_before(product):
            return call(node.graph, _INTO[product.target], (total, *product.args, started), node_info)
    if is_cast(term) and is_private(term) and "device" not in term.kwargs:
        narrow, wide = (tensor_type(value).dtype for value in (term.all_input_nodes[0], term))
        if narrow.is_floating_point and torch.promote_types(narrow, wide) == wide:
            return _add(node, accumulate, total, term.all_input_nodes[0], "sum", started)
    return None


def _unscaled(node: fx.Node) -> tuple[fx.Node, float]:
    """A factor as a tensor and a number, if only pointwise ops lie between its scaling and its only use."""
    number = _number(node) if node.target in (*_SCALINGS, *_DIVISIONS) and len(node.users) == 1 else None
    if not number or not 1 / _LARGEST_SCALE < abs(number) < _LARGEST_SCALE:
        return node, 1
    source, later = node.all_input_nodes[0], node.next
    while later not in node.users and later.target in POINTWISE:
        later = later.next
    if later not in node.users or not same_type(source, node):
        return node, 1
    return source, 1 / number if node.target in _DIVISIONS else number


def _have_dtype_of(values: Sequence[object], node: fx.Node) -> bool:
    dtype = tensor_type(node).dtype
    return all(isinstance(value, fx.Node) and tensor_type(value).dtype == dtype for value in values)


def _reshaped(value: fx.Node, sizes: Shape, near: fx.Node) -> fx.Node:
    while value.target is aten.reshape.default and len(value.users) == 1 and shape(value) != sizes:
        value = value.all_input_nodes[0]
    return (
        value if shape(value) == sizes else _add(near, aten.reshape.default, value, list(sizes), sizes=sizes)
    )
