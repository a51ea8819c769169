"""Writes a checkpoint, so that at every moment the folder holds the old one or the new one, whole.

1. Each rank writes a data file under a new name, and a list of what is in it.
2. Rank 0 merges the lists into an index, and renames that over the old index. This is the commit.
3. Rank 0 deletes the old data files.

`torch.distributed.checkpoint.save` would overwrite the files in place, keep no checksums, and wait for a
dead rank without naming it. So we use its format, and write it ourselves.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import uuid
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.optim import Optimizer

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint import index, optimizer_state
from shardfx.runtime.checkpoint.index import INDEX_FILE, Chunk, Item, Key
from shardfx.runtime.checkpoint.parts import Part, Region, blocks, entries_of, sizes_of, stateful_modules
from shardfx.runtime.checkpoint.values import plain, to_bytes
from shardfx.runtime.cluster.checksums import checksum
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.model.shards import Shards

# Nothing else in the folder is ever deleted.
_OUR_FILES = re.compile(r"shardfx-[0-9a-f]{12}-\d+\.(distcp|json|tmp)")


@dataclass(frozen=True)
class _Contents:
    """What one rank has to write."""

    parts: dict[Key, Part]
    values: dict[Key, Any]
    aliases: dict[Key, Key]


def save(
    path: Path, shards: Shards, optimizer: Optimizer | None, random: Mapping[str, int], extra: Any
) -> None:
    world = shards.world
    with world.roll_call("save") as roll, _failing_safely(path):
        shards.check()
        shards.check_structure()
        contents = _contents(shards, optimizer, random, extra)
        roll.facts.append(_facts(path, shards, optimizer))
        if world.rank == 0:
            roll.note = [f"shardfx-{uuid.uuid4().hex[:12]}", _prepare(path.resolve())]
    stem, in_place = roll.notes[0]
    target = path.resolve()
    folder = target if in_place else _staging(target)
    try:
        with world.roll_call("save"), _failing_safely(path):
            _write_data(folder / f"{stem}-{world.rank}.distcp", contents, shards)
        with world.roll_call("save"), _failing_safely(path):
            if world.rank == 0:
                merged = _merge([folder / f"{stem}-{rank}.json" for rank in range(world.size)])
                merged |= {alias: merged[key] for alias, key in contents.aliases.items()}
                _commit(folder, target, folder / f"{stem}-0.tmp", merged)
    except RunError:
        # A full disk gets its space back.
        if world.rank == 0:
            _sweep(folder)
        raise


def _contents(
    shards: Shards, optimizer: Optimizer | None, random: Mapping[str, int], extra: Any
) -> _Contents:
    entries = entries_of(shards)
    parts: dict[Key, Part] = {("model", entry.keys[0]): entry.part for entry in entries}
    aliases: dict[Key, Key] = {("model", key): ("model", it.keys[0]) for it in entries for key in it.keys[1:]}
    common: dict[Key, Any] = {("format_version",): index.VERSION, ("random",): dict(random)}
    common["extra",] = plain(extra, "extra")
    for key, module in stateful_modules(shards).items():
        common["model", key] = plain(module.get_extra_state(), key)
    values: dict[Key, Any] = {}
    if optimizer is not None:
        common["optimizer", "param_groups"] = optimizer_state.settings_of(shards, optimizer)
        common["optimizer", "class"] = type(optimizer).__name__
        for (name, key), value in optimizer_state.state_of(shards, optimizer).items():
            (parts if isinstance(value, Part) else values)["optimizer", "state", name, key] = value
    return _Contents(parts, values | (common if shards.world.rank == 0 else {}), aliases)


def _facts(path: Path, shards: Shards, optimizer: Optimizer | None) -> Facts:
    values = {"path": str(path), "optimizer": type(optimizer).__name__}
    if optimizer is not None:
        for number, names in enumerate(optimizer_state.names_by_group(shards, optimizer)):
            values |= dict.fromkeys(names, f"in the optimizer's group {number}")
    advice = "Pass one path on every rank, and optimizers over the same parameters, other stages' too."
    return Facts("would save different things", advice, values)


def _prepare(target: Path) -> bool:
    """Whether to write into `target` itself. A new folder appears only once it holds a checkpoint."""
    if target.exists() and not target.is_dir():
        raise RunError(f"{target} is a file, and a checkpoint is a folder. Pass another path.")
    folder = target if target.exists() else _staging(target)
    folder.mkdir(parents=True, exist_ok=True)
    _sweep(folder)
    return folder == target


def _staging(target: Path) -> Path:
    return target.with_name(f".{target.name}.partial")


def _write_data(file: Path, contents: _Contents, shards: Shards) -> None:
    if not file.parent.is_dir():
        raise RunError(
            f"Rank {shards.world.rank} does not see the folder {file.parent}, which rank 0 has. Save to a "
            "file system that all hosts share."
        )
    items, copies = {}, {}
    with _durable(file) as stream:

        def append(value: Any, region: Region) -> Chunk:
            data, offset = to_bytes(value), stream.tell()
            stream.write(data)
            start = tuple(run.start for run in region)
            return Chunk(file.name, offset, len(data), zlib.crc32(data), start, sizes_of(region))

        for key, part in contents.parts.items():
            if part.region is None:
                continue
            # Replicas take turns, so that all ranks write about as much.
            own = zlib.crc32(".".join(key).encode()) % part.replicas == part.replica
            chunks = [append(_compact(part.view(block)), block) for block in blocks(part) if own]
            items[key] = Item(part.local.dtype, part.shape, part.sharded, tuple(chunks))
            if key[0] == "optimizer" and not part.sharded:
                copies[".".join(key)] = checksum(part.local)
        for key, value in contents.values.items():
            items[key] = Item(None, (), False, (append(value, ()),))
    with _durable(file.with_suffix(".json")) as stream:
        stream.write(json.dumps([index.to_json(items), copies]).encode())


def _compact(view: torch.Tensor) -> torch.Tensor:
    """A copy, since `torch.save` would write all the memory that a view looks into."""
    return view.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _merge(lists: list[Path]) -> dict[Key, Item]:
    merged: dict[Key, Item] = {}
    chunks: dict[Key, list[Chunk]] = {}
    checksums: dict[str, str] = {}
    for rank, file in enumerate(lists):
        if not file.exists():
            raise RunError(
                f"Rank 0 does not see {file}, which rank {rank} wrote. Save to a file system that all hosts "
                "share."
            )
        rows, copies = json.loads(file.read_bytes())
        for name, value in copies.items():
            if checksums.setdefault(name, value) != value:
                raise _out_of_step(name)
        for key, item in index.from_json(rows).items():
            if key not in merged or item.dtype is not None:
                chunks.setdefault(key, []).extend(item.chunks)
            merged.setdefault(key, item)
    for key, item in merged.items():
        if sum(math.prod(chunk.shape) for chunk in chunks[key]) != math.prod(item.shape):
            raise _out_of_step(".".join(key))
    return {key: replace(item, chunks=tuple(chunks[key])) for key, item in merged.items()}


def _out_of_step(name: str) -> RunError:
    return RunError(
        f"The ranks disagree on {name}, so nothing was saved. Every rank must step its optimizer equally "
        "often, and state that differs between ranks must be a DTensor like its parameter."
    )


def _commit(folder: Path, target: Path, scratch: Path, merged: index.Index) -> None:
    with _durable(scratch) as stream:
        stream.write(index.encode(merged))
    _sync_folder(folder)
    os.replace(scratch, folder / INDEX_FILE)
    _sync_folder(folder)
    if folder != target:
        os.replace(folder, target)
        _sync_folder(target.parent)
    _delete_all_but(target, _files_of(merged))


def _sweep(folder: Path) -> None:
    """Delete what failed saves have left. Beside an index that cannot be read, any file might be needed."""
    with contextlib.suppress(RunError):
        _delete_all_but(folder, _files_of(index.read(folder)[0]) if (folder / INDEX_FILE).exists() else ())


def _files_of(items: index.Index) -> set[str]:
    return {chunk.file for item in items.values() for chunk in item.chunks}


def _delete_all_but(folder: Path, needed: Collection[str]) -> None:
    # The next save tries again.
    with contextlib.suppress(OSError):
        for file in folder.iterdir():
            if _OUR_FILES.fullmatch(file.name) and file.name not in needed:
                file.unlink()


@contextlib.contextmanager
def _durable(file: Path) -> Iterator[BinaryIO]:
    with file.open("xb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def _sync_folder(folder: Path) -> None:
    # Some network file systems refuse this, and order their renames by themselves.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def _failing_safely(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot save to {path}: {error}. A checkpoint that was there is still whole. Make room or "
            "choose another path, and save again."
        ) from error
