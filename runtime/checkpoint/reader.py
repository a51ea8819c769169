"""Reads the items of a checkpoint, and checks each chunk against its checksum."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from typing import Any

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint import index
from shardfx.runtime.checkpoint.draft import has_checkpoint, is_foreign
from shardfx.runtime.checkpoint.index import INDEX_FILE, Chunk, Key
from shardfx.runtime.checkpoint.parts import Part, overlap, within
from shardfx.runtime.checkpoint.storage import Location
from shardfx.runtime.checkpoint.values import from_bytes, restored
from shardfx.runtime.model.sharding import sizes_of


class Reader:
    def __init__(self, folder: Location, progress: Callable[[], None]) -> None:
        if not (text := index.sealed_text(folder)):
            raise RunError(_why_unreadable(folder))
        self.folder, self._progress = folder, progress
        self.items = index.decode(text, folder)
        self.digest = f"checksum {zlib.crc32(text.encode()):08x}"
        self._checked: set[Chunk] = set()
        self._prefix = ""

    def drop_prefix(self, prefix: str) -> None:
        """Read the checkpoint as if the names of its model's tensors did not start with `prefix`."""
        self._prefix = prefix
        self.items = {tuple(map(self.name, key)): item for key, item in self.items.items()}

    def name(self, saved: str) -> str:
        """Return the model's name for a tensor that has the name `saved` inside one of the values."""
        return saved.removeprefix(self._prefix)

    def value(self, *key: str) -> Any:
        """Return an item that is not a tensor. Sharded tensors inside it are still placeholders."""
        return restored(from_bytes(self._read(self.items[key].chunks[0])))

    def get(self, *key: str, default: Any) -> Any:
        return self.value(*key) if key in self.items else default

    def fill(self, part: Part, key: Key) -> None:
        """Copy the saved tensor's values into this rank's part."""
        for chunk in self.chunks_for(part, key):
            if part.region is not None and (common := overlap(part.region, chunk.region)) is not None:
                part.write(common, from_bytes(self._read(chunk))[within(common, chunk.region)])

    def chunks_for(self, part: Part, key: Key) -> list[Chunk]:
        """Return the chunks that overlap the part. There may be one for each rank, so this must be cheap."""
        if part.region is None or not all(sizes_of(part.region)):
            return []
        chunks = list(self.items[key].chunks)
        for dim, run in enumerate(part.region):
            chunks = [chunk for chunk in chunks if run.start - chunk.shape[dim] < chunk.start[dim] < run.stop]
        return chunks

    def chunks_to_verify(self, rank: int, world_size: int) -> list[Chunk]:
        """Divide the files among the ranks, and return the chunks in those of one rank."""
        chunks = [chunk for item in self.items.values() for chunk in item.chunks]
        files = sorted({chunk.file for chunk in chunks}, key=lambda file: (len(file), file))
        own_files = set(files[rank::world_size])
        return [chunk for chunk in chunks if chunk.file in own_files]

    def check(self, chunks: Iterable[Chunk]) -> None:
        for chunk in sorted(set(chunks) - self._checked):
            self._read(chunk)

    def _read(self, chunk: Chunk) -> bytes:
        file = self.folder / chunk.file
        try:
            data = file.read(chunk.offset, chunk.length)
        except OSError as error:
            problem = f"cannot be read ({error.strerror or repr(error)})"
        else:
            self._progress()
            if len(data) == chunk.length and zlib.crc32(data) == chunk.crc32:
                self._checked.add(chunk)
                return data
            problem = "is truncated" if len(data) < chunk.length else "is corrupted"
        if (current_index := index.sealed_text(self.folder)) and chunk.file not in current_index:
            raise RunError(f"Another job saved to {self.folder} meanwhile. End that job, and load again.")
        name = next(".".join(key) for key, item in self.items.items() if chunk in item.chunks)
        raise RunError(f"{file}, which holds {name}, {problem}. Use another copy, or an earlier checkpoint.")


def _why_unreadable(folder: Location) -> str:
    if is_foreign(folder):
        return (
            f"The checkpoint at {folder} was not written by shardfx.save. If torch.distributed.checkpoint "
            "wrote it, read it into sharded.state_dict() with that module's `load`."
        )
    if (folder / INDEX_FILE).is_file():
        if (folder / INDEX_FILE).read(0, 32).startswith(b"version https://git-lfs"):
            return f"{folder / INDEX_FILE} is a Git LFS pointer. Run `git lfs pull` in that repository."
        return (
            f"{folder / INDEX_FILE} is truncated or corrupted. Nothing was loaded. Use another copy, or an "
            "earlier checkpoint."
        )
    if folder.names() and has_checkpoint(folder):
        return (
            f"{folder} has a checkpoint's data, but no {INDEX_FILE} file. `cp *` skips that one: copy it "
            "too. To start over instead, delete the .distcp files."
        )
    exists = folder.names() or folder.name in folder.parent.names()
    cause = f"it has no {INDEX_FILE} file" if exists else "it does not exist"
    return (
        f"There is no checkpoint at {folder}: {cause}. Pass a folder that shardfx.save wrote, and that every "
        "host can see. To resume only if there is one, ask shardfx.has_checkpoint(path). For safetensors, "
        "call shardfx.load_safetensors."
    )
