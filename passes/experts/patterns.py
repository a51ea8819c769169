"""The ways in which models write the steps of routing."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, is_getitem, shape, tensor_type
from shardfx.compiler.ir.queries import is_cast, is_pointwise
from shardfx.compiler.rules.factories import is_count, is_zeros

aten = torch.ops.aten
SORTS = (aten.sort.default, aten.sort.stable)
_WIDE = (torch.int32, torch.int64, torch.float32, torch.float64)


class Read(NamedTuple):
    """`source[rows]`"""

    source: fx.Node
    rows: fx.Node


class RowWrite(NamedTuple):
    """`base[rows] = values`, or `+=`"""

    base: fx.Node
    rows: fx.Node
    values: fx.Node
    adds: bool


def is_ascending_sort(node: fx.Node) -> bool:
    if node.target not in SORTS or argument(node, "descending"):
        return False
    kind = tensor_type(argument(node, "self"))
    return len(kind.shape) == 1 and kind.dtype in (torch.int32, torch.int64)


def uncast(node: fx.Node) -> fx.Node:
    """Return the value that `node` is a cast of, as long as the casts keep ids and counts."""
    while is_cast(node) and tensor_type(node).dtype in _WIDE:
        node = node.all_input_nodes[0]
    return node


def _along_rows(node: fx.Node) -> bool:
    return bool(argument(node, "dim") % len(shape(node)) == 0)


def _only_index(node: fx.Node) -> Any:
    first, *rest = argument(node, "indices")
    return first if first is not None and not rest and len(shape(first)) == 1 else None


def _column(node: fx.Node, full: fx.Node) -> Any:
    """Return the vector that `gather` or `scatter` has repeated for each column of `full`."""
    index = argument(node, "index")
    if not _along_rows(node) or shape(index)[1:] != shape(full)[1:]:
        return None
    length = shape(index)[0]
    while index.target in (aten.expand.default, aten.reshape.default) and len(shape(index)) > 1:
        source = index.all_input_nodes[0]
        keeps_rows = index.target is aten.reshape.default or len(shape(source)) == len(shape(index))
        if not keeps_rows or shape(source)[:1] != (length,):
            return None
        index = source
    return index if len(shape(index)) == 1 else None


def read_of(node: fx.Node) -> Read | None:
    source, index = next(iter(node.all_input_nodes), node), None
    if node.target is aten.index.Tensor:
        index = _only_index(node)
    elif node.target is aten.index_select.default and _along_rows(node):
        index = argument(node, "index")
    elif node.target is aten.gather.default:
        index = _column(node, source)
    return index and Read(source, uncast(index))


def write_of(node: fx.Node) -> RowWrite | None:
    if node.target is aten.index_put.default:
        index, values, adds = _only_index(node), argument(node, "values"), argument(node, "accumulate")
    elif node.target in (aten.index_copy.default, aten.index_add.default) and _along_rows(node):
        adds = node.target is aten.index_add.default
        index = None if adds and argument(node, "alpha") != 1 else argument(node, "index")
        values = argument(node, "source")
    elif node.target in (aten.scatter.src, aten.scatter_add.default):
        index, values = _column(node, node), argument(node, "src")
        adds = node.target is aten.scatter_add.default
    else:
        return None
    if index is None or shape(values) != (*shape(index), *shape(node)[1:]):
        return None
    return RowWrite(argument(node, "self"), uncast(index), values, adds)


def divisor_of(node: fx.Node) -> int | None:
    """Return `k` if the node is `x // k`."""
    floors = node.target in (aten.floor_divide.default, aten.floor_divide.Scalar) or (
        node.target in (aten.div.Tensor_mode, aten.div.Scalar_mode) and argument(node, "rounding_mode")
    )
    divisor = node.args[1] if floors else None
    return divisor if isinstance(divisor, int) and divisor > 0 else None


def repeats_of_count(node: fx.Node) -> int | None:
    """Return `k` if the node is `arange(n * k) // k` or `arange(n).repeat_interleave(k)`."""
    if divisor := divisor_of(node):
        return divisor if is_count(node.all_input_nodes[0]) else None
    wide = node.all_input_nodes[0] if node.target is aten.reshape.default else node
    if wide.target is not aten.expand.default or len(shape(node)) != 1 or len(shape(wide)) != 2:
        return None
    column = wide.all_input_nodes[0]
    return shape(wide)[1] if is_count(column) and shape(column) == (shape(wide)[0], 1) else None


def is_constant_along_rows(node: fx.Node, dim: int) -> bool:
    dim = dim - len(shape(node)) if dim >= 0 else dim  # from the end, as broadcasting counts
    if len(shape(node)) < -dim or shape(node)[dim] == 1:
        return True
    if node.target is aten.expand.default or is_pointwise(node) or is_cast(node):
        return all(is_constant_along_rows(value, dim) for value in node.all_input_nodes)
    return node.target in (aten.full.default, aten.zeros.default, aten.ones.default)


def are_ends(ends: fx.Node, ids: fx.Node, sorted_ids: Collection[fx.Node]) -> bool:
    """Whether `ends[e]` is the number of `ids` that are at most `e`."""

    def are_ids(node: fx.Node) -> bool:
        return _unshaped(node) is _unshaped(ids) or _unshaped(node) in sorted_ids

    ends = uncast(ends)
    if ends.target is not aten.cumsum.default:
        return False
    counts, experts = uncast(_unstacked(uncast(argument(ends, "self")))), shape(ends)[0]
    if counts.target is aten.sum.dim_IntList:
        marked = _marked_ids(counts)
        return marked is not None and are_ids(marked)
    if counts.target is aten.histc.default:
        bounds = argument(counts, "min"), argument(counts, "max")
        return bounds in ((0, experts - 1), (0, experts)) and are_ids(argument(counts, "self"))
    write = write_of(counts)
    if write is None or not write.adds:
        return False
    return is_zeros(write.base) and _is_ones(write.values) and are_ids(write.rows)


def _unstacked(node: fx.Node) -> fx.Node:
    """Return `x` if the node is `stack(list(x))`, or else the node itself."""
    if node.target not in (aten.cat.default, aten.stack.default):
        return node
    parts = [_element(_unshaped(part)) for part in argument(node, "tensors")]
    source = parts[0][0]
    has_all = parts == [(source, index) for index in range(len(parts))] and shape(source) == shape(node)
    return source if has_all else node


def _element(node: fx.Node) -> tuple[fx.Node, Any]:
    """Return `x` and `i` if the node is `x[i]`."""
    if node.target is aten.select.int:
        return argument(node, "self"), argument(node, "index")
    if is_getitem(node) and (parts := node.all_input_nodes[0]).target is aten.unbind.int:
        return argument(parts, "self"), node.args[1]
    return node, None


def _marked_ids(counts: fx.Node) -> Any:
    """Return `ids` from a sum over all but the last dim of `one_hot(ids)` or of its `scatter` form."""
    marks = argument(counts, "self")
    rank = len(shape(marks))
    if {dim % rank for dim in argument(counts, "dim") or ()} != {*range(rank - 1)}:
        return None
    while is_cast(marks):  # any dtype holds 0 and 1
        marks = marks.all_input_nodes[0]
    if tensor_type(counts).dtype not in _WIDE:
        return None
    if marks.target is aten.eq.Tensor:
        ids, every = argument(marks, "self"), argument(marks, "other")
        fits = shape(ids) == (*shape(marks)[:-1], 1) and shape(every) == shape(marks)[-1:]
        return ids if fits and is_count(every) else None
    if marks.target is not aten.scatter.value or argument(marks, "value") != 1:
        return None
    ids = argument(marks, "index")
    # An id that a row has twice would be marked once.
    distinct = shape(ids)[-1] == 1 or (is_getitem(ids) and _is_last_topk(ids.all_input_nodes[0]))
    along_last = argument(marks, "dim") % rank == rank - 1
    return ids if distinct and along_last and is_zeros(argument(marks, "self")) else None


def _is_last_topk(node: fx.Node) -> bool:
    if node.target is not aten.topk.default:
        return False
    return bool((argument(node, "dim") + 1) % len(shape(argument(node, "self"))) == 0)


def _unshaped(node: fx.Node) -> fx.Node:
    node = uncast(node)
    return _unshaped(node.all_input_nodes[0]) if node.target is aten.reshape.default else node


def _is_ones(node: fx.Node) -> bool:
    is_full = node.target is aten.full.default
    return node.target is aten.ones.default or (is_full and argument(node, "fill_value") == 1)
