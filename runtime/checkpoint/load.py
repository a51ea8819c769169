"""Restores a checkpoint on any mesh. Nothing changes until every rank has found it whole and fitting."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.checkpoint import index, optimizer_state
from shardfx.runtime.checkpoint.index import Chunk, Index, Item
from shardfx.runtime.checkpoint.parts import (
    Entry,
    Part,
    entries_of,
    listed,
    overlap,
    sharded_like,
    stateful_modules,
    whole_beside,
    within,
)
from shardfx.runtime.checkpoint.values import from_bytes
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.model.shards import Shards


@dataclass(frozen=True)
class _Checkpoint:
    folder: Path
    items: Index

    def data(self, chunk: Chunk) -> bytes:
        file = self.folder / chunk.file
        try:
            with file.open("rb") as stream:
                stream.seek(chunk.offset)
                data = stream.read(chunk.length)
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        else:
            if len(data) == chunk.length and zlib.crc32(data) == chunk.crc32:
                return data
            fault = "is truncated" if len(data) < chunk.length else "is corrupted"
        name = next(".".join(key) for key, item in self.items.items() if chunk in item.chunks)
        raise RunError(f"{file}, which holds {name}, {fault}. Use another copy, or an earlier checkpoint.")

    def value(self, *key: str) -> Any:
        return from_bytes(self.data(self.items[key].chunks[0]))

    def fill(self, part: Part, item: Item) -> None:
        for chunk in item.chunks:
            if (common := overlap(part.region, chunk.region)) is not None:
                part.write(common, from_bytes(self.data(chunk))[within(common, chunk.region)])


def load(path: Path, shards: Shards, optimizer: Optimizer | None) -> tuple[dict[str, int], Any]:
    """Gives the state of the random ops, and `extra`."""
    with shards.world.roll_call("load") as roll:
        shards.check_structure()
        items, seal = index.read(path)
        checkpoint, entries = _Checkpoint(path, items), entries_of(shards)
        faults = _model_differences(items, entries, stateful_modules(shards))
        if optimizer is not None:
            faults += _optimizer_differences(checkpoint, shards, optimizer)
        if faults:
            raise RunError(
                f"The checkpoint at {path} does not fit, so nothing was loaded:{listed(faults)}\nBuild the "
                "model and the optimizer as they were. To load only the weights, leave the optimizer out."
            )
        facts = {"checkpoint": f"checksum {seal[:12]}", "optimizer": type(optimizer).__name__}
        roll.facts.append(Facts("would load different things", "Pass the same on every rank.", facts))
    with shards.world.roll_call("load"):
        state, checked = ({}, set()) if optimizer is None else _optimizer_state(checkpoint, shards, entries)
        for chunk in sorted(_to_check(items, shards, entries) - checked, key=_place):
            checkpoint.data(chunk)
        extra_states = [(it, checkpoint.value("model", key)) for key, it in stateful_modules(shards).items()]
        random, extra = checkpoint.value("random"), checkpoint.value("extra")
    with shards.world.roll_call("load"):
        if optimizer is not None:
            optimizer_state.restore(shards, optimizer, checkpoint.value("optimizer", "param_groups"), state)
        try:
            for entry in entries:
                checkpoint.fill(entry.part, items["model", entry.keys[0]])
        except RunError as error:
            raise RunError(
                f"The checkpoint changed while loading, so the model is half loaded. {error}"
            ) from None
        for module, value in extra_states:
            module.set_extra_state(value)
    shards.mark_filled(entry.name for entry in entries)
    return random, extra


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


def _optimizer_differences(checkpoint: _Checkpoint, shards: Shards, optimizer: Optimizer) -> list[str]:
    if ("optimizer", "class") not in checkpoint.items:
        return ["it was saved without an optimizer"]
    kind, groups = checkpoint.value("optimizer", "class"), checkpoint.value("optimizer", "param_groups")
    return optimizer_state.differences(shards, optimizer, kind, groups)


def _to_check(items: Index, shards: Shards, entries: list[Entry]) -> set[Chunk]:
    """What this rank will read, and its share of the files, so that every byte is checked by some rank."""
    chunks = {chunk for item in items.values() for chunk in item.chunks}
    files = sorted({chunk.file for chunk in chunks}, key=lambda file: (len(file), file))
    share = set(files[shards.world.rank :: shards.world.size])
    return {chunk for chunk in chunks if chunk.file in share} | {
        chunk for entry in entries for chunk in _needed(entry.part, items["model", entry.keys[0]])
    }


def _needed(part: Part, item: Item) -> set[Chunk]:
    return {chunk for chunk in item.chunks if overlap(part.region, chunk.region) is not None}


def _place(chunk: Chunk) -> tuple[str, int]:
    return chunk.file, chunk.offset


def _optimizer_state(
    checkpoint: _Checkpoint, shards: Shards, entries: list[Entry]
) -> tuple[dict[str, dict[str, Any]], set[Chunk]]:
    """New state for the parameters that this rank stores, and the chunks that were checked in reading it."""
    saved_dtypes = {entry.name: checkpoint.items["model", entry.keys[0]].dtype for entry in entries}
    state: dict[str, dict[str, Any]] = {}
    checked: set[Chunk] = set()
    for key, item in checkpoint.items.items():
        if key[:2] != ("optimizer", "state") or shards.regions[name := key[2]] is None:
            continue
        if item.dtype is None:
            state.setdefault(name, {})[key[3]] = checkpoint.value(*key)
            continue
        if item.sharded:
            parameter = shards.parameters[name]
            dtype = parameter.dtype if item.dtype == saved_dtypes[name] else item.dtype
            tensor = torch.empty_like(parameter.detach(), dtype=dtype)
            part = sharded_like(shards, name, local_shard(tensor))
        else:
            tensor = torch.empty(item.shape, dtype=item.dtype)
            part = whole_beside(shards, name, tensor)
        checkpoint.fill(part, item)
        checked |= _needed(part, item)
        state.setdefault(name, {})[key[3]] = tensor
    return state, checked
