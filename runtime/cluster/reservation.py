"""Keeps torch's caching allocator within a budget, without changing any of its settings."""

from __future__ import annotations

import contextlib

import torch

_FOR_SMALL_TENSORS = 96 * 2**20  # the allocator serves those of up to 1 MiB from segments of their own
_ANCHOR_BYTES = 21 * 2**20  # more than any gap in the segments of 20 MiB that medium tensors share


def reserve(device: torch.device, nbytes: int) -> torch.Tensor | None:
    """Have the allocator cache one segment, so that it holds about `nbytes` in all.

    Left to itself, it adds a segment whenever no cached one is large enough, and segments never merge. That
    can reserve half as much again as the tensors take. Within one segment, free neighbours do merge.

    torch's peak of allocated bytes counts the segment, until the script resets it.

    Returns a small tensor in the segment. For as long as that lives, `empty_cache` keeps the segment.
    """
    torch.cuda.empty_cache()
    missing = nbytes - _FOR_SMALL_TENSORS - torch.cuda.memory_reserved(device)
    # Another process may hold a part of the GPU, and the step may fit all the same.
    with contextlib.suppress(torch.OutOfMemoryError):
        if missing > _ANCHOR_BYTES:
            torch.empty(missing, dtype=torch.uint8, device=device)
            return torch.empty(_ANCHOR_BYTES, dtype=torch.uint8, device=device)
    return None
