"""Writes a sharded model as safetensors. Rank 0 gathers a tensor, writes it and drops it.

All files are written in a hidden folder, and moved into place at the end, the one that readers open last.
"""

from __future__ import annotations

import contextlib
import copy
import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

import torch

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.disk import Disk
from shardfx.runtime.checkpoint.folder import durable, sync
from shardfx.runtime.checkpoint.parts import entries_of, stateful_modules, whole_on_rank_0
from shardfx.runtime.checkpoint.pretrained import adapters, libraries
from shardfx.runtime.checkpoint.pretrained.writer import Writer
from shardfx.runtime.checkpoint.save import failing_safely
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.model.members import parameters_of
from shardfx.runtime.model.shards import Shards

_STAGING = ".shardfx-partial-"


def save_safetensors(path: Path, shards: Shards, module: str, max_file_bytes: int) -> None:
    world = shards.world
    with world.roll_call("save_safetensors") as roll:
        shards.check_before_saving(roll)
        if not isinstance(max_file_bytes, int) or max_file_bytes < 1:
            raise RunError(f"max_file_bytes must be a positive int, not {max_file_bytes!r}.")
        roll.facts.append(
            Facts(
                "would save different things", "Pass the same on all.", {"path": str(path), "module": module}
            )
        )
        shards = _of_submodule(shards, module) if module else shards
    disk, staging = Disk(world, "save_safetensors", path), path / f"{_STAGING}{uuid.uuid4().hex[:12]}"
    is_new = False
    try:
        with disk.working(), failing_safely(path):
            if world.rank == 0:
                is_new = not path.exists()
                for leftover in path.glob(f"{_STAGING}*"):
                    shutil.rmtree(leftover, ignore_errors=True)
                staging.mkdir(parents=True)
        if adapters.has_adapters(shards.model):
            stem = "adapter_model"
            adapters.write(staging, shards, disk)
        else:
            stem = libraries.file_stem(shards.model)
            _write_model(staging, stem, shards, max_file_bytes, disk)
        with disk.working(), failing_safely(path):
            if world.rank == 0:
                _publish(staging, path, stem, disk)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if is_new:
            # Only an empty folder goes, so only after a failure.
            with contextlib.suppress(OSError):
                path.rmdir()


def _of_submodule(shards: Shards, name: str) -> Shards:
    """The same shards, under the submodule's own names."""
    modules = dict(shards.model.named_modules(remove_duplicate=False))
    if name not in modules:
        raise RunError(
            f"The model has no submodule {name}. It has {', '.join(dict(shards.model.named_children()))}."
        )
    part, firsts = copy.copy(shards), {id(it): first for first, it in shards.parameters.items()}
    part.model, part.members = modules[name], parameters_of(modules[name])
    before = {key: firsts[id(member.get())] for key, member in part.members.items()}
    part.parameters = {key: shards.parameters[first] for key, first in before.items()}
    part.storage = {key: shards.storage[first] for key, first in before.items()}
    part.regions = {key: shards.regions[first] for key, first in before.items()}
    return part


def split_into_files(sizes: Mapping[str, int], limit_bytes: int) -> list[list[str]]:
    files: list[list[str]] = [[]]
    used = 0
    for name, size in sizes.items():
        if files[-1] and used + size > limit_bytes:
            files.append([])
            used = 0
        files[-1].append(name)
        used += size
    return files


def _write_model(staging: Path, stem: str, shards: Shards, max_file_bytes: int, disk: Disk) -> None:
    model, writes = shards.model, shards.world.rank == 0
    with disk.working(), failing_safely(staging.parent):
        if stateful := [
            key for key, it in stateful_modules(shards).items() if it.get_extra_state() is not None
        ]:
            raise RunError(f"safetensors has no place for {stateful[0]}. Save this model with shardfx.save.")
        entries = {key: entry for entry in entries_of(shards) for key in libraries.keys_on_disk(entry, model)}
        groups = libraries.conversions(model, {key: entry.meta for key, entry in entries.items()})
        if writes:
            libraries.write_config(model, staging)
            planned = {name: meta for group in groups for name, meta in group.made.items()}
            writers = _start_files(staging, stem, planned, max_file_bytes)
    for group in groups:
        wholes = {key: whole_on_rank_0(shards, entries[key]) for key in group.keys}
        with disk.working(), failing_safely(staging.parent):
            if writes:
                for name in (made := group.convert(wholes)):
                    writers[name].write(name, made[name], disk)
                del made
        del wholes


def _start_files(
    staging: Path, stem: str, planned: Mapping[str, torch.Tensor], max_file_bytes: int
) -> dict[str, Writer]:
    """The file that each tensor goes into."""
    sizes = {name: meta.nbytes for name, meta in planned.items()}
    files, writers = split_into_files(sizes, max_file_bytes), dict[str, Writer]()
    for number, names in enumerate(files, 1):
        part = f"-{number:05}-of-{len(files):05}" if len(files) > 1 else ""
        writer = Writer(staging / f"{stem}{part}.safetensors", {name: planned[name] for name in names})
        writers |= dict.fromkeys(names, writer)
    if len(files) > 1:
        places = {name: writer.file.name for name, writer in writers.items()}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        (staging / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")
    return writers


def _publish(staging: Path, path: Path, stem: str, disk: Disk) -> None:
    """A reader finds the old weights, the new ones or, for a moment, none. It never finds a mixture."""
    mains = {f"{stem}.safetensors", f"{stem}.safetensors.index.json"}
    names = [file.relative_to(staging) for file in staging.rglob("*") if file.is_file()]
    for name in names:
        with durable(staging / name, "r+b"):
            disk.progress()
    parts = re.compile(rf"{stem}-\d{{5}}-of-\d{{5}}\.safetensors")
    stale = [file for file in path.iterdir() if parts.fullmatch(file.name) and Path(file.name) not in names]
    for main in mains:
        # A single file is replaced in one step.
        if main.endswith(".json") or Path(main) not in names:
            (path / main).unlink(missing_ok=True)
    for name in sorted(names, key=lambda name: name.name in mains):
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(staging / name, path / name)
    sync(path)
    for file in stale:
        file.unlink()
