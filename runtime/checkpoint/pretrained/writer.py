"""Fills a safetensors file a tensor at a time. The library's own writer needs all of them at once."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.disk import Disk
from shardfx.runtime.checkpoint.parts import BLOCK_BYTES
from shardfx.runtime.checkpoint.pretrained.files import DTYPES
from shardfx.runtime.transport.base import as_bytes

_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Writer:
    """The file is the length of a JSON header in 8 bytes, that header, and the tensors' bytes."""

    def __init__(self, file: Path, planned: Mapping[str, torch.Tensor]) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        # The widest types first, so that every tensor is aligned.
        for name, meta in sorted(planned.items(), key=lambda it: -it[1].itemsize):
            if meta.dtype not in _NAMES:
                raise RunError(f"safetensors has no {meta.dtype}, as {name} is. Use shardfx.save.")
            start, end = end, end + meta.nbytes
            header[name] = {"dtype": _NAMES[meta.dtype], "shape": meta.shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        file.write_bytes(len(text).to_bytes(8, "little") + text)
        self.file, self._header, self._data_start = file, header, 8 + len(text)

    def write(self, name: str, tensor: torch.Tensor, disk: Disk) -> None:
        place = self._header[name]
        assert (_NAMES[tensor.dtype], tensor.shape) == (place["dtype"], place["shape"]), name
        with self.file.open("r+b") as stream:
            stream.seek(self._data_start + place["data_offsets"][0])
            for block in as_bytes(tensor.contiguous()).split(BLOCK_BYTES) if tensor.numel() else ():
                memory = bytearray(block.numel())
                torch.frombuffer(memory, dtype=torch.uint8).copy_(block)
                stream.write(memory)
                disk.progress()
