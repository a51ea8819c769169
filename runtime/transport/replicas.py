"""Keeps the copies of a replicated parameter equal on GPUs.

Ranks that repeat the same compute get the same bits on a CPU, so nothing reduces their gradients. GPU kernels
that add with atomics, or that Inductor chose by timing, round differently on each rank, and the copies would
drift apart. So there the ranks take the maximum of such a gradient, which changes nothing where they agree.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch

from shardfx.compiler.ir.collectives import Collective, Exchange, Parcel
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.program import Storage
from shardfx.runtime.cluster.world import World
from shardfx.runtime.transport.channel import Channel


class Replicas:
    """For the gradients of one program, given its exchanges."""

    def __init__(
        self, world: World, mesh: Mesh, storage: Mapping[str, Storage], exchanges: Iterable[Exchange]
    ) -> None:
        self._world, self._mesh = world, mesh
        settled = {
            name: {axis for axes in it.dims for axis in axes} | set((it.owner or ())[:1])
            for name, it in storage.items()
        }
        for collective in (exchange.collective for exchange in exchanges):
            if collective.role == "gradient" and collective.kind == "all_reduce":
                for name in collective.params:
                    settled[name].update(collective.axes)
        axes = [axis for axis in mesh.axes if mesh.size(axis) > 1 and world.device.type != "cpu"]
        self._repeated = {axis: [name for name in storage if axis not in settled[name]] for axis in axes}
        self._channels: dict[tuple[str, ...], Channel] = {}

    def unify(self, gradients: dict[str, torch.Tensor]) -> None:
        for axis, repeated in self._repeated.items():
            by_dtype: dict[torch.dtype, list[str]] = {}
            for name in filter(gradients.__contains__, repeated):
                by_dtype.setdefault(gradients[name].dtype, []).append(name)
            for names in by_dtype.values():
                shards = [gradients[name] for name in names]
                channel = self._channel(axis, names, shards)
                with self._world.guard(channel.activity):
                    gradients.update(zip(names, channel.wait(channel.start(*shards)), strict=True))

    def _channel(self, axis: str, names: list[str], shards: list[torch.Tensor]) -> Channel:
        if (key := (axis, *names)) not in self._channels:
            group = self._world.over(self._mesh, (axis,))
            collective = Collective("all_reduce", (axis,), "max", "gradient", tuple(names))
            parcels = tuple(Parcel(tuple(shard.shape), shard.dtype, donated=True) for shard in shards)
            exchange = Exchange(
                collective, self._world.rank, group.ranks, parcels, "keeping its copies equal"
            )
            self._channels[key] = Channel(self._world, exchange, group)
        return self._channels[key]
