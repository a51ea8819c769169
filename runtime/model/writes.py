"""Checks that what a script has written to a model since the last call is the same on every rank.

| Written through                              | Noticed by               | Compared by           |
|----------------------------------------------|--------------------------|-----------------------|
| An op on a parameter or a gradient           | The dispatcher           | Its lineage           |
| A buffer, or `to_local()` of a replica       | The version counter      | Its values            |
| `x`, after `parameter.data = x`              | Reading `x` at each call | Nothing: it is lost   |
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.checksums import Fingerprint, checksum
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.torch_private import local_shard, version
from shardfx.runtime.cluster.consistency import ConsistencyCheck
from shardfx.runtime.model.lineage import DeviceValue, Lineage
from shardfx.runtime.model.members import Member
from shardfx.runtime.model.sharding import Grid
from shardfx.runtime.model.tensor import ShardedTensor

_SAME_WRITES = (
    "Every rank must run the same ops with the same numbers on parameters, gradients and optimizer state. "
    "Look for a write, zero_grad or a scheduler's step under `if rank == 0`, and for a number that differs "
    "between ranks, such as a count of tokens, which needs an all_reduce first. To go on, load a "
    "checkpoint or overwrite these tensors on every rank."
)
_SAME_COPIES = (
    "These ranks hold copies of the same values, so a write to a buffer or to to_local() must be the same "
    "on all of them. Make it on every rank, or broadcast the tensor afterwards."
)


def compare_lineages(check: ConsistencyCheck, grid: Grid, tensors: Mapping[str, ShardedTensor]) -> None:
    """Make `check` fail unless all ranks have computed `tensors` in the same way."""
    among: tuple[int, ...] = ()
    if grid.independent_stages:
        among = grid.independent_stages
        tensors = {name: tensor for name, tensor in tensors.items() if tensor.sharding.region is not None}
    lineages = {name: tensor.lineage for name, tensor in tensors.items()}

    def explain() -> None:
        with grid.world.consistency_check("comparing writes") as second_check:
            histories = {name: str(lineage) for name, lineage in lineages.items()}
            second_check.require("changed tensors differently", _SAME_WRITES, histories, among=among)

    digest = hash(tuple([lineage.digest for lineage in lineages.values()]))
    check.require("", "", {"lineages": str(digest)}, among=among, investigate=explain)
    waiting = [
        (lineage.root, lineage.device_values) for lineage in lineages.values() if lineage.device_values
    ]
    if waiting or grid.independent_stages:  # where another stage may have some
        check.afterwards.append(functools.partial(_defer, grid, waiting))


def _defer(grid: Grid, waiting: list[tuple[Lineage, tuple[DeviceValue, ...]]]) -> None:
    """Mix GPU values into the lineages once every rank can read them, for the next check to compare."""
    for lineage, values in waiting:
        lineage.device_values = ()
        for value in values:
            value.is_compared = True

    def mix() -> None:
        for lineage, values in waiting:
            lineage.mix(hash(tuple(value.value() for value in values)))

    grid.world.deferred.add([*{value for _, values in waiting for value in values}], mix)


class ReplicaChecker:
    """Compares the plain tensors that several ranks hold: buffers, and the shards that have replicas."""

    def __init__(
        self, grid: Grid, parameters: Mapping[str, ShardedTensor], buffers: Mapping[str, Member]
    ) -> None:
        self._grid = grid
        self._readers: dict[str, Callable[[], Tensor | None]] = {
            name: member.get for name, member in buffers.items()
        }
        self._axes: dict[str, Axes] = dict.fromkeys(buffers, grid.mesh.axes)
        for name, parameter in parameters.items():
            self._axes[name] = parameter.sharding.copied_over
            self._readers[name] = functools.partial(local_shard, parameter)
        self._readers = {
            name: read for name, read in self._readers.items() if grid.mesh.size(*self._axes[name]) > 1
        }
        self._all_axes = sorted({self._axes[name] for name in self._readers})
        self._agreed = self._stamps()

    def compare(self, check: ConsistencyCheck) -> None:
        """Make `check` fail if a write has made copies differ."""
        stamps = self._stamps()
        written = (
            [] if stamps == self._agreed else [name for name in stamps if stamps[name] != self._agreed[name]]
        )

        def investigate() -> None:
            # A write on one rank is harmless if it changed nothing, or if a broadcast followed.
            with self._grid.world.consistency_check("comparing writes") as second_check:
                second_check.payload = written
            self.require_equal({name for names in second_check.payloads for name in names})

        for axes, tensors in self._by_axes(written).items():
            self._grid.world.compare_values(check, *self._topic(axes), tensors, investigate=investigate)
        check.afterwards.append(lambda: self._agreed.update(stamps))

    def accept(self, names: Iterable[str]) -> None:
        """Leave the writes made so far to these tensors out of later comparisons."""
        for name in filter(self._readers.__contains__, names):
            self._agreed[name] = _write_stamp(self._readers[name]())

    def require_equal(self, names: Iterable[str]) -> None:
        """Compare the copies of `names` by value. The host waits for the GPU."""
        chosen = set(names)
        with self._grid.world.consistency_check("comparing writes") as check:
            for axes, tensors in self._by_axes(name for name in self._readers if name in chosen).items():
                message, advice, among = self._topic(axes)
                sums = {name: checksum(tensor) for name, tensor in tensors.items()}
                check.require(message, advice, sums, among=among)

    def _stamps(self) -> dict[str, tuple[int, int]]:
        return {name: _write_stamp(read()) for name, read in self._readers.items()}

    def _by_axes(self, names: Iterable[str]) -> dict[Axes, dict[str, Tensor]]:
        """Group tensors by the axes that they are copied over. Every rank gets the same groups."""
        groups: dict[Axes, dict[str, Tensor]] = {axes: {} for axes in self._all_axes}
        for name in names:
            if (tensor := self._readers[name]()) is not None:
                groups[self._axes[name]][name] = tensor
        return groups

    def _topic(self, axes: Axes) -> tuple[str, str, tuple[int, ...]]:
        return "hold copies that differ", _SAME_COPIES, self._grid.mesh.group(axes, self._grid.world.rank)


def _write_stamp(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (id(tensor), version(tensor))


class AssignedData:
    """Watches `x` after `parameter.data = x`. torch would share x's memory, but a shard is a copy."""

    def __init__(self) -> None:
        self._in_transit: dict[str, Fingerprint] = {}

    def check(self, parameters: Mapping[str, ShardedTensor]) -> None:
        """Raise if a write to such an `x` was meant for its parameter."""
        lineages = {
            name: weight.lineage.root for name, weight in parameters.items() if weight.lineage.root.assigned
        }
        self._in_transit = {
            name: fingerprint for name, fingerprint in self._in_transit.items() if name in lineages
        }
        for name, lineage in lineages.items():
            assert lineage.assigned
            current = self._in_transit.pop(name, None) or Fingerprint(lineage.assigned[0])
            if not current.is_ready():
                self._in_transit[name] = current
            elif current.value() != lineage.assigned[1].value():
                raise RunError(
                    f"A tensor was assigned to {name}.data and changed afterwards. The shards are a copy of "
                    "it, so the change has not reached them. Assign it again after each change, or assign a "
                    "clone() if the parameter should keep its values."
                )
        _release_unshared([lineage for name, lineage in lineages.items() if name not in self._in_transit])


def _release_unshared(lineages: list[Lineage]) -> None:
    """Stop watching the tensors whose memory the script no longer holds, which frees it."""
    weak: list[Any] = [(lineage, *_weakly(*lineage.assigned)) for lineage in lineages if lineage.assigned]
    for lineage in lineages:
        lineage.assigned = None
    for lineage, reference, empty, geometry, fingerprint in weak:
        if (storage := reference()) is not None:
            lineage.assigned = empty.set_(storage, *geometry), fingerprint


def _weakly(tensor: Tensor, fingerprint: Fingerprint) -> tuple[Any, ...]:
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return weakref.ref(tensor.untyped_storage()), empty, geometry, fingerprint
