"""Keeps the copies of a replicated parameter equal on GPUs.

Ranks that repeat the same compute get the same bits on a CPU, so nothing reduces their gradients. GPU kernels
that add with atomics, or that Inductor chose by timing, round differently on each rank, and the copies would
drift apart. So there the ranks take the maximum of such a gradient, which changes nothing where they agree.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from shardfx.compiler.errors import first_few, warn
from shardfx.compiler.ir.collectives import Collective, Exchange, Parcel
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.printing import bytes_text
from shardfx.compiler.ir.program import Program, Start, Storage
from shardfx.runtime.cluster.world import World
from shardfx.runtime.transport.channel import Channel

_WARNED_BYTES = 256 * 2**20


class Replicas:
    def __init__(self, program: Program, world: World) -> None:
        self._world, self._mesh, storage = world, program.mesh, program.storage
        # The axes along which a gradient has no copies, or copies that an all-reduce has made equal.
        safe = {name: {program.pipeline_axis, *itertools.chain(*it.dims)} for name, it in storage.items()}
        for collective in (it.exchange.collective for it in program.code if isinstance(it, Start)):
            if collective.role == "gradient" and collective.kind == "all_reduce":
                for name in collective.params:
                    safe[name].update(collective.axes)
        # By axis and dtype: the number of each value that is such a gradient.
        self._values: dict[tuple[str, torch.dtype], dict[str, int]] = {}
        for axis, (port, number) in itertools.product(
            self._mesh.axes, zip(program.outputs, program.results, strict=True)
        ):
            if port.kind == "grad" and axis not in safe[port.name] and self._mesh.size(axis) > 1:
                self._values.setdefault((axis, storage[port.name].dtype), {})[port.name] = number
        self._channels: dict[tuple[str, ...], Channel] = {}
        for (axis, _), numbers in self._values.items():
            _warn_if_large(axis, {name: storage[name] for name in numbers}, self._mesh)

    def unify(self, values: list[Any]) -> None:
        """Given the program's values at its end."""
        for (axis, _), numbers in self._values.items():
            shards = [values[number] for number in numbers.values()]
            channel = self._channel(axis, list(numbers), shards)
            for number, shard in zip(numbers.values(), channel.wait(channel.start(*shards)), strict=True):
                values[number] = shard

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


def _warn_if_large(axis: str, copied: Mapping[str, Storage], mesh: Mesh) -> None:
    """Nothing hides this all-reduce, and a plan does not list it."""
    sizes = {name: it.layout(mesh).largest_numel(it.shape) * it.dtype.itemsize for name, it in copied.items()}
    if (total_bytes := sum(sizes.values())) > _WARNED_BYTES:
        largest = first_few(sorted(sizes, key=lambda name: -sizes[name]), 2)
        warn(
            f"Every rank along {axis} computes the same {bytes_text(total_bytes)} of gradients, and each "
            f"call ends with an all-reduce that keeps them equal: {', '.join(largest)}. To save both, split "
            f"the largest over {axis} with `param` statements."
        )
