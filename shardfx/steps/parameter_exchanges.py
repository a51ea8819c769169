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
            result.to(self._shards.storage[name].dtype)
            for name, result in zip(item.params, results, strict=True)
        ]

    def pieces(self, item: AgendaItem, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return a tensor for each parameter, given a reduction's, which may be one flat bucket."""
        if len(tensors) == len(item.params):
            return tensors
        tensor_specs = self._shard_specs(item)
        return [
            tensors[0][offset : offset + math.prod(tensor_spec.shape)].view(tensor_spec.shape)
            for offset, tensor_spec in zip(bucket_offsets(tensor_specs), tensor_specs, strict=True)
        ]

    def _fits(self, item: AgendaItem) -> bool:
        """Whether the item's axes are just those that split one dim of each parameter, or none."""
        wanted = set() if item.kind == "all_reduce" else {frozenset(item.axes)}
        return all(
            {frozenset(axes) for axes in self._dims(name) if set(axes) & set(item.axes)} == wanted
            for name in item.params
        )

    def _dims(self, name: str) -> list[Axes]:
        dims = self._shards.storage[name].dims
        return [tuple(axis for axis in axes if self._mesh.size(axis) > 1) for axes in dims]

    def _channel(self, item: AgendaItem) -> Channel:
        if item not in self._channels:
            world = self._shards.world
            self._channels[item] = Channel(world, self._exchange(item), world.over(self._mesh, item.axes))
        return self._channels[item]

    def _shard_specs(self, item: AgendaItem) -> tuple[TensorSpec, ...]:
        stored = (self._shards.storage[name] for name in item.params)
        shapes = (
            storage.layout(self._mesh).local_shape(storage.shape, self._mesh, self._at) for storage in stored
        )
        return tuple(map(TensorSpec, shapes, _dtypes(item)))

    def _exchange(self, item: AgendaItem) -> Exchange:
        mesh, rank, is_gather = self._mesh, self._shards.world.rank, item.kind == "all_gather"
        collective = Collective(
            item.kind, item.axes, role="weight" if is_gather else "gradient", params=item.params
        )
        if not is_gather:
            collective = replace(collective, divisor=mesh.size(*set(item.axes).intersection(self._data_axes)))
        tensor_specs = list(self._shard_specs(item))
        for at, name in enumerate(item.params) if item.kind != "all_reduce" else ():
            stored = self._shards.storage[name]
            dims = [() if set(axes) & set(item.axes) else axes for axes in stored.dims]
            shard, gathered = stored.layout(mesh), Layout.chunked(mesh, dims, stored.shape)
            source, target = (shard, gathered) if is_gather else (gathered, shard)
            cuts = GroupView(mesh, self._at, item.axes).cuts(collective, stored.shape, source, target)
            tensor_specs[at] = TensorSpec(
                target.local_shape(stored.shape, mesh, self._at), tensor_specs[at].dtype, *cuts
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
