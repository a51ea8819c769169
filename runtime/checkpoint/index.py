"""A checkpoint's index, which says where each value is stored. docs/checkpoint-format.md defines the format.

The file `.metadata` holds a pickle for torch.distributed.checkpoint, then the same information as a line of
JSON, and then a line with a checksum. Unpickling stops at the pickle's end, so torch sees only its own part.
shardfx reads only the JSON. Because both are in one file, replacing that file commits a save for both
readers.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import pickle
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.dtypes import dtype_text
from shardfx.compiler.torch_private import checkpoint_place_type
from shardfx.runtime.checkpoint.storage import Location
from shardfx.runtime.model.sharding import Region

VERSION = 1
INDEX_FILE = ".metadata"

Key = tuple[str, ...]  # a path into the nested dict that a checkpoint represents


class Chunk(NamedTuple):
    """The bytes that `torch.save` made of one region of a tensor, or of another value."""

    file: str
    offset: int
    length: int
    crc32: int
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def region(self) -> Region:
        return tuple(slice(first, first + size) for first, size in zip(self.start, self.shape, strict=True))


@dataclass(frozen=True)
class Item:
    """A tensor with the chunks that tile it or, if `dtype` is None, another value in one chunk."""

    dtype: torch.dtype | None
    shape: tuple[int, ...]
    sharded: bool  # whether it was split like a parameter, rather than replicated
    chunks: tuple[Chunk, ...]


Index = Mapping[Key, Item]
_CHUNK_FIELDS = set(Chunk._fields)


def encode(index: Index) -> bytes:
    items = [
        {
            "key": key,
            "dtype": item.dtype and dtype_text(item.dtype),
            "shape": item.shape,
            "sharded": item.sharded,
            "chunks": [chunk._asdict() for chunk in item.chunks],
        }
        for key, item in index.items()
    ]
    text = json.dumps({"format": "shardfx", "version": VERSION, "items": items}, separators=(",", ":"))
    body = pickle.dumps(_for_torch(index), protocol=4) + f"\n{text}\n".encode()
    return body + _seal(body)


def sealed_text(folder: Location) -> str:
    """Return the JSON of the folder's index, or "" if the index is missing, damaged or another tool's."""
    try:
        data = (folder / INDEX_FILE).read()
    except (FileNotFoundError, NotADirectoryError):
        return ""
    body, seal = data[: -len(_seal(b""))], data[-len(_seal(b"")) :]
    return body.rsplit(b"\n", 2)[1].decode() if seal == _seal(body) else ""


def decode(text: str, folder: Location) -> dict[Key, Item]:
    shared = functools.cache(lambda value: value)  # a big index repeats a few names and boxes very often

    def chunk_or_dict(row: dict[str, Any]) -> Any:
        if row.keys() != _CHUNK_FIELDS:
            return row
        box = shared(tuple(row["start"])), shared(tuple(row["shape"]))
        return Chunk(shared(row["file"]), row["offset"], row["length"], row["crc32"], *box)

    document = json.loads(text, object_hook=chunk_or_dict)
    if document["version"] != VERSION:
        raise RunError(
            f"The checkpoint at {folder} is in format version {document['version']}, and this shardfx reads "
            f"version {VERSION}. Upgrade shardfx."
        )
    return {
        tuple(row["key"]): Item(
            row["dtype"] and getattr(torch, row["dtype"]),
            tuple(row["shape"]),
            row["sharded"],
            tuple(row["chunks"]),
        )
        for row in document["items"]
    }


def _seal(body: bytes) -> bytes:
    return f"{hashlib.sha256(body).hexdigest()}\n".encode()


class _Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return self._call


def _for_torch(index: Index) -> dcp.Metadata:
    box = functools.cache(lambda start, shape: dcp.ChunkStorageMetadata(torch.Size(start), torch.Size(shape)))
    described: dict[str, Any] = {}
    keys: list[tuple[str, torch.Size | None]] = []
    locations = []
    for key, item in index.items():
        name = ".".join(key)
        if item.dtype is None:
            described[name] = dcp.BytesStorageMetadata()
            keys.append((name, None))
        else:
            boxes = [box(chunk.start, chunk.shape) for chunk in item.chunks]
            properties = dcp.TensorProperties(item.dtype)
            described[name] = dcp.TensorStorageMetadata(properties, torch.Size(item.shape), boxes)
            keys += [(name, chunk_box.offsets) for chunk_box in boxes]
        locations += [chunk[:3] for chunk in item.chunks]
    # torch wants two objects for each chunk. Making and pickling them would be most of a big job's save, so
    # the pickle has plain tuples, and the calls that turn them into those objects when torch reads it.
    key_objects = _Call(itertools.starmap, dcp.MetadataIndex, keys)
    location_objects = _Call(itertools.starmap, checkpoint_place_type(), locations)
    storage = _Call(dict, _Call(zip, key_objects, location_objects))
    return dcp.Metadata(described, {".".join(key): key for key in index}, storage, version="1.0.0")
