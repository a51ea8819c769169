"""Writes safetensors files one tensor at a time. The safetensors package needs all tensors at once."""

from __future__ import annotations

import contextlib
import json
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.parts import BLOCK_BYTES
from shardfx.runtime.checkpoint.pretrained.files import DTYPES
from shardfx.runtime.checkpoint.pretrained.libraries import Tensors
from shardfx.runtime.checkpoint.storage import Location
from shardfx.runtime.transport.base import as_bytes

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


def split_into_files(metas: Tensors, stem: str, limit_bytes: int) -> dict[str, Tensors]:
    """Fill files with the tensors in order, and return each file's tensors by the file's name."""
    files: list[Tensors] = [{}]
    used = 0
    for name, meta in metas.items():
        if files[-1] and used + meta.nbytes > limit_bytes:
            files.append({})
            used = 0
        files[-1][name] = meta
        used += meta.nbytes
    if len(files) == 1:
        return {f"{stem}.safetensors": files[0]}
    names = (f"{stem}-{number:05}-of-{len(files):05}.safetensors" for number in range(1, len(files) + 1))
    return dict(zip(names, files, strict=True))


class Writer:
    """Writes the planned tensors in order. Each file is opened once, and closed after its last tensor."""

    def __init__(self, files: Mapping[Location, Tensors], progress: Callable[[], None]) -> None:
        self._headers = {file: _header(metas) for file, metas in files.items()}
        self._plan = deque(
            (file, name, meta) for file, metas in files.items() for name, meta in metas.items()
        )
        self._open_file, self._progress = contextlib.ExitStack(), progress

    def write(self, name: str, tensor: torch.Tensor) -> None:
        file, planned_name, meta = self._plan.popleft()
        assert (name, tensor.dtype, tensor.shape) == (planned_name, meta.dtype, meta.shape), name
        if file in self._headers:
            self._stream = self._open_file.enter_context(file.create())
            self._stream.write(self._headers.pop(file))
        for block in as_bytes(tensor.contiguous()).split(BLOCK_BYTES) if tensor.numel() else ():
            memory = bytearray(block.numel())
            torch.frombuffer(memory, dtype=torch.uint8).copy_(block)
            self._stream.write(memory)
            self._progress()
        if not self._plan or self._plan[0][0] != file:
            self.close()

    def close(self) -> None:
        self._open_file.close()


def _header(metas: Tensors) -> bytes:
    """Return the length of the JSON header in 8 bytes, and then that header."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, meta in metas.items():
        if meta.dtype not in _NAMES:
            raise RunError(f"{name} is {meta.dtype}, which safetensors cannot store. Use shardfx.save.")
        start, end = end, end + meta.nbytes
        header[name] = {"dtype": _NAMES[meta.dtype], "shape": meta.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
