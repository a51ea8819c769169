"""The tensors of a safetensors file or a Hugging Face model folder, read only as far as they are needed."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.parts import Part, Region, blocks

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


class StoredTensor(Protocol):
    @property
    def meta(self) -> torch.Tensor:
        """The whole tensor's shape and dtype."""

    def read(self, part: Part) -> Iterator[tuple[Region, torch.Tensor]]:
        """The values of the part's region, block by block."""


@dataclass(frozen=True)
class Stored:
    """A tensor as it lies in a file."""

    file: Path
    key: str
    meta: torch.Tensor

    def read(self, part: Part) -> Iterator[tuple[Region, torch.Tensor]]:
        # The file is mapped anew for each block, since its pages count as this rank's memory until then.
        for block in blocks(part):
            with _opened(self.file) as tensors:
                yield block, tensors.get_slice(self.key)[block] if block else tensors.get_tensor(self.key)

    def whole(self) -> torch.Tensor:
        with _opened(self.file) as tensors:
            values: torch.Tensor = tensors.get_tensor(self.key)
            return values


def stored_in(path: Path) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for file in _files(path):
        with _opened(file) as tensors:
            for key in tensors.keys():  # noqa: SIM118 (it is no dict)
                if key in found:
                    raise RunError(f"{key} is in both {found[key].file} and {file}. Pass one of the files.")
                header = tensors.get_slice(key)
                # What is packed in a type that torch lacks is bytes, which no floating-point tensor accepts.
                dtype = DTYPES.get(header.get_dtype(), torch.uint8)
                found[key] = Stored(file, key, torch.empty(header.get_shape(), dtype=dtype, device="meta"))
    return found


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise RunError(
            f"There is no file or folder {path}. For a model on the Hugging Face Hub, pass the folder that "
            "huggingface_hub.snapshot_download gives."
        )
    if path.is_dir():
        path = _main_file(path)
    if path.suffix != ".json":
        return [path]
    try:
        names = json.loads(path.read_bytes())["weight_map"].values()
        return [path.parent / name for name in sorted(set(names))]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise RunError(f"{path} is no readable index with a weight_map: {error!r}. Copy it again.") from error


def _main_file(folder: Path) -> Path:
    # A folder may hold the same weights in several forms.
    for pattern in (
        "model.safetensors",
        "model.safetensors.index.json",
        "*.safetensors.index*.json",
        "*.safetensors",
    ):
        match sorted(folder.glob(pattern)):
            case [file]:
                return file
            case [_, *_] as files:
                names = ", ".join(file.name for file in files)
                raise RunError(f"{folder} has several sets of weights: {names}. Pass the path of one.")
    raise RunError(
        f"{folder} has no .safetensors file. Convert other weights with save_pretrained, and read a "
        "checkpoint of shardfx.save with shardfx.load."
    )


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        import safetensors
    except ImportError:
        raise RunError("load_safetensors needs the safetensors package: pip install safetensors") from None
    try:
        opened = safetensors.safe_open(file, framework="pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise RunError(f"Cannot read {file} as safetensors: {error}. Download or copy it again.") from error
    with opened as tensors:
        yield tensors
