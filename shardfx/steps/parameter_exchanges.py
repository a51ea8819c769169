"""The collectives that move stored parameters and their gradients between data shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardfx.compiler.ir.collectives import Collective, Exchange, Parcel
from shardfx.compiler.ir.layout import Layout
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.program import Start
from shardfx.compiler.ir.sizes import Bindings, bound
from shardfx.passes.rank.flatten_buckets import bucket_offsets
from shardfx.passes.rank.plan_exchange import GroupView
from shardfx.runtime.model.shards import Shards
from shardfx.runtime.transport.channel import Channel
from shardfx.steps.agenda import Item


class ParameterExchanges:
    """Describes a program's collectives as items, and runs an item without a program."""

    def __init__(self, shards: Shards, data_axes: Axes) -> None:
        self._shards, self._mesh, self._data_axes = shards, shards.mesh, data_axes
        self._at = shards.mesh.coordinates(shards.world.rank)
        self._channels: dict[Item, Channel] = {}

    def describe(self, start: Start, sizes: Bindings) -> Item:
        """An item has parameters only if any rank can make the same collective from their names."""
        exchange, collective = start.exchange, start.exchange.collective
        names, parcels = collective.params, exchange.parcels
        if collective.role == "activation":
            is_shaped = collective.kind in ("all_reduce", "all_gather")
            shapes = [list(bound(parcel.shape, sizes)) if is_shaped else "rows" for parcel in parcels]
            details = ", ".join(
                f"{parcel.dtype} {shape}" for parcel, shape in zip(parcels, shapes, strict=True)
            )
            return Item(collective.kind, collective.axes, details=f"{details} ({collective.reduction})")
        dtypes = [str(parcel.dtype) for parcel in parcels] * (len(names) if len(parcels) == 1 else 1)
        action = str(start.action) if self._shards.storage[names[0]].owner else ""
        item = Item(collective.kind, collective.axes, names, tuple(dtypes), collective.unreduced, action)
        is_gather = (collective.kind, collective.role) == ("all_gather", "weight")
        is_reduction = collective.role == "gradient" and collective.kind in ("all_reduce", "reduce_scatter")
        if (is_gather or is_reduction) and len(dtypes) == len(names) and self._fits(item):
            undonated = tuple(replace(parcel, donated=False) for parcel in parcels)
            if self._exchange(item).parcels == undonated:
                return item
        return Item(collective.kind, collective.axes, details=", ".join(names))

    def gather(self, item: Item, shards: Sequence[Tensor]) -> None:
        """Send this rank's shards to the ranks that need the weights."""
        channel = self._channel(item)
        channel.wait(
            channel.start(*(shard.to(dtype) for shard, dtype in zip(shards, _dtypes(item), strict=True)))
        )

    def reduce(self, item: Item, terms: Sequence[Tensor | None]) -> list[Tensor]:
        """Return this rank's shards of the mean gradients. A term of None counts as zeros."""
        channel, device, dtype = self._channel(item), self._shards.world.device, _dtypes(item)[0]
        shapes = [parcel.send.view if parcel.send else parcel.shape for parcel in channel.exchange.parcels]
        operands = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
        for at, term in enumerate(terms):
            if term is not None:
                self.pieces(item, operands)[at].copy_(term)
        results = self.pieces(item, channel.wait(channel.start(*operands)))
        return [
            it.to(self._shards.storage[name].dtype) for name, it in zip(item.params, results, strict=True)
        ]

    def pieces(self, item: Item, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return a tensor for each parameter, given a reduction's, which may be one flat bucket."""
        if len(tensors) == len(item.params):
            return tensors
        parcels = self._shard_parcels(item)
        return [
            tensors[0][offset : offset + math.prod(parcel.shape)].view(parcel.shape)
            for offset, parcel in zip(bucket_offsets(parcels), parcels, strict=True)
        ]

    def _fits(self, item: Item) -> bool:
        """Whether the item's axes are just those that split one dim of each parameter, or none."""
        wanted = set() if item.kind == "all_reduce" else {frozenset(item.axes)}
        return all(
            {frozenset(axes) for axes in self._dims(name) if set(axes) & set(item.axes)} == wanted
            for name in item.params
        )

    def _dims(self, name: str) -> list[Axes]:
        dims = self._shards.storage[name].dims
        return [tuple(axis for axis in axes if self._mesh.size(axis) > 1) for axes in dims]

    def _channel(self, item: Item) -> Channel:
        if item not in self._channels:
            world = self._shards.world
            self._channels[item] = Channel(world, self._exchange(item), world.over(self._mesh, item.axes))
        return self._channels[item]

    def _shard_parcels(self, item: Item) -> tuple[Parcel, ...]:
        stored = (self._shards.storage[name] for name in item.params)
        shapes = (it.layout(self._mesh).local_shape(it.shape, self._mesh, self._at) for it in stored)
        return tuple(map(Parcel, shapes, _dtypes(item)))

    def _exchange(self, item: Item) -> Exchange:
        mesh, rank, is_gather = self._mesh, self._shards.world.rank, item.kind == "all_gather"
        collective = Collective(
            item.kind, item.axes, role="weight" if is_gather else "gradient", params=item.params
        )
        if not is_gather:
            collective = replace(collective, divisor=mesh.size(*set(item.axes).intersection(self._data_axes)))
        parcels = list(self._shard_parcels(item))
        for at, name in enumerate(item.params) if item.kind != "all_reduce" else ():
            stored = self._shards.storage[name]
            dims = [() if set(axes) & set(item.axes) else axes for axes in stored.dims]
            shard, gathered = stored.layout(mesh), Layout.chunked(mesh, dims, stored.shape)
            source, target = (shard, gathered) if is_gather else (gathered, shard)
            cuts = GroupView(mesh, self._at, item.axes).cuts(collective, stored.shape, source, target)
            parcels[at] = Parcel(target.local_shape(stored.shape, mesh, self._at), parcels[at].dtype, *cuts)
        if item.kind == "all_reduce" and len(parcels) > 1:
            parcels = [Parcel((sum(math.prod(parcel.shape) for parcel in parcels),), parcels[0].dtype)]
        return Exchange(collective, rank, mesh.group(item.axes, rank), tuple(parcels), "another data shard")


def _dtypes(item: Item) -> list[torch.dtype]:
    return [getattr(torch, text.removeprefix("torch.")) for text in item.dtypes]
