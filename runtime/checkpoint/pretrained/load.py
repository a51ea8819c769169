"""Fills a sharded model from safetensors, each rank reading only its own parts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from shardfx.compiler.errors import RunError, warn
from shardfx.compiler.torch_private import own_parameters
from shardfx.runtime.checkpoint.disk import Disk
from shardfx.runtime.checkpoint.parts import Entry, entries_of, listed
from shardfx.runtime.checkpoint.pretrained.files import StoredTensor, stored_in
from shardfx.runtime.checkpoint.pretrained.transformers_names import as_in_model
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.model.shards import Shards


def load_safetensors(path: Path, shards: Shards, strict: bool) -> list[str]:
    with shards.world.roll_call("load_safetensors"):
        shards.check_structure()
    with (disk := Disk(shards.world, "load_safetensors", path)).working():
        entries, stored = entries_of(shards), stored_in(path)
        keys = {key for entry in entries for key in entry.keys}
        found = as_in_model(stored, shards.model)
        names = match_prefix(found, keys)
        sources = {names[key]: source for key, source in found.items()}
        present = [entry for entry in entries if not sources.keys().isdisjoint(entry.keys)]
        absent = [entry for entry in entries if sources.keys().isdisjoint(entry.keys)]
        unfilled = set(shards.unfilled())
        kept = [entry.name for entry in absent if entry.is_buffer and entry.name not in unfilled]
        missing = [entry.keys[0] for entry in absent if entry.name not in kept]
        unused = [key for key in sources if key not in keys]
        faults = [fault for entry in present for fault in _faults(entry, sources)]
        if faults or (missing and strict) or not present:
            raise _mismatch(path, faults, missing if strict or not present else [], unused)
    with shards.world.roll_call("load_safetensors") as roll:
        held = {key: f"{it.meta.dtype}{list(it.meta.shape)}" for key, it in stored.items()}
        roll.facts.append(Facts("read different files", "Give every rank the same weights.", held))
    with disk.working():
        for entry in present:
            source = next(sources[key] for key in entry.keys if key in sources)
            for block, values in source.read(entry.part):
                entry.part.write(block, values)
                disk.progress()
    shards.mark_filled(entry.name for entry in present)
    if strict and kept:
        _warn(f"{path} lacks these buffers, which keep the values that the model gave them:", kept)
    if strict and (homeless := _homeless(unused, shards.model)):
        _warn(f"The model has no place for these tensors of {path}:", homeless)
    return [entry.keys[0] for entry in absent]


def match_prefix(given: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """A new name for each given one: with the one prefix added or removed that makes most of them wanted.

    The weights of a base model lack the name under which a model with a head holds it, and the reverse.
    """
    spare, needed = set(given) - set(wanted), set(wanted) - set(given)
    votes = Counter(("", prefix) for name in needed for prefix, rest in _splits(name) if rest in spare)
    votes.update((prefix, "") for name in spare for prefix, rest in _splits(name) if rest in needed)
    match votes.most_common(2):
        case [((old, new), _)]:
            pass
        case [((old, new), most), (_, fewer)] if most > fewer:
            pass
        case _:
            # Two towers of one design could each be meant.
            old = new = ""
    moved = {name: new + name.removeprefix(old) for name in spare if name.startswith(old)}
    return {name: moved[name] if name in moved and moved[name] not in given else name for name in given}


def _splits(name: str) -> list[tuple[str, str]]:
    return [(name[: at + 1], name[at + 1 :]) for at, letter in enumerate(name) if letter == "."]


def _faults(entry: Entry, sources: Mapping[str, StoredTensor]) -> list[str]:
    part, keys = entry.part, [key for key in entry.keys if key in sources]
    for key in keys:
        meta = sources[key].meta
        if meta.shape != part.shape:
            return [f"{key} has shape {list(meta.shape)} there, and {list(part.shape)} in the model"]
        if not _converts(meta.dtype, part.local.dtype) and not entry.is_buffer:
            return [f"{key} is {meta.dtype} there, as quantized weights are, and {part.local.dtype} here"]
    for key in keys[1:]:
        pairs = zip(sources[keys[0]].read(part), sources[key].read(part), strict=True)
        if not all(torch.equal(one, other.to(one.dtype)) for (_, one), (_, other) in pairs):
            return [f"{keys[0]} and {key} differ there, and are tied in the model"]
    return []


def _converts(stored: torch.dtype, own: torch.dtype) -> bool:
    """Integers and 8-bit floats mean nothing without the scales that come with them."""
    if stored.is_floating_point:
        return stored == own or (own.is_floating_point and stored.itemsize > 1)
    return not own.is_floating_point


def _mismatch(path: Path, faults: list[str], missing: list[str], unused: list[str]) -> RunError:
    text = f"{path} does not fit the model, so nothing was loaded.{listed(faults)}"
    if missing:
        text += f"\nIt lacks:{listed(missing)}"
        text += f"\nIt has these, which the model lacks:{listed(unused)}" if unused else ""
    text += "\nBuild the model from the config that these weights came with."
    if missing and not faults:
        text += " For a new head or adapters, call init_weights, and then load_safetensors with strict=False."
    return RunError(text)


def _homeless(unused: Sequence[str], model: nn.Module) -> list[str]:
    """Those that may be weights. Any other name in a module that exists is a buffer that it once had."""
    modules = dict(model.named_modules(remove_duplicate=False))
    unprefixed = {rest: module for path, module in modules.items() for _, rest in _splits(path)}

    def is_old_buffer(key: str) -> bool:
        path, _, leaf = key.rpartition(".")
        # The file may have a prefix less or more than the model.
        first, _, rest = path.partition(".")
        module = modules.get(path, unprefixed.get(path))
        if module is None and rest and first not in modules:
            module = modules.get(rest)
        return module is not None and leaf not in own_parameters(module)

    return [key for key in unused if not is_old_buffer(key)]


def _warn(text: str, names: Sequence[str]) -> None:
    warn(f"{text}{listed(names)}\nIf that is meant, pass strict=False.")
