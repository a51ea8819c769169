"""A flat bucket with a slot for each of several tensors, as calls in a localized graph.

Slots do not overlap, so passes treat each as memory of its own and not as a view.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from shardfx.compiler.ir.effects import declare
from shardfx.compiler.torch_private import foreach_copy_, storage_id


def slot(bucket: torch.Tensor, shape: Sequence[int], stride: Sequence[int], offset: int) -> torch.Tensor:
    """A stretch of `bucket`, which starts where its storage does."""
    return bucket.as_strided(shape, stride, offset)


@declare("mutates")
def fill(bucket: torch.Tensor, tensors: Sequence[torch.Tensor], offsets: Sequence[int]) -> torch.Tensor:
    """Copy each tensor into its slot of `bucket`, unless it is already there, and return the bucket."""
    storage = storage_id(bucket)
    for tensor, offset in zip(tensors, offsets, strict=True):
        if not (
            storage_id(tensor) == storage and tensor.storage_offset() == offset and tensor.is_contiguous()
        ):
            bucket[offset : offset + tensor.numel()].view(tensor.shape).copy_(tensor)
    return bucket


@declare("pure")
def cast_all(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    results = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    foreach_copy_(results, list(tensors))
    return results
