"""Finds the tensors in a weights file or a Hugging Face model folder, and reads parts of them."""

from __future__ import annotations

import fnmatch
import functools
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.parts import Part, blocks
from shardfx.runtime.checkpoint.storage import LocalPath, Location
from shardfx.runtime.model.sharding import Region

DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
# The key of config.json by which transformers takes its weights from a file with another name.
WEIGHTS_KEY = "transformers_weights"

_LFS_POINTER = b"version https://git-lfs"
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
# A folder may hold the same weights in several forms. The first pattern that matches is used.
_MAIN_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "*.safetensors.index*.json",
    "*.safetensors",
    "*model.bin.index*.json",
    "*model*.bin",
)


class StoredTensor(Protocol):
    @property
    def meta(self) -> torch.Tensor:
        """A tensor on the meta device with the full tensor's shape and dtype."""

    def read(self, part: Part) -> Iterator[tuple[Region, torch.Tensor]]:
        """Yield the values of the part's region, block by block."""


@dataclass(frozen=True)
class Stored:
    """A tensor in a file."""

    file: Location
    key: str
    meta: torch.Tensor
    rows: Callable[[slice], torch.Tensor]  # reads a range of dim 0, or all of a 0-d tensor

    def read(self, part: Part) -> Iterator[tuple[Region, torch.Tensor]]:
        for block in blocks(part):
            yield block, self.rows(block[0])[(slice(None), *block[1:])] if block else self.full()

    def full(self) -> torch.Tensor:
        return self.rows(slice(0, len(self.meta) if self.meta.dim() else 1))


def main_file(path: Location) -> Location:
    """Return `path` if it is a file, and otherwise the weights file or index that the folder has."""
    if path.is_file():
        return path
    # Hidden files include the ._NAME companions that macOS adds to archives and shared drives.
    names = sorted(name for name in path.names() if not name.startswith("."))
    if not names and path.name not in path.parent.names():
        raise RunError(
            f"There is no file or folder {path}. For a model on the Hugging Face Hub, pass the folder that "
            "huggingface_hub.snapshot_download returns."
        )
    may_redirect = "config.json" in names and WEIGHTS_KEY.encode() in (path / "config.json").read()
    if may_redirect and (weights_name := read_json(path / "config.json").get(WEIGHTS_KEY)):
        return path / str(weights_name)
    for pattern in _MAIN_FILES:
        matches = fnmatch.filter(names, pattern)
        if any(re.search(r"-\d+-of-\d+\.", name) for name in matches):
            raise RunError(
                f"{path} has {matches[0]}, but not the .index.json file that goes with it. Copy that too."
            )
        if len(matches) > 1:
            raise RunError(f"{path} has several sets of weights: {', '.join(matches)}. Pass the path of one.")
        if matches:
            return path / matches[0]
    raise RunError(
        f"{path} has no .safetensors file and no pytorch_model.bin. For weights under another name, pass the "
        "file's path. For a checkpoint of shardfx.save, call shardfx.load."
    )


def stored_in(main: Location) -> dict[str, Stored]:
    """Return the tensors of a weights file, or of all files that an index lists."""
    tensors: dict[str, Stored] = {}
    for file in _listed_files(main) if main.name.endswith(".json") else [main]:
        try:
            start = file.read(0, 64)
            _refuse_lfs_pointer(file, start)
            is_pickle = file.name.endswith(_PICKLE_SUFFIXES) and start[8:9] != b"{"
            in_file = _in_pickle(file) if is_pickle else _in_safetensors(file, start)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise RunError(f"Cannot read {file}: {error}. Download or copy it again.") from error
        for tensor in in_file:
            if tensors.setdefault(tensor.key, tensor) is not tensor:
                raise RunError(
                    f"{tensor.key} is in both {tensors[tensor.key].file} and {file}. Pass one of them."
                )
    return tensors


def read_json(file: Location) -> dict[str, Any]:
    data = file.read()
    _refuse_lfs_pointer(file, data)
    try:
        contents = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RunError(f"{file} is not valid JSON: {error}. Download or copy it again.") from error
    if not isinstance(contents, dict):
        raise RunError(f"{file} does not hold a JSON object. Download or copy it again.")
    return contents


def _listed_files(index: Location) -> list[Location]:
    try:
        return [index.parent / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    except (LookupError, TypeError, AttributeError) as error:
        raise RunError(
            f"{index} is not an index of weights: it has no weight_map. Pass its folder."
        ) from error


def _refuse_lfs_pointer(file: Location, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise RunError(
            f"{file} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in that repository, "
            "or download the model with huggingface_hub.snapshot_download."
        )


def _in_safetensors(file: Location, start: bytes) -> list[Stored]:
    """Parse the header. The safetensors package can neither read URLs nor open a file in constant time."""
    header_bytes, file_bytes = int.from_bytes(start[:8], "little"), file.size() or 0
    if start[8:9] != b"{" or 8 + header_bytes > file_bytes:
        raise ValueError("it is truncated, or not a safetensors file")
    header = json.loads(file.read(8, header_bytes))
    header.pop("__metadata__", None)
    tensors = []
    for key, fields in header.items():
        first, end = (8 + header_bytes + offset for offset in fields["data_offsets"])
        # A packed type that torch lacks counts as bytes, which no floating-point parameter accepts.
        dtype, shape = (
            (DTYPES[fields["dtype"]], fields["shape"])
            if fields["dtype"] in DTYPES
            else (torch.uint8, [end - first])
        )
        meta = torch.empty(shape, dtype=dtype, device="meta")
        if end > file_bytes or end - first != meta.nbytes:
            raise ValueError(f"it is truncated or corrupted at {key}")
        tensors.append(Stored(file, key, meta, _row_reader(file, first, meta)))
    return tensors


def _row_reader(file: Location, offset: int, meta: torch.Tensor) -> Callable[[slice], torch.Tensor]:
    row_bytes = math.prod(meta.shape[1:]) * meta.itemsize

    def read(rows: slice) -> torch.Tensor:
        if not meta.numel():
            return torch.empty_like(meta, device="cpu")
        count = rows.stop - rows.start
        data = bytearray(file.read(offset + rows.start * row_bytes, count * row_bytes))
        return torch.frombuffer(data, dtype=meta.dtype).view((count, *meta.shape[1:]) if meta.dim() else ())

    return read


def _in_pickle(file: Location) -> list[Stored]:
    """Read a state dict that `torch.save` wrote, without running any code from the file."""
    # Only torch's zip format can be memory-mapped.
    is_mapped = isinstance(file, LocalPath) and file.read(0, 2) == b"PK"
    try:
        source = file.text if is_mapped else io.BytesIO(file.read())
        state = torch.load(source, map_location="cpu", weights_only=True, mmap=is_mapped)
    except Exception as error:
        raise RunError(
            f"Cannot read {file}: it is damaged, or holds objects other than tensors "
            f"({type(error).__name__}). Download it again, or load it with torch.load and save only the "
            "state dict."
        ) from error
    if not isinstance(state, dict) or not all(
        isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in state.items()
    ):
        raise RunError(
            f"{file} is not a state dict of tensors. Load it with torch.load, and save only the weights."
        )
    if empty := next((key for key, value in state.items() if value.is_meta), None):
        raise RunError(
            f"{file} has no values for {empty}, which was on the meta device. Save it again with values."
        )
    return [
        Stored(file, key, value.to("meta"), functools.partial(_rows_of, value))
        for key, value in state.items()
    ]


def _rows_of(tensor: torch.Tensor, rows: slice) -> torch.Tensor:
    return tensor.detach()[rows] if tensor.dim() else tensor.detach()
