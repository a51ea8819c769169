"""This rank's parts of a model's parameters and buffers, under the names of its state dict."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardfx.compiler.errors import first_few
from shardfx.runtime.model.gather import assemble
from shardfx.runtime.model.members import buffers_of
from shardfx.runtime.model.shards import Shards, write_buffer

Region = tuple[slice, ...]

# The most that is read or written at once, unless a single row is longer.
BLOCK_BYTES = 16 * 2**20
_SHOWN = 20


@dataclass(frozen=True)
class Part:
    """The `region` of a tensor that this rank holds in `local`. On another stage the region is None."""

    shape: tuple[int, ...]
    region: Region | None
    local: torch.Tensor
    sharded: bool  # laid out like a parameter, rather than whole on each rank that has it
    replica: int  # this rank's place among those that hold the same region
    replicas: int

    def view(self, region: Region) -> torch.Tensor:
        assert self.region is not None
        return self.local.detach()[within(region, self.region)]

    def write(self, region: Region, values: torch.Tensor) -> None:
        write_buffer(self.view(region), values)


@dataclass(frozen=True)
class Entry:
    """A parameter or a persistent buffer."""

    name: str  # the one that `Shards` knows it by
    keys: tuple[str, ...]  # in the state dict; a tied tensor has several
    part: Part
    is_buffer: bool

    @property
    def meta(self) -> torch.Tensor:
        return torch.empty(self.part.shape, dtype=self.part.local.dtype, device="meta")


def entries_of(shards: Shards) -> list[Entry]:
    state = shards.model.state_dict(keep_vars=True)
    keys: dict[int, list[str]] = {}
    for key, value in state.items():
        keys.setdefault(id(value), []).append(key)
    entries = []
    # A state-dict hook may rename a tensor. One that it drops or replaces goes by its own names.
    for name, parameter in shards.parameters.items():
        own = keys.get(id(parameter), shards.members[name].names)
        entries.append(Entry(name, tuple(own), sharded_like(shards, name, shards.local(name)), False))
    for name, member in buffers_of(shards.model).items():
        buffer, world = member.get(), shards.world
        if own := keys.get(id(buffer), [key for key in member.names if key in state]):
            part = Part(tuple(buffer.shape), everything(buffer.shape), buffer, False, world.rank, world.size)
            entries.append(Entry(name, tuple(own), part, True))
    return entries


def whole_on_rank_0(shards: Shards, entry: Entry) -> torch.Tensor:
    """In host memory there, and on the meta device elsewhere. All ranks call this together."""
    if entry.is_buffer:
        return entry.meta if shards.world.rank else entry.part.local.detach().cpu()
    with shards.world.guard(f"gathering {entry.name}"):
        whole = assemble(shards, entry.name, entry.part.local, 0)
    return entry.meta if whole is None else whole


def stateful_modules(shards: Shards) -> dict[str, Any]:
    """The modules that define `get_extra_state`, by their key in the state dict."""
    return {
        f"{path}._extra_state".lstrip("."): module
        for path, module in shards.model.named_modules()
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state
    }


def sharded_like(shards: Shards, name: str, local: torch.Tensor) -> Part:
    """The part that `local` is of a tensor that is laid out like the parameter `name`."""
    storage = shards.storage[name]
    splitting = [axis for axes in storage.dims for axis in axes]
    return Part(tuple(storage.shape), shards.regions[name], local, True, *_replica(shards, name, splitting))


def whole_beside(shards: Shards, name: str, tensor: torch.Tensor) -> Part:
    """A tensor that is whole on each rank that stores some of the parameter `name`."""
    return Part(tuple(tensor.shape), everything(tensor.shape), tensor, False, *_replica(shards, name, []))


def everything(shape: Sequence[int]) -> Region:
    return tuple(slice(0, size) for size in shape)


def sizes_of(region: Region) -> tuple[int, ...]:
    return tuple(run.stop - run.start for run in region)


def within(inner: Region, outer: Region) -> Region:
    """`inner`, counted from the corner of `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def overlap(one: Region | None, other: Region) -> Region | None:
    if one is None:
        return None
    runs = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(one, other, strict=True))
    return runs if all(run.start < run.stop for run in runs) else None


def blocks(part: Part) -> Iterator[Region]:
    """The part's region in runs of rows, each of which spans about `BLOCK_BYTES` of the whole tensor."""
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
    """Indented lines for an error, or the first of very many."""
    return "".join(f"\n  {line}" for line in first_few(lines, _SHOWN))


def _replica(shards: Shards, name: str, splitting: Sequence[str]) -> tuple[int, int]:
    mesh, owner = shards.mesh, shards.storage[name].owner
    axes = tuple(axis for axis in mesh.axes if axis not in splitting and not (owner and axis == owner[0]))
    return mesh.index(axes, mesh.coordinates(shards.world.rank)), mesh.size(*axes)
