"""A checkpoint's index, which says where each value lies. docs/checkpoints.md defines the format.

The file `.metadata` is a pickle for torch.distributed.checkpoint, and after it the same facts as a line of
JSON and a line with a checksum. Unpickling stops at the pickle's end, so torch sees only its own part, and we
read only the JSON. Both being in one file, one rename commits a checkpoint for both readers.
"""

from __future__ import annotations

import hashlib
import json
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import checkpoint_storage_info
from shardfx.runtime.checkpoint.parts import Region

VERSION = 1
INDEX_FILE = ".metadata"

Key = tuple[str, ...]  # a path into the nested dict that a checkpoint stands for


@dataclass(frozen=True)
class Chunk:
    """The bytes that `torch.save` made of one region of a tensor, or of another value."""

    file: str
    offset: int
    length: int
    crc32: int
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def region(self) -> Region:
        return tuple(slice(at, at + size) for at, size in zip(self.start, self.shape, strict=True))


@dataclass(frozen=True)
class Item:
    """A tensor with the chunks that tile it or, if `dtype` is None, another value in one chunk."""

    dtype: torch.dtype | None
    shape: tuple[int, ...]
    sharded: bool  # whether it was split like a parameter, rather than whole on each rank
    chunks: tuple[Chunk, ...]


Index = Mapping[Key, Item]


def to_json(index: Index) -> list[Any]:
    return [
        {
            "key": key,
            "dtype": item.dtype and str(item.dtype).removeprefix("torch."),
            "shape": item.shape,
            "sharded": item.sharded,
            "chunks": [vars(chunk) for chunk in item.chunks],
        }
        for key, item in index.items()
    ]


def from_json(rows: list[Any]) -> dict[Key, Item]:
    def chunk(row: Any) -> Chunk:
        return Chunk(**row | {"start": tuple(row["start"]), "shape": tuple(row["shape"])})

    return {
        tuple(row["key"]): Item(
            row["dtype"] and getattr(torch, row["dtype"]),
            tuple(row["shape"]),
            row["sharded"],
            tuple(map(chunk, row["chunks"])),
        )
        for row in rows
    }


def encode(index: Index) -> bytes:
    text = json.dumps({"format": "shardfx", "version": VERSION, "items": to_json(index)})
    body = pickle.dumps(_for_torch(index), protocol=4) + f"\n{text}\n".encode()
    return body + _seal(body)


def read(folder: Path) -> tuple[dict[Key, Item], str]:
    """The index of the checkpoint in `folder`, and its checksum."""
    try:
        data = (folder / INDEX_FILE).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        cause = f"it has no {INDEX_FILE} file" if folder.exists() else "it does not exist"
        raise RunError(
            f"There is no checkpoint at {folder}: {cause}. Pass a folder that shardfx.save wrote, and that "
            "every host can see. For safetensors, call shardfx.load_safetensors."
        ) from None
    except OSError as error:
        raise RunError(f"Cannot read the checkpoint at {folder}: {error}") from error
    body, seal = data[: -len(_seal(b""))], data[-len(_seal(b"")) :]
    if seal != _seal(body):
        raise RunError(
            f"{folder / INDEX_FILE} is truncated or corrupted, or was not written by shardfx.save. Nothing "
            "was loaded. Use another copy, or an earlier checkpoint."
        )
    found = json.loads(body.rsplit(b"\n", 2)[1])
    if found["version"] != VERSION:
        raise RunError(
            f"The checkpoint at {folder} is in format version {found['version']}, and this shardfx reads "
            f"version {VERSION}. Upgrade shardfx."
        )
    return from_json(found["items"]), seal.decode().strip()


def _seal(body: bytes) -> bytes:
    return f"{hashlib.sha256(body).hexdigest()}\n".encode()


def _for_torch(index: Index) -> dcp.Metadata:
    described: dict[str, Any] = {}
    places = {}
    for key, item in index.items():
        name = ".".join(key)
        if item.dtype is None:
            described[name] = dcp.BytesStorageMetadata()
        else:
            boxes = [
                dcp.ChunkStorageMetadata(torch.Size(chunk.start), torch.Size(chunk.shape))
                for chunk in item.chunks
            ]
            properties = dcp.TensorProperties(item.dtype)
            described[name] = dcp.TensorStorageMetadata(properties, torch.Size(item.shape), boxes)
        for chunk in item.chunks:
            place = dcp.MetadataIndex(name, None if item.dtype is None else chunk.start)
            places[place] = checkpoint_storage_info(chunk.file, chunk.offset, chunk.length)
    return dcp.Metadata(described, {".".join(key): key for key in index}, places, version="1.0.0")
