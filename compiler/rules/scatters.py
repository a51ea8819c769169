"""Ops that write elements by index. A rank sends what is not its own to a spare slot, which it then drops.

The writes themselves can be split only when they add into zeros, as in a lookup's backward: any other
starting value would be counted once a rank.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, argument_names, shape, tensor_type
from shardfx.compiler.ir.rule import Local, Name, Rule
from shardfx.compiler.rules.builders import aten, dim_of, dims, relate, shape_of
from shardfx.compiler.rules.factories import is_zeros
from shardfx.compiler.rules.local_index import slots
from shardfx.compiler.rules.lookups import Indexing
from shardfx.compiler.rules.table import expansion, rule

_PUTS = (aten.index_put.default, aten._unsafe_index_put.default)


def _adds(node: fx.Node) -> bool:
    if tensor_type(node).dtype == torch.bool:
        return False
    if node.target in _PUTS:
        return bool(argument(node, "accumulate"))
    return node.target in (aten.scatter_add.default, aten.index_add.default)


def _adds_into_zeros(node: fx.Node) -> bool:
    return _adds(node) and is_zeros(argument(node, "self"))


def _linear(node: fx.Node, values: str) -> list[str]:
    return [values] if _adds_into_zeros(node) else [f"self {values}"] * _adds(node)


def write_shard(op: Any, x: torch.Tensor, partial: Sequence[int], **arguments: Any) -> torch.Tensor:
    margins = [amount for dim in reversed(range(x.ndim)) for amount in (0, int(dim in partial))]
    written: torch.Tensor = op(torch.constant_pad_nd(x, margins), **arguments)
    return torch.constant_pad_nd(written, [-amount for amount in margins])


def _write(local: Local, partial: Sequence[int], **changed: Any) -> fx.Node:
    op = local.node.target
    arguments = {name: local.arg(name) for name in argument_names(op)[1:]} | changed
    return local.call(write_shard, op, local.arg("self"), partial, **arguments)


def _write_along(local: Local) -> fx.Node:
    if not local.is_split("row"):
        return local.same()
    sizes = shape(local.node)
    dim = dim_of(local.node, len(sizes))
    wrap = local.node.target in (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
    return _write(local, [dim], index=slots(local, local.arg("index"), "row", sizes[dim], wrap=wrap))


def _rows_and_picks(node: fx.Node, names: list[Name], splittable: bool) -> list[list[Name]]:
    dim = dim_of(node, len(names))
    return [[*names[:dim], name, *names[dim + 1 :]] for name in ("row", "pick" if splittable else None)]


@rule(
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter.reduce,
    aten.scatter.value_reduce,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
)
def scatter(node: fx.Node) -> Rule:
    sizes, picked = shape(node), shape_of(node, "index")
    given = shape_of(node, "src") if "src" in argument_names(node.target) else picked
    if not sizes or not len(sizes) == len(picked) == len(given):
        return relate(node, {})
    dim = dim_of(node, len(sizes))
    # The index may cover only the start of the other two tensors.
    unequal = [other for other, size in enumerate(sizes) if not size == picked[other] == given[other]]
    splittable = _adds_into_zeros(node) and picked[dim] == given[dim]
    rows, picks = _rows_and_picks(node, dims(len(sizes), unsplit=unequal), splittable)
    ins = {"self": rows, "index": picks, "src": picks}
    return relate(node, ins, rows, linear=_linear(node, "src"), local=_write_along)


@rule(
    aten.index_add.default,
    aten.index_copy.default,
    aten.index_fill.int_Scalar,
    aten.index_fill.int_Tensor,
    aten.index_reduce.default,
)
def index_write(node: fx.Node) -> Rule:
    if not shape(node):
        return relate(node, {})
    rows, picks = _rows_and_picks(node, dims(len(shape(node))), _adds_into_zeros(node))
    ins = {"self": rows, "index": [picks[dim_of(node, len(rows))]], "source": picks}
    return relate(node, ins, rows, linear=_linear(node, "source"), local=_write_along)


@rule(*_PUTS)
def index_put(node: fx.Node) -> Rule | None:
    names = Indexing.of(node)
    if names is None:
        return None
    unsplit = [] if _adds_into_zeros(node) else [name for name in names.picks if name not in names.source]
    picks, values = (
        [None if name in unsplit else name for name in term] for term in (names.picks, names.result)
    )

    def shard(local: Local) -> fx.Node:
        indices, partial = names.local_indices(local)
        return _write(local, partial, indices=indices) if partial else local.same(indices=indices)

    ins = {"self": names.source, "indices": picks, "values": values}
    return relate(node, ins, names.source, linear=_linear(node, "values"), local=shard)


def _add_apart(op: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    added: torch.Tensor = op(torch.zeros(x.shape, dtype=x.dtype, device=x.device), *args, **kwargs)
    return x + added


def _put_apart(
    x: torch.Tensor, indices: Sequence[torch.Tensor | None], values: torch.Tensor, accumulate: bool = False
) -> Any:
    """Expand `x[mask] = value` into a `where`, and `x[indices] += values` into a sum."""
    *skipped, mask = indices
    if mask is None or mask.dtype != torch.bool:
        return _add_apart(aten.index_put.default, x, indices, values, True) if accumulate else NotImplemented
    after = x.ndim - len(skipped) - mask.ndim
    while values.ndim > after and values.shape[0] == 1:
        values = values.squeeze(0)
    if values.ndim > after or any(index is not None for index in skipped):
        return NotImplemented
    return torch.where(mask.reshape((*mask.shape, *[1] * after)), x + values if accumulate else values, x)


def _adds_into_values(node: fx.Node) -> bool:
    return _adds(node) and not _adds_into_zeros(node)


expansion(*_PUTS, when=lambda node: Indexing.of(node) is None or _adds_into_values(node))(_put_apart)
for _op in (aten.scatter_add.default, aten.index_add.default):
    expansion(_op, when=_adds_into_values)(functools.partial(_add_apart, _op))


def embedding_backward_shard(grad: torch.Tensor, places: torch.Tensor, rows: int, scale: bool) -> Any:
    return aten.embedding_dense_backward.default(grad, places, rows + 1, rows, scale)[:rows]


@rule(aten.embedding_dense_backward.default)
def embedding_backward(node: fx.Node) -> Rule:
    scale, padding = argument(node, "scale_grad_by_freq"), argument(node, "padding_idx")
    count = len(shape_of(node, "indices"))
    # Scaling divides by how often an index occurs in the whole batch.
    picks = dims(count, unsplit=range(count) if scale else ())

    def shard(local: Local) -> fx.Node:
        if not local.is_split("row"):
            return local.same()
        ignored = padding if padding >= 0 else None
        places = slots(local, local.arg("indices"), "row", shape(node)[0], ignored=ignored)
        rows = local.result_shape()[0]
        return local.call(embedding_backward_shard, local.arg("grad_output"), places, rows, scale)

    ins = {"grad_output": [*picks, "width"], "indices": picks}
    return relate(node, ins, ["row", "width"], linear=["grad_output"], local=shard)


@rule(aten.masked_scatter.default, aten.masked_scatter_backward.default)
def masked_scatter(node: fx.Node) -> Rule:
    """The fused kernels count the mask's elements from its start, so a split expands them."""
    return relate(node, {})


def _source_positions(mask: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Count the mask's set elements before each one. Only the rows' totals need the other shards."""
    counts = mask.expand(shape).long()
    if not shape:
        return counts * 0
    totals = counts.sum(-1, keepdim=True)
    before = totals.flatten().cumsum(0).view(totals.shape) - totals
    return (before + counts.cumsum(-1) - 1) * counts


@expansion(aten.masked_scatter.default)
def masked_scatter_apart(x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> Any:
    if source.numel() == 0:
        return NotImplemented
    positions = _source_positions(mask, torch.broadcast_shapes(x.shape, mask.shape))
    return torch.where(mask, source.flatten()[positions], x)


@expansion(aten.masked_scatter_backward.default)
def masked_scatter_backward_apart(grad: torch.Tensor, mask: torch.Tensor, sizes: Sequence[int]) -> Any:
    if 0 in sizes:
        return NotImplemented
    positions, values = _source_positions(mask, grad.shape), torch.where(mask, grad, 0)
    return grad.new_zeros(math.prod(sizes)).index_put([positions], values, accumulate=True).view(sizes)
