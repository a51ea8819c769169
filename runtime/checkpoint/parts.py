"""The part of each tensor that this rank holds, and a model's tensors under their state-dict keys."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardfx.compiler.errors import first_few
from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model.members import buffers_of, parameters_of
from shardfx.runtime.model.sharding import Region, sizes_of
from shardfx.runtime.model.shards import write_buffer
from shardfx.runtime.model.tensor import ShardedTensor

# The most that is read or written at once, unless a single row is longer.
BLOCK_BYTES = 16 * 2**20
_SHOWN = 20


@dataclass(frozen=True)
class Part:
    """The `region` of a tensor that this rank holds in `local`. It is None on other pipeline stages."""

    shape: tuple[int, ...]
    region: Region | None
    local: torch.Tensor
    sharded: bool  # laid out like a parameter, rather than replicated on the ranks that have it
    replica: int  # this rank's index among the ranks that hold the same region
    replicas: int

    def view(self, region: Region) -> torch.Tensor:
        assert self.region is not None
        return self.local.detach()[within(region, self.region)]

    def write(self, region: Region, values: torch.Tensor) -> None:
        write_buffer(self.view(region), values)


@dataclass(frozen=True)
class Entry:
    """A parameter or a persistent buffer of a model."""

    name: str  # as in `named_parameters()` or `named_buffers()`
    keys: tuple[str, ...]  # in the state dict; a tied tensor has several
    tensor: torch.Tensor
    part: Part
    is_buffer: bool

    @property
    def meta(self) -> torch.Tensor:
        return torch.empty(self.part.shape, dtype=self.part.local.dtype, device="meta")


def entries_of(model: nn.Module, world: World) -> list[Entry]:
    state = model.state_dict(keep_vars=True)
    keys: dict[int, list[str]] = {}
    for key, value in state.items():
        keys.setdefault(id(value), []).append(key)
    entries = []
    # A state-dict hook may rename a tensor. If it drops or replaces one, the tensor keeps its own names.
    for is_buffer, members in ((False, parameters_of(model)), (True, buffers_of(model))):
        for name, member in members.items():
            tensor = member.get()
            own_names = [key for key in member.names if key in state or not is_buffer]
            if own_keys := keys.get(id(tensor), own_names):
                entries.append(Entry(name, tuple(own_keys), tensor, part_of(tensor, world), is_buffer))
    return entries


def other_state(model: nn.Module, entries: Sequence[Entry]) -> dict[str, Any]:
    """Return what the state dict has besides `entries`, such as `get_extra_state` values and metrics."""
    keys = {key for entry in entries for key in entry.keys}
    # A sharded tensor here is one that a state-dict hook has derived from a parameter.
    state = model.state_dict(keep_vars=True).items()
    return {key: value for key, value in state if key not in keys and not isinstance(value, ShardedTensor)}


def part_of(tensor: torch.Tensor, world: World) -> Part:
    """Return this rank's part of a sharded tensor, or of a plain tensor that all ranks replicate."""
    shape = tuple(tensor.shape)
    if isinstance(tensor, ShardedTensor):
        sharding = tensor.sharding
        tensor.await_uploads()
        mesh, axes = sharding.grid.mesh, sharding.copied_over
        return Part(
            shape,
            sharding.region,
            local_shard(tensor),
            True,
            mesh.index(axes, sharding.grid.coordinates),
            mesh.size(*axes),
        )
    return Part(shape, everything(shape), tensor, False, world.rank, world.size)


def part_beside(parameter: torch.Tensor, tensor: torch.Tensor, world: World) -> Part:
    """Return the part for a plain tensor that is replicated on the pipeline stage that stores `parameter`."""
    ranks = parameter.sharding.stage if isinstance(parameter, ShardedTensor) else range(world.size)
    return Part(
        tuple(tensor.shape), everything(tensor.shape), tensor, False, ranks.index(world.rank), len(ranks)
    )


def everything(shape: Sequence[int]) -> Region:
    return tuple(slice(0, size) for size in shape)


def within(inner: Region, outer: Region) -> Region:
    """Return `inner` relative to the start of `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def overlap(first: Region, second: Region) -> Region | None:
    runs = tuple(
        slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True)
    )
    return runs if all(run.start < run.stop for run in runs) else None


def blocks(part: Part) -> Iterator[Region]:
    """Split the part's region into runs of rows that each span about `BLOCK_BYTES` of the full tensor."""
    if part.region is None or not math.prod(sizes_of(part.region)):
        return
    if not part.region:
        yield ()
        return
    rows, *others = part.region
    step = max(1, BLOCK_BYTES // (math.prod(part.shape[1:]) * part.local.itemsize))
    for start in range(rows.start, rows.stop, step):
        yield (slice(start, min(start + step, rows.stop)), *others)


def listed(lines: Sequence[str]) -> str:
    """Format lines as an indented list for a message. A long list is cut short."""
    return "".join(f"\n  {line}" for line in first_few(lines, _SHOWN))
