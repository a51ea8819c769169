"""Restores a checkpoint on any mesh. Nothing changes until every rank has found it whole and fitting."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.checkpoint import frozen, index, optimizer_state
from shardfx.runtime.checkpoint.disk import Disk
from shardfx.runtime.checkpoint.folder import has_checkpoint, is_foreign
from shardfx.runtime.checkpoint.index import INDEX_FILE, Chunk, Index, Item
from shardfx.runtime.checkpoint.parts import (
    Entry,
    Part,
    entries_of,
    listed,
    overlap,
    sharded_like,
    sizes_of,
    stateful_modules,
    whole_beside,
    within,
)
from shardfx.runtime.checkpoint.values import from_bytes
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.model.shards import Shards

_SAME = "Pass the same on every rank."


@dataclass(frozen=True)
class _Checkpoint:
    folder: Path
    items: Index
    digest: str
    disk: Disk
    checked: set[Chunk] = field(default_factory=set)

    @classmethod
    def open(cls, folder: Path, disk: Disk) -> _Checkpoint:
        try:
            text = index.sealed_text(folder)
        except OSError as error:
            raise RunError(f"Cannot read the checkpoint at {folder}: {error}") from error
        if not text:
            raise RunError(_why_not(folder))
        return cls(folder, index.decode(text, folder), f"checksum {zlib.crc32(text.encode()):08x}", disk)

    def data(self, chunk: Chunk) -> bytes:
        file = self.folder / chunk.file
        try:
            with file.open("rb") as stream:
                stream.seek(chunk.offset)
                data = stream.read(chunk.length)
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        else:
            self.disk.progress()
            if len(data) == chunk.length and zlib.crc32(data) == chunk.crc32:
                self.checked.add(chunk)
                return data
            fault = "is truncated" if len(data) < chunk.length else "is corrupted"
        if (now := index.sealed_text(self.folder)) and chunk.file not in now:
            raise RunError(f"Another job saved to {self.folder} meanwhile. End that job, and load again.")
        name = next(".".join(key) for key, item in self.items.items() if chunk in item.chunks)
        raise RunError(f"{file}, which holds {name}, {fault}. Use another copy, or an earlier checkpoint.")

    def value(self, *key: str) -> Any:
        return from_bytes(self.data(self.items[key].chunks[0]))

    def fill(self, part: Part, item: Item) -> None:
        for chunk in _needed(part, item):
            if (common := overlap(part.region, chunk.region)) is not None:
                part.write(common, from_bytes(self.data(chunk))[within(common, chunk.region)])


def load(path: Path, shards: Shards, optimizers: Sequence[Optimizer]) -> tuple[dict[str, int], Any]:
    """Gives the state of the random ops, and `extra`."""
    world = shards.world
    with world.roll_call("load") as roll:
        shards.check_structure()
        slots = optimizer_state.by_slot(optimizers)
        kinds = {slot: type(optimizer).__name__ for slot, optimizer in slots.items()}
        roll.facts.append(Facts("would load different things", _SAME, kinds))
    with (disk := Disk(world, "load", path)).working():
        checkpoint = _Checkpoint.open(path, disk)
        items, entries, modules = checkpoint.items, entries_of(shards), stateful_modules(shards)
        left_out = checkpoint.value("frozen") if ("frozen",) in items else {}
        omitted = [entry for entry in entries if entry.keys[0] in left_out]
        entries = [entry for entry in entries if entry.keys[0] not in left_out]
        faults = _model_differences(items, entries, modules) + frozen.differences(omitted, left_out)
        if faults := faults + _optimizer_differences(checkpoint, shards, slots):
            raise RunError(
                f"The checkpoint at {path} does not fit, so nothing was loaded:{listed(faults)}\nBuild the "
                "model and the optimizer as they were. To load only the weights, leave the optimizer out."
            )
    with world.roll_call("load") as roll:
        roll.facts.append(Facts("would load different things", _SAME, {"checkpoint": checkpoint.digest}))
        unfilled = set(shards.unfilled())
        omitted = [entry for entry in omitted if entry.name not in unfilled]
        roll.note = frozen.note(omitted, shards, [])
    frozen.warn_if_changed(path, frozen.describe(omitted, roll.notes), left_out)
    with disk.working():
        states = {slot: _optimizer_state(checkpoint, slot, shards, entries) for slot in slots}
        settings = {slot: checkpoint.value(slot, "param_groups") for slot in slots}
        for chunk in sorted(_to_check(items, shards, entries) - checkpoint.checked):
            checkpoint.data(chunk)
        extra_states = [(module, checkpoint.value("model", key)) for key, module in modules.items()]
        random, extra = checkpoint.value("random"), checkpoint.value("extra")
    with disk.working():
        for slot, optimizer in slots.items():
            optimizer_state.restore(shards, optimizer, settings[slot], states[slot])
        try:
            for entry in entries:
                checkpoint.fill(entry.part, items["model", entry.keys[0]])
        except RunError as error:
            raise RunError(f"Loading broke off, so the model is half loaded. {error}") from None
        for module, value in extra_states:
            module.set_extra_state(value)
    shards.mark_filled(entry.name for entry in entries)
    return random, extra


def _why_not(folder: Path) -> str:
    if is_foreign(folder):
        return (
            f"The checkpoint at {folder} was not written by shardfx.save. Read one of "
            "torch.distributed.checkpoint with its own `load`, into sharded.state_dict()."
        )
    if (folder / INDEX_FILE).exists():
        return (
            f"{folder / INDEX_FILE} is truncated or corrupted. Nothing was loaded. Use another copy, or an "
            "earlier checkpoint."
        )
    if folder.is_dir() and has_checkpoint(folder):
        return (
            f"{folder} has a checkpoint's data, but no {INDEX_FILE} file. `cp *` skips that one: copy it "
            "too. To start over instead, delete the .distcp files."
        )
    cause = f"it has no {INDEX_FILE} file" if folder.exists() else "it does not exist"
    return (
        f"There is no checkpoint at {folder}: {cause}. Pass a folder that shardfx.save wrote, and that every "
        "host can see. To resume only if there is one, ask shardfx.has_checkpoint(path). For safetensors, "
        "call shardfx.load_safetensors."
    )


def _model_differences(items: Index, entries: list[Entry], other_keys: Iterable[str]) -> list[str]:
    saved = {key[1]: item for key, item in items.items() if key[0] == "model"}
    own = [*(key for entry in entries for key in entry.keys), *other_keys]
    faults = [f"{key} is missing from it" for key in own if key not in saved]
    faults += [f"{key} is in it, and not in the model" for key in sorted(saved.keys() - own)]
    for entry in entries:
        name, part = entry.keys[0], entry.part
        if (item := saved.get(name)) is None:
            continue
        both_float = item.dtype and item.dtype.is_floating_point and part.local.is_floating_point()
        if item.shape != part.shape:
            faults.append(f"{name} has shape {list(item.shape)} in it, and {list(part.shape)} in the model")
        elif item.dtype != part.local.dtype and not both_float:
            faults.append(f"{name} is {item.dtype} in it, and {part.local.dtype} in the model")
        apart = [key for key in entry.keys if saved.get(key, item) != item]
        faults += [f"{key} is tied to {name} in the model, and not in it" for key in apart]
    return faults


def _optimizer_differences(
    checkpoint: _Checkpoint, shards: Shards, slots: Mapping[str, Optimizer]
) -> list[str]:
    saved = next(
        n for n in itertools.count() if (optimizer_state.slot_of(n), "class") not in checkpoint.items
    )
    if slots and not saved:
        return ["it was saved without an optimizer"]
    if slots and saved != len(slots):
        return [f"the number of optimizers was {saved}, and is now {len(slots)}"]
    faults = []
    for number, (slot, optimizer) in enumerate(slots.items()):
        kind, groups = checkpoint.value(slot, "class"), checkpoint.value(slot, "param_groups")
        which = f"at place {number} of the list, " if saved > 1 else ""
        faults += [which + it for it in optimizer_state.differences(shards, optimizer, kind, groups)]
    return faults


def _to_check(items: Index, shards: Shards, entries: list[Entry]) -> set[Chunk]:
    """What this rank will read, and its share of the files, so that every byte is checked by some rank."""
    chunks = [chunk for item in items.values() for chunk in item.chunks]
    files = sorted({chunk.file for chunk in chunks}, key=lambda file: (len(file), file))
    share = set(files[shards.world.rank :: shards.world.size])
    return {chunk for chunk in chunks if chunk.file in share} | {
        chunk for entry in entries for chunk in _needed(entry.part, items["model", entry.keys[0]])
    }


def _needed(part: Part, item: Item) -> list[Chunk]:
    """The chunks that overlap the part. There may be one for each rank, so this is kept cheap."""
    if part.region is None or not all(sizes_of(part.region)):
        return []
    chunks = list(item.chunks)
    for dim, run in enumerate(part.region):
        chunks = [it for it in chunks if run.start - it.shape[dim] < it.start[dim] < run.stop]
    return chunks


def _optimizer_state(
    checkpoint: _Checkpoint, slot: str, shards: Shards, entries: list[Entry]
) -> dict[str, dict[str, Any]]:
    """For other stages' parameters too, since every rank must take the same path through a step."""
    saved_dtypes = {entry.name: checkpoint.items["model", entry.keys[0]].dtype for entry in entries}
    state: dict[str, dict[str, Any]] = {}
    for key, item in checkpoint.items.items():
        if key[:2] != (slot, "state"):
            continue
        name = key[2]
        if item.dtype is None:
            state.setdefault(name, {})[key[3]] = checkpoint.value(*key)
            continue
        if item.sharded:
            parameter = shards.parameters[name]
            dtype = parameter.dtype if item.dtype == saved_dtypes[name] else item.dtype
            tensor = torch.empty_like(parameter.detach(), dtype=dtype)
            part = sharded_like(shards, name, local_shard(tensor))
        else:
            tensor = torch.empty(item.shape, dtype=item.dtype, device="cpu")
            part = whole_beside(shards, name, tensor)
        checkpoint.fill(part, item)
        state.setdefault(name, {})[key[3]] = tensor
    return state
