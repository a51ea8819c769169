"""Digests of tensors, by which ranks find out that their data differ."""

from __future__ import annotations

import zlib

import torch

from shardfx.runtime.transport.base import as_bytes

_SAMPLE_ELEMENTS = 8192
_CHUNK_BYTES = 1 << 24


def checksum(tensor: torch.Tensor) -> str:
    """Of all the values. For a tensor on a GPU, the host waits."""
    values = as_bytes(tensor.detach().resolve_conj().resolve_neg().contiguous())
    total = 0
    for chunk in values.split(_CHUNK_BYTES) if values.numel() else ():
        memory = bytearray(chunk.numel())
        torch.frombuffer(memory, dtype=torch.uint8).copy_(chunk)
        total = zlib.crc32(memory, total)
    return f"checksum {total:08x}"


def quick_checksum(tensor: torch.Tensor) -> str:
    """Cheap enough for every step: of a sample of the values, and of none if they are on a GPU."""
    if not tensor.is_cpu:
        return "not in host memory"
    if tensor.numel() > _SAMPLE_ELEMENTS:
        # An odd step, so that the sample does not keep to a few columns.
        step = tensor.numel() // _SAMPLE_ELEMENTS | 1
        tensor = tensor.detach().take(torch.arange(0, tensor.numel(), step, device="cpu"))
    return checksum(tensor)
