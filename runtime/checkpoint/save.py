"""Writes a checkpoint in the format of torch.distributed.checkpoint.

1. Each rank writes a data file under a new name, and a list of what is in it.
2. Rank 0 merges the lists into an index, and commits that. See `folder.py`.
"""

from __future__ import annotations

import contextlib
import json
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint import frozen, index, optimizer_state
from shardfx.runtime.checkpoint.disk import Disk
from shardfx.runtime.checkpoint.folder import Draft, durable
from shardfx.runtime.checkpoint.index import Chunk, Item, Key
from shardfx.runtime.checkpoint.parts import (
    Entry,
    Part,
    Region,
    blocks,
    entries_of,
    sizes_of,
    stateful_modules,
)
from shardfx.runtime.checkpoint.values import plain, to_bytes
from shardfx.runtime.cluster.checksums import checksum
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.model.shards import Shards


@dataclass(frozen=True)
class _Contents:
    """What one rank has to write."""

    parts: dict[Key, Part]
    values: dict[Key, Any]
    aliases: dict[Key, Key]


def save(
    path: Path,
    shards: Shards,
    optimizers: Sequence[Optimizer],
    random: Mapping[str, int],
    extra: Any,
    *,
    with_frozen: bool,
    check_copies: bool,
) -> None:
    world = shards.world
    with world.roll_call("save") as roll:
        state = [[optimizer.state.get(it) for it in shards.parameters.values()] for optimizer in optimizers]
        shards.check_before_saving(roll, (state, extra), wait=False, copies=check_copies)
        entries = entries_of(shards)
        candidates = [] if with_frozen else frozen.among(entries, shards)
        roll.facts.append(_facts(path, shards, optimizers, candidates, check_copies))
        roll.note = frozen.note(candidates, shards, optimizers)
    left_out = frozen.describe(candidates, roll.notes)
    disk, draft = Disk(world, "save", path), None
    try:
        with disk.working(), failing_safely(path):
            common = {"format_version": index.VERSION, "random": dict(random), "extra": plain(extra, "extra")}
            kept = [entry for entry in entries if entry.keys[0] not in left_out]
            contents = _contents(
                shards, kept, optimizers, common | ({"frozen": left_out} if left_out else {})
            )
            if world.rank == 0:
                frozen.check_nothing_is_lost(path, left_out)
                draft = Draft.begin(path.resolve())
        with world.roll_call("save") as roll:
            roll.note = draft and [draft.id, draft.in_place]
        draft = Draft(path.resolve(), *roll.notes[0])
        with disk.working(), failing_safely(path):
            _write_data(draft, world.rank, contents, check_copies, disk)
        with disk.working(), failing_safely(path):
            if world.rank == 0:
                with _unless_overtaken(draft):
                    merged = _merge(draft, world.size, disk)
                    merged |= {alias: merged[key] for alias, key in contents.aliases.items()}
                    draft.commit(index.encode(merged))
    except RunError:
        if world.rank == 0 and draft is not None:
            draft.abandon()
        raise


@contextlib.contextmanager
def failing_safely(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot save to {path}: {error}. A checkpoint that was there is still whole. Make room or "
            "choose another path, and save again."
        ) from error


def _facts(
    path: Path, shards: Shards, optimizers: Sequence[Optimizer], omitted: list[Entry], check_copies: bool
) -> Facts:
    values = {"path": str(path), "check_copies": str(check_copies)}
    for slot, optimizer in optimizer_state.by_slot(optimizers).items():
        values[slot] = type(optimizer).__name__
        for number, names in enumerate(optimizer_state.names_by_group(shards, optimizer)):
            values |= {f"{name} in {slot}": f"group {number}" for name in names}
    values |= {entry.name: "left out as frozen" for entry in omitted}
    advice = "Pass the same arguments on every rank, and optimizers over all stages' parameters."
    return Facts("would save different things", advice, values)


def _contents(
    shards: Shards, entries: list[Entry], optimizers: Sequence[Optimizer], top_level: Mapping[str, Any]
) -> _Contents:
    parts: dict[Key, Part] = {("model", entry.keys[0]): entry.part for entry in entries}
    aliases: dict[Key, Key] = {("model", key): ("model", it.keys[0]) for it in entries for key in it.keys[1:]}
    common: dict[Key, Any] = {(key,): value for key, value in top_level.items()}
    for key, module in stateful_modules(shards).items():
        common["model", key] = plain(module.get_extra_state(), key)
    values: dict[Key, Any] = {}
    for slot, optimizer in optimizer_state.by_slot(optimizers).items():
        common[slot, "param_groups"] = optimizer_state.settings_of(shards, optimizer)
        common[slot, "class"] = type(optimizer).__name__
        for (name, key), value in optimizer_state.state_of(shards, optimizer).items():
            (parts if isinstance(value, Part) else values)[slot, "state", name, key] = value
    return _Contents(parts, values | (common if shards.world.rank == 0 else {}), aliases)


def _write_data(draft: Draft, rank: int, contents: _Contents, check_copies: bool, disk: Disk) -> None:
    file = draft.file(rank, "distcp")
    if not draft.folder.is_dir():
        raise RunError(
            f"Rank {rank} does not see the folder {draft.folder}, which rank 0 had. Save to a file system "
            "that all hosts share, and to a path that no other job saves to."
        )
    items, copies = {}, []
    with durable(file) as stream:

        def append(value: Any, region: Region) -> Chunk:
            data, offset = to_bytes(value), stream.tell()
            stream.write(data)
            disk.progress()
            start = tuple(run.start for run in region)
            return Chunk(file.name, offset, len(data), zlib.crc32(data), start, sizes_of(region))

        for key, part in contents.parts.items():
            if part.region is None:
                continue
            name = ".".join(key)
            # Replicas that must be equal take turns, so that all ranks write about as much.
            writer = zlib.crc32(name.encode()) % part.replicas if check_copies else 0
            chunks = [append(_compact(part.view(it)), it) for it in blocks(part) if writer == part.replica]
            items[key] = Item(part.local.dtype, part.shape, part.sharded, tuple(chunks))
            if check_copies and part.replicas > 1:
                copies.append([name, str(part.region), checksum(part.local)])
                disk.progress()
        for key, value in contents.values.items():
            items[key] = Item(None, (), False, (append(value, ()),))
            if check_copies:
                copies.append([".".join(key), "", str(zlib.crc32(ascii(value).encode()))])
    with durable(draft.file(rank, "json")) as stream:
        rows = [[key, index.dtype_name(it), it.shape, it.sharded, it.chunks] for key, it in items.items()]
        stream.write(json.dumps([rows, copies]).encode())


def _compact(view: torch.Tensor) -> torch.Tensor:
    """A plain copy, since `torch.save` would write the class, and all the memory that a view looks into."""
    return torch.empty(view.shape, dtype=view.dtype, device="cpu").copy_(view).as_subclass(torch.Tensor)


def _merge(draft: Draft, world_size: int, disk: Disk) -> dict[Key, Item]:
    merged: dict[Key, Item] = {}
    chunks: dict[Key, list[Chunk]] = {}
    first_copies: dict[tuple[str, str], tuple[str, int]] = {}
    for rank in range(world_size):
        file = draft.file(rank, "json")
        try:
            rows, copies = json.loads(file.read_bytes())
        except FileNotFoundError:
            raise RunError(
                f"Rank 0 does not see {file}, which rank {rank} wrote. Save to a file system that all hosts "
                "share."
            ) from None
        disk.progress()
        for name, region, value in copies:
            first, holder = first_copies.setdefault((name, region), (value, rank))
            if first != value:
                raise RunError(
                    f"The ranks disagree on {name}: the copies on ranks {holder} and {rank} differ, so "
                    "nothing was saved. Every rank must write the same values to a replicated tensor, and "
                    "step its optimizer equally often. To save the lowest rank's copies all the same, pass "
                    "check_copies=False."
                )
        for path, dtype, shape, sharded, written in rows:
            if (key := tuple(path)) not in merged:
                merged[key], chunks[key] = (
                    Item(dtype and getattr(torch, dtype), tuple(shape), sharded, ()),
                    [],
                )
            if dtype or not chunks[key]:
                for data_file, offset, length, crc32, start, sizes in written:
                    chunks[key].append(Chunk(data_file, offset, length, crc32, tuple(start), tuple(sizes)))
    for key, item in merged.items():
        if sum(math.prod(chunk.shape) for chunk in chunks[key]) != math.prod(item.shape):
            raise RunError(
                f"The ranks disagree on {'.'.join(key)}: only some have it, so nothing was saved. Every "
                "rank must step its optimizer equally often."
            )
    return {key: replace(item, chunks=tuple(chunks[key])) for key, item in merged.items()}


@contextlib.contextmanager
def _unless_overtaken(draft: Draft) -> Iterator[None]:
    try:
        yield
    except (OSError, RunError) as error:
        if draft.ticket.exists():
            raise
        raise RunError(
            f"Another job began to save to {draft.target} during this save, so this one was dropped. A "
            "checkpoint that is there is whole. End one of the jobs, or give each its own path."
        ) from error
