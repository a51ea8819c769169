"""Fills a sharded model from pretrained weights. Each rank reads only the rows of its own shards."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch

from shardfx.compiler.errors import RunError, warn
from shardfx.compiler.ir.tensor_classes import is_packed
from shardfx.runtime.checkpoint.disk import Disk
from shardfx.runtime.checkpoint.parts import Entry, entries_of, listed, other_state, part_of
from shardfx.runtime.checkpoint.pretrained import adapters, libraries, matching
from shardfx.runtime.checkpoint.pretrained.files import Stored, StoredTensor, main_file, stored_in
from shardfx.runtime.checkpoint.storage import Location
from shardfx.runtime.model.shards import Shards

Rename = Callable[[str], str | None]


def load_safetensors(path: Location, shards: Shards, strict: bool, rename: Rename | None) -> list[str]:
    """Load the weights at `path`, and return the keys of the model's tensors that they did not fill."""
    world, model = shards.world, shards.model
    with world.consistency_check("load_safetensors") as check:
        if rename is not None and not callable(rename):
            raise RunError("rename must be a function. For a dict, pass lambda name: names.get(name, name).")
        shards.check_before_loading(check)
    with (disk := Disk(world, "load_safetensors", path)).working():
        entries, file = entries_of(model, world), main_file(path)
        stored = _renamed(stored_in(file), rename)
        is_adapter = adapters.is_adapter_file(file, path, model)
        settings = [] if is_adapter else _quantization_settings(shards, entries)
        match_files = matching.match_adapter if is_adapter else matching.match_model
        match = match_files(stored, model, entries + settings)
        filled = [entry for entry in entries if entry.name in match.sources]
        if not is_adapter:
            filled = adapters.without_restored(filled, model)
        warning = _check(path, match, filled, shards, strict)
    with world.consistency_check("load_safetensors") as check:
        shapes = {key: f"{tensor.meta.dtype}{list(tensor.meta.shape)}" for key, tensor in stored.items()}
        check.require("read different files", "Give every rank the same weights.", shapes)
    if warning:
        warn(warning)
    with disk.working():
        for entry in filled:
            source = match.source(entry)
            for block, values in source.read(entry.part):
                entry.part.write(block, values)
                disk.progress()
        state = {
            entry.name: _read(match.source(entry), shards)
            for entry in settings
            if entry.name in match.sources
        }
        if state:
            model.load_state_dict(state, strict=False)
    shards.mark_filled(entry.name for entry in filled)
    if is_adapter:
        adapters.mark_restored(entry.tensor for entry in filled)
    return [entry.keys[0] for entry in entries if entry.name not in match.sources]


def _quantization_settings(shards: Shards, entries: Sequence[Entry]) -> list[Entry]:
    """Return the small tensors that quantized layers add to the state dict, and load by themselves."""
    layers = tuple(entry.name[: entry.name.rfind(".") + 1] for entry in entries if is_packed(entry.tensor))
    return [
        Entry(key, (key,), value, part_of(value, shards.world), is_buffer=value.dim() == 0)
        for key, value in (other_state(shards.model, entries) if layers else {}).items()
        if key.startswith(layers) and isinstance(value, torch.Tensor)
    ]


def _read(source: StoredTensor, shards: Shards) -> torch.Tensor:
    part = part_of(torch.empty_like(source.meta, device="cpu"), shards.world)
    for block, values in source.read(part):
        part.write(block, values)
    return part.local


def _renamed(stored: dict[str, Stored], rename: Rename | None) -> dict[str, Stored]:
    if rename is None:
        return stored
    renamed: dict[str, Stored] = {}
    for key, tensor in stored.items():
        if (name := rename(key)) is not None and renamed.setdefault(name, tensor) is not tensor:
            raise RunError(f"`rename` returns {name} for both {renamed[name].key} and {key}.")
    return renamed


def _check(
    path: Location, match: matching.Match, filled: Sequence[Entry], shards: Shards, strict: bool
) -> str:
    """Raise if loading would give a wrong model. Otherwise return a warning about leftovers, or ""."""
    ignored, unfilled = libraries.ignored_on_load(shards.model), set(shards.unfilled())
    unused = [name for name in match.unused if not matching.is_obsolete(name, match.modules, ignored)]
    # Old files lack buffers such as `num_batches_tracked`, which hold no learned values.
    optional = [
        entry.keys[0]
        for entry in match.missing
        if entry.is_buffer
        and entry.name not in unfilled
        and (not entry.tensor.is_floating_point() or libraries.is_optional(entry.keys[0], shards.model))
    ]
    missing = [entry.keys[0] for entry in match.missing if entry.keys[0] not in optional]
    mismatches = [text for entry in filled for text in _mismatches(entry, match.sources[entry.name])]
    dropped = [name for name in unused if not matching.is_other_head(name, match.modules)]
    if mismatches or not match.sources or (strict and (missing or dropped)):
        message = f"{path} does not fit the model, so nothing was loaded.{listed(mismatches)}"
        message += f"\nThe files lack:{listed(missing)}" if missing else ""
        message += f"\nThe files have these, which the model lacks:{listed(unused)}" if unused else ""
        message += "\nBuild the model from the config that came with these weights."
        if not mismatches:
            message += " If the names differ, pass `rename`."
            message += " To load what fits, as for a new head, pass strict=False." if match.sources else ""
        raise RunError(message)
    if pairs := matching.probable_renames(match, unused):
        raise RunError(
            f"Nothing was loaded, because these tensors of {path} seem to have other names in the model:"
            f"{listed([f'{name} may be {key}' for name, key in pairs])}\nPass `rename`, a function that "
            "returns the model's name for a name in the file, or None to skip that tensor."
        )
    warnings = []
    if unused:
        warnings.append(
            f"These tensors of {path} were not loaded, because the model lacks them:{listed(unused)}\n"
            "To skip them without this warning, pass a `rename` function that returns None for them."
        )
    if strict and optional:
        warnings.append(f"{path} lacks these buffers, which keep their values:{listed(optional)}")
    return "\n".join(warnings)


def _mismatches(entry: Entry, sources: Mapping[str, StoredTensor]) -> list[str]:
    part = entry.part
    for key, source in sources.items():
        meta = source.meta
        if not _can_convert(meta.dtype, part.local.dtype) and not entry.is_buffer:
            return [
                f"{key} is {meta.dtype} in the files, as if quantized, and {part.local.dtype} in the model"
            ]
        if meta.shape != part.shape:
            return [f"{key} has shape {list(meta.shape)} in the files, and {list(part.shape)} in the model"]
    (first_key, first), *others = sources.items()
    for key, source in others:
        pairs = zip(first.read(part), source.read(part), strict=True)
        if not all(torch.equal(one, other.to(one.dtype)) for (_, one), (_, other) in pairs):
            return [f"{first_key} and {key} differ in the files, and are tied in the model"]
    return []


def _can_convert(stored: torch.dtype, target: torch.dtype) -> bool:
    """Integers and 8-bit floats mean nothing without their scales, so they do not convert to floats."""
    if stored.is_floating_point:
        return stored == target or (target.is_floating_point and stored.itemsize > 1)
    return not target.is_floating_point
