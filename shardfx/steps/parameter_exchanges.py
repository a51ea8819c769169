"""The collectives that move stored parameters and their gradients between data shards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardfx.compiler.ir.collectives import Collective, Exchange, TensorSpec
from shardfx.compiler.ir.layout import Layout
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.program import Start
from shardfx.compiler.ir.sizes import Bindings, bound
from shardfx.passes.rank.flatten_buckets import bucket_offsets
from shardfx.passes.rank.plan_exchange import GroupView
from shardfx.runtime.execute.channel import Channel
from shardfx.runtime.model.shards import Shards
from shardfx.steps.agenda import AgendaItem


class ParameterExchanges:
    """Describes a program's collectives as items, and runs an item without a program."""

    def __init__(self, shards: Shards, data_axes: Axes) -> None:
        self._shards, self._mesh, self._data_axes = shards, shards.mesh, data_axes
        self._at = shards.mesh.coordinates(shards.world.rank)
        self._channels: dict[AgendaItem, Channel] = {}
        self._specs: dict[AgendaItem, tuple[TensorSpec, ...]] = {}

    def describe(self, start: Start, sizes: Bindings) -> AgendaItem:
        """Return the agenda item for a collective.

        The item lists parameters only if any rank can rebuild the same collective from their names.
        """
        exchange, collective = start.exchange, start.exchange.collective
        names, tensor_specs = collective.params, exchange.tensor_specs
        if collective.role == "activation":
            is_shaped = collective.kind in ("all_reduce", "all_gather")
            shapes = [
                list(bound(tensor_spec.shape, sizes)) if is_shaped else "rows" for tensor_spec in tensor_specs
            ]
            details = ", ".join(
                f"{tensor_spec.dtype} {shape}"
                for tensor_spec, shape in zip(tensor_specs, shapes, strict=True)
            )
            return AgendaItem(collective.kind, collective.axes, details=f"{details} ({collective.reduction})")
        dtypes = [str(tensor_spec.dtype) for tensor_spec in tensor_specs] * (
            len(names) if len(tensor_specs) == 1 else 1
        )
        action = str(start.action) if self._shards.storage[names[0]].owner else ""
        item = AgendaItem(
            collective.kind, collective.axes, names, tuple(dtypes), collective.unreduced, action
        )
        is_gather = (collective.kind, collective.role) == ("all_gather", "weight")
        is_reduction = collective.role == "gradient" and collective.kind in ("all_reduce", "reduce_scatter")
        if (is_gather or is_reduction) and len(dtypes) == len(names) and self._fits(item):
            undonated = tuple(replace(tensor_spec, donated=False) for tensor_spec in tensor_specs)
            if self._exchange(item).tensor_specs == undonated:
                return item
        return AgendaItem(collective.kind, collective.axes, details=", ".join(names))

    def gather(self, item: AgendaItem, shards: Sequence[Tensor]) -> None:
        """Send this rank's shards to the ranks that need the weights."""
        channel, device = self._channel(item), self._shards.world.device
        channel.wait(
            channel.start(
                *(shard.to(device).to(dtype) for shard, dtype in zip(shards, _dtypes(item), strict=True))
            )
        )

    def reduce(self, item: AgendaItem, terms: Sequence[Tensor | None]) -> list[Tensor]:
        """Return this rank's shards of the mean gradients. A term of None counts as zeros."""
        channel, device, dtype = self._channel(item), self._shards.world.device, _dtypes(item)[0]
        shapes = [
            tensor_spec.send.view if tensor_spec.send else tensor_spec.shape
            for tensor_spec in channel.exchange.tensor_specs
        ]
        operands = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
        for at, term in enumerate(terms):
            if term is not None:
                self.pieces(item, operands)[at].copy_(term)
        results = self.pieces(item, channel.wait(channel.start(*operands)))
        return [
            self._own_part(item, name, result).to(self._shards.storage[name].dtype)
            for name, result in zip(item.params, results, strict=True)
        ]

    def pieces(self, item: AgendaItem, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return a tensor for each parameter, given a reduction's, which may be one flat bucket."""
        if len(tensors) == len(item.params):
            return tensors
        tensor_specs = self._joined_specs(item)
        return [
            tensors[0][offset : offset + math.prod(tensor_spec.shape)].view(tensor_spec.shape)
            for offset, tensor_spec in zip(bucket_offsets(tensor_specs), tensor_specs, strict=True)
        ]

    def _fits(self, item: AgendaItem) -> bool:
        """Whether the parameters' stored layouts are enough to work out what the item sends."""

        def fits(name: str) -> bool:
            stored, joined = self._shards.storage[name].layout(self._mesh), self._joined(item, name)
            exchanged = [entry for entry in stored.splits if entry not in joined.splits]
            if not set(item.unreduced).isdisjoint(stored.split_axes):
                return False
            if item.kind == "all_reduce":
                return all(stored.of_dim(dim) == (split,) for dim, split in exchanged)
            return {axis for _, split in exchanged for axis in split.axes} == set(item.axes)

        return all(map(fits, item.params))

    def _joined(self, item: AgendaItem, name: str) -> Layout:
        """Return a parameter's layout without the splits over the item's axes."""
        splits = self._shards.storage[name].layout(self._mesh).splits
        return Layout.of((dim, split) for dim, split in splits if set(split.axes).isdisjoint(item.axes))

    def _own_part(self, item: AgendaItem, name: str, reduced: Tensor) -> Tensor:
        """Cut this rank's shard from a gradient that was all-reduced because it splits unevenly."""
        for dim, split in self._shards.storage[name].layout(self._mesh).splits:
            if item.kind == "all_reduce" and not set(split.axes).isdisjoint(item.axes):
                start, stop = split.span(self._mesh, self._at)
                reduced = reduced.narrow(dim, start * split.stride, (stop - start) * split.stride).clone()
        return reduced

    def _channel(self, item: AgendaItem) -> Channel:
        if item not in self._channels:
            world = self._shards.world
            self._channels[item] = Channel(world, self._exchange(item), world.over(self._mesh, item.axes))
        return self._channels[item]

    def _joined_specs(self, item: AgendaItem) -> tuple[TensorSpec, ...]:
        if item not in self._specs:
            shapes = (
                self._joined(item, name).local_shape(self._shards.storage[name].shape, self._mesh, self._at)
                for name in item.params
            )
            self._specs[item] = tuple(map(TensorSpec, shapes, _dtypes(item)))
        return self._specs[item]

    def _exchange(self, item: AgendaItem) -> Exchange:
        mesh, rank, is_gather = self._mesh, self._shards.world.rank, item.kind == "all_gather"
        collective = Collective(
            item.kind, item.axes, role="weight" if is_gather else "gradient", params=item.params
        )
        if not is_gather:
            collective = replace(collective, divisor=mesh.size(*set(item.axes).intersection(self._data_axes)))
        tensor_specs = list(self._joined_specs(item))
        for at, name in enumerate(item.params) if item.kind != "all_reduce" else ():
            stored = self._shards.storage[name]
            shard, gathered = stored.layout(mesh), self._joined(item, name)
            source, target = (shard, gathered) if is_gather else (gathered, shard)
            split_sizes = GroupView(mesh, self._at, item.axes).split_sizes(
                collective, stored.shape, source, target
            )
            tensor_specs[at] = TensorSpec(
                target.local_shape(stored.shape, mesh, self._at), tensor_specs[at].dtype, *split_sizes
            )
        if item.kind == "all_reduce" and len(tensor_specs) > 1:
            tensor_specs = [
                TensorSpec(
                    (sum(math.prod(tensor_spec.shape) for tensor_spec in tensor_specs),),
                    tensor_specs[0].dtype,
                )
            ]
        return Exchange(
            collective, rank, mesh.group(item.axes, rank), tuple(tensor_specs), "another data shard"
        )


def _dtypes(item: AgendaItem) -> list[torch.dtype]:
    return [getattr(torch, text.removeprefix("torch.")) for text in item.dtypes]
