"""Ops that read elements by index. A rank reads those it holds and gives 0 for the rest, to be summed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, shape, tensor_type
from shardfx.compiler.ir.layout import Reduction
from shardfx.compiler.ir.rule import Local, Name, Rule
from shardfx.compiler.rules.builders import aten, dim_of, dims, relate, shape_of
from shardfx.compiler.rules.factories import is_count
from shardfx.compiler.rules.local_index import slots
from shardfx.compiler.rules.table import rule


def _joined_by(node: fx.Node) -> Reduction:
    return "max" if tensor_type(node).dtype == torch.bool else "sum"


def _linear(node: fx.Node, name: str) -> list[str]:
    return [name] * (_joined_by(node) == "sum")


def embedding_shard(weight: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    absent = places == weight.shape[0]
    return torch.embedding(weight, places.masked_fill(absent, 0)).masked_fill(absent[..., None], 0)


@rule(aten.embedding.default)
def embedding(node: fx.Node) -> Rule:
    def shard(local: Local) -> fx.Node:
        if not local.is_split("row"):
            return local.same()
        places = slots(local, local.arg("indices"), "row", shape_of(node, "weight")[0])
        return local.call(embedding_shard, local.arg("weight"), places)

    return Rule.parse(node, "row width, ... -> ... width", reduction=_joined_by(node), local=shard)


def gather_shard(x: torch.Tensor, dim: int, places: torch.Tensor) -> torch.Tensor:
    absent = places == x.shape[dim]
    return x.gather(dim, places.masked_fill(absent, 0)).masked_fill(absent, 0)


@rule(aten.gather.default)
def gather(node: fx.Node) -> Rule:
    sizes, picked = shape_of(node), shape(node)
    if not sizes or len(sizes) != len(picked):
        return relate(node, {})
    dim = dim_of(node, len(sizes))
    # Along the other dims, the index may cover only the start of the tensor.
    names = dims(len(sizes), unsplit=[other for other, size in enumerate(sizes) if size != picked[other]])
    source, result = ([*names[:dim], name, *names[dim + 1 :]] for name in ("row", "pick"))

    def shard(local: Local) -> fx.Node:
        if not local.is_split("row"):
            return local.same()
        return local.call(
            gather_shard, local.arg("self"), dim, slots(local, local.arg("index"), "row", sizes[dim])
        )

    ins = {"self": source, "index": result}
    return relate(node, ins, result, reduction=_joined_by(node), linear=_linear(node, "self"), local=shard)


def index_select_shard(x: torch.Tensor, dim: int, places: torch.Tensor) -> torch.Tensor:
    absent = places == x.shape[dim]
    picked = x.index_select(dim, places.masked_fill(absent, 0))
    return picked.masked_fill(absent.reshape(absent.numel(), *[1] * (x.ndim - 1 - dim)), 0)


@rule(aten.index_select.default)
def index_select(node: fx.Node) -> Rule:
    sizes = shape_of(node)
    if not sizes:
        return relate(node, {})
    dim, names = dim_of(node, len(sizes)), dims(len(sizes))
    source, result = ([*names[:dim], name, *names[dim + 1 :]] for name in ("row", "pick"))

    def shard(local: Local) -> fx.Node:
        if not local.is_split("row"):
            return local.same()
        places = slots(local, local.arg("index"), "row", sizes[dim])
        return local.call(index_select_shard, local.arg("self"), dim, places)

    ins: dict[str, list[Name]] = {"self": source, "index": ["pick"]}
    return relate(node, ins, result, reduction=_joined_by(node), linear=_linear(node, "self"), local=shard)


class Indexing(NamedTuple):
    """The names in `x[indices]`."""

    source: list[Name]
    picks: list[Name]  # of the indices' broadcast shape
    result: list[Name]
    after: int  # how many of the result's dims follow `picks`
    indexed: dict[int, str]  # the factor of each indexed dim of the source

    @staticmethod
    def of(node: fx.Node) -> Indexing | None:
        sizes = shape_of(node)
        indices = {dim: index for dim, index in enumerate(argument(node, "indices")) if index is not None}
        if not indices or any(
            tensor_type(index).dtype in (torch.bool, torch.uint8) for index in indices.values()
        ):
            return None
        source = dims(len(sizes))
        picks = dims(max(len(shape(index)) for index in indices.values()), prefix="pick")
        rest = [name for dim, name in enumerate(source) if dim not in indices]
        for dim, index in indices.items():
            # In x[arange(n), i], row r of the result comes from row r of x: both dims are one factor.
            long = [position for position in range(-len(shape(index)), 0) if shape(index)[position] != 1]
            counts = len(long) == 1 and shape(index)[long[0]] == sizes[dim] and is_count(index)
            if counts and picks[long[0]] not in source:
                source[dim] = picks[long[0]]
        adjacent = max(indices) - min(indices) < len(indices)
        before = min(indices) if adjacent else 0
        indexed = {dim: str(source[dim]) for dim in indices}
        return Indexing(source, picks, [*rest[:before], *picks, *rest[before:]], len(rest) - before, indexed)

    def local_indices(self, local: Local) -> tuple[list[fx.Node | None], list[int]]:
        """The indices for this rank's shard, and the dims in which they may point past its end."""
        indices, sizes = list(local.arg("indices")), shape_of(local.node)
        split = {dim: factor for dim, factor in self.indexed.items() if local.is_split(factor)}
        for dim, factor in split.items():
            indices[dim] = slots(local, indices[dim], factor, sizes[dim], wrap=True)
        return indices, [dim for dim, factor in split.items() if factor not in self.picks]


def index_shard(
    x: torch.Tensor, indices: Sequence[torch.Tensor | None], partial: Sequence[int], after: int
) -> torch.Tensor:
    inside, absent = list(indices), torch.zeros((), dtype=torch.bool, device=x.device)
    for dim, index in enumerate(indices):
        if index is not None and dim in partial:
            absent = absent | (index == x.shape[dim])
            inside[dim] = index.clamp(max=x.shape[dim] - 1)
    picked: torch.Tensor = aten.index.Tensor(x, inside)
    return picked.masked_fill(absent.reshape((*absent.shape, *[1] * after)), 0)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(node: fx.Node) -> Rule | None:
    names = Indexing.of(node)
    if names is None:
        return None

    def shard(local: Local) -> fx.Node:
        indices, partial = names.local_indices(local)
        if not partial:
            return local.same(indices=indices)
        return local.call(index_shard, local.arg("self"), indices, partial, names.after)

    ins = {"self": names.source, "indices": names.picks}
    linear = _linear(node, "self")
    return relate(node, ins, names.result, reduction=_joined_by(node), linear=linear, local=shard)


@rule(aten.bucketize.Tensor, aten.isin.Tensor_Tensor)
def search_in_table(node: fx.Node) -> Rule:
    """Each element of the first operand is looked up in all of the second."""
    names = dims(len(shape(node)))
    return relate(node, {"self": names, "elements": names}, names)


@rule(aten.searchsorted.Tensor)
def searchsorted(node: fx.Node) -> Rule:
    names = dims(len(shape(node)))
    rows = [*names[:-1], None]
    return relate(node, {"sorted_sequence": rows, "sorter": rows, "self": names}, names)
