"""Writes a checkpoint's files in the format of torch.distributed.checkpoint.

1. Rank 0 begins a draft (see `draft.py`).
2. Each rank writes a data file, and a JSON listing of what is in it.
3. Rank 0 merges the listings into an index, checks them against each other, and commits.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import IO, Any, Protocol

import torch

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.checksums import checksum
from shardfx.compiler.ir.dtypes import dtype_text
from shardfx.runtime.checkpoint import frozen, index
from shardfx.runtime.checkpoint.draft import Draft
from shardfx.runtime.checkpoint.index import Chunk, Item, Key
from shardfx.runtime.checkpoint.job import qualified
from shardfx.runtime.checkpoint.parts import Part, blocks
from shardfx.runtime.checkpoint.storage import Location
from shardfx.runtime.checkpoint.values import serialize, to_bytes
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model.sharding import Region, sizes_of


@dataclass(frozen=True)
class Contents:
    """What one rank has to write."""

    check_copies: bool
    parts: dict[Key, Part] = field(default_factory=dict)
    values: dict[Key, Any] = field(default_factory=dict)  # equal on all ranks that have them
    per_rank: dict[Key, Any] = field(default_factory=dict)  # written only where they differ from rank 0's
    aliases: dict[Key, Key] = field(default_factory=dict)
    # For each parameter that is left out: a meta tensor like it, and this rank's term of its sum of bits.
    frozen: dict[Key, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)


class Coordinator(Protocol):
    """Keeps the ranks in step while they write."""

    def run(self, work: Callable[[], Any]) -> Any:
        """Run `work` on every rank, and return rank 0's JSON-like result. If any rank fails, all raise."""

    def progress(self) -> None:
        """Record that a write has finished. Raises if the save has failed in the meantime."""


def rank_key(rank: int, key: Key) -> Key:
    """Return the key of a rank's own version of a value, for ranks other than 0."""
    return ("ranks", str(rank), *key)


def write(contents: Contents, path: Location, world: World, ranks: Coordinator) -> None:
    draft: Draft | None = None
    values: dict[Key, bytes] = {}

    def begin() -> Any:
        nonlocal draft
        for key, value in (contents.values | contents.per_rank).items():
            values[key] = serialize(value, ".".join(key))
        if world.rank:
            return None
        frozen.check_nothing_is_lost(path, contents.frozen)
        draft = Draft.begin(path)
        digests = {".".join(key): _digest(values[key]) for key in contents.per_rank}
        return draft.target.text, draft.id, draft.in_place, digests

    try:
        # Other ranks take rank 0's path, since looking up a folder too early would cache its absence.
        target, save_id, in_place, digests = ranks.run(begin)
        draft = begun = Draft(replace(path, text=target), save_id, in_place)
        if world.rank:
            for key in contents.per_rank:
                if _digest(data := values.pop(key)) != digests.get(".".join(key)):
                    values[rank_key(world.rank, key)] = data
        ranks.run(lambda: _write_data(begun, world, contents, values, ranks))
        ranks.run(lambda: None if world.rank else _commit(begun, world, contents, ranks))
    except RunError:
        if world.rank == 0 and draft is not None:
            draft.abandon()
        raise


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _write_data(
    draft: Draft, world: World, contents: Contents, values: Mapping[Key, bytes], ranks: Coordinator
) -> None:
    if world.rank and not draft.ticket.wait_until_visible(world.timeout / 2):
        raise RunError(
            f"Rank {world.rank} does not see the save that rank 0 began in {draft.folder}. Save to storage "
            "that all hosts share, and to a path that no other job saves to."
        )
    file = draft.file(world.rank, "distcp")
    rows: list[list[Any]] = []  # for each item: its key, dtype, shape, whether it is sharded, and its chunks
    copies = []
    with _blaming_other_jobs(draft), file.create() as stream:
        for key, part in contents.parts.items():
            if part.region is None:
                continue
            name, chunks = ".".join(key), []
            # Replicas that must be equal take turns, so that all ranks write about the same amount.
            writer = zlib.crc32(name.encode()) % part.replicas if contents.check_copies else 0
            if writer == part.replica:
                for block in blocks(part):
                    chunks.append(_append(stream, file, to_bytes(_compact(part.view(block))), block))
                    ranks.progress()
            rows.append([key, dtype_text(part.local.dtype), part.shape, part.sharded, chunks])
            if contents.check_copies and part.replicas > 1:
                copies.append([name, str(part.region), checksum(part.local)])
                ranks.progress()
        for key, data in values.items():
            rows.append([key, None, (), False, [_append(stream, file, data)]])
            ranks.progress()
            if contents.check_copies and key in contents.values:
                copies.append([".".join(key), "", str(zlib.crc32(ascii(contents.values[key]).encode()))])
    bit_sums = [int(term) for _, term in contents.frozen.values()]
    with _blaming_other_jobs(draft):
        draft.file(world.rank, "json").write(json.dumps([rows, copies, bit_sums]).encode())


def _append(stream: IO[bytes], file: Location, data: bytes | memoryview, region: Region = ()) -> Chunk:
    offset = stream.tell()
    stream.write(data)
    start = tuple(run.start for run in region)
    return Chunk(file.name, offset, len(data), zlib.crc32(data), start, sizes_of(region))


def _compact(view: torch.Tensor) -> torch.Tensor:
    """Return a plain copy, because `torch.save` would write the class and all the memory behind a view."""
    return torch.empty(view.shape, dtype=view.dtype, device="cpu").copy_(view).as_subclass(torch.Tensor)


def _commit(draft: Draft, world: World, contents: Contents, ranks: Coordinator) -> None:
    with _blaming_other_jobs(draft):
        items, bit_sums = _merge(_listings(draft, world, ranks))
        items |= {alias: items[key] for alias, key in contents.aliases.items()}
        if contents.frozen:
            described = {
                qualified(*key): {"dtype": str(meta.dtype), "shape": tuple(meta.shape), "sum": total}
                for (key, (meta, _)), total in zip(contents.frozen.items(), bit_sums, strict=True)
            }
            with (file := draft.file(world.size, "distcp")).create() as stream:
                items["frozen",] = Item(None, (), False, (_append(stream, file, to_bytes(described)),))
        draft.commit(index.encode(items))


def _listings(draft: Draft, world: World, ranks: Coordinator) -> Iterator[Any]:
    for rank in range(world.size):
        file = draft.file(rank, "json")
        if not file.is_file():
            draft.check_not_cancelled()
            if not file.wait_until_visible(world.timeout / 2):
                raise RunError(
                    f"Rank 0 does not see {file}, which rank {rank} wrote. Save to storage that all hosts "
                    "share."
                )
        yield json.loads(file.read())
        ranks.progress()


def _merge(listings: Iterator[Any]) -> tuple[dict[Key, Item], list[int]]:
    """Return the index's items, and the sums of bits of the parameters that are left out."""
    merged: dict[Key, Item] = {}
    chunks: dict[Key, list[Chunk]] = {}
    first_copies: dict[tuple[str, str], tuple[str, int]] = {}
    terms_by_rank = []
    for rank, (rows, copies, terms) in enumerate(listings):
        terms_by_rank.append(terms)
        for name, region, value in copies:
            first, holder = first_copies.setdefault((name, region), (value, rank))
            if first != value:
                raise RunError(
                    f"The ranks disagree on {name}: the copies on ranks {holder} and {rank} differ, so "
                    "nothing was saved. Every rank must write the same values to a replicated tensor, and "
                    "step its optimizer equally often. To save the lowest rank's copies anyway, pass "
                    "check_copies=False."
                )
        for path, dtype, shape, sharded, written in rows:
            if (key := tuple(path)) not in merged:
                merged[key] = Item(dtype and getattr(torch, dtype), tuple(shape), sharded, ())
                chunks[key] = []
            if dtype or not chunks[key]:
                for data_file, offset, length, crc32, start, sizes in written:
                    chunks[key].append(Chunk(data_file, offset, length, crc32, tuple(start), tuple(sizes)))
    for key, item in merged.items():
        if sum(math.prod(chunk.shape) for chunk in chunks[key]) != math.prod(item.shape):
            raise RunError(
                f"The ranks disagree on {'.'.join(key)}: only some have it, so nothing was saved. Every "
                "rank must step its optimizer equally often."
            )
    items = {key: replace(item, chunks=tuple(chunks[key])) for key, item in merged.items()}
    return items, [sum(terms) for terms in zip(*terms_by_rank, strict=True)]


@contextlib.contextmanager
def _blaming_other_jobs(draft: Draft) -> Iterator[None]:
    """Explain a file that has vanished, if another job has cancelled this save."""
    try:
        yield
    except FileNotFoundError:
        draft.check_not_cancelled()
        raise
