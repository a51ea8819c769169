"""A flat bucket with a slot for each of several tensors, as calls in a localized graph.

Slots do not overlap, so passes treat each as memory of its own and not as a view.
"""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from shardfx.compiler.ir.effects import declare
from shardfx.compiler.ir.sizes import HostInt
from shardfx.compiler.torch_private import foreach_copy_, storage_id


@dataclass(frozen=True)
class Earlier(HostInt):
    """The bucket in which these parameters' `.grad` lies, if this call adds to it, and otherwise None."""

    params: tuple[str, ...]

    def value(self, bindings: Mapping[Any, Any]) -> torch.Tensor | None:
        return bindings.get(self.params)

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lower()}>"


class Accumulates(Earlier):
    """Whether there is such a bucket."""

    def value(self, bindings: Mapping[Any, Any]) -> Any:
        return self.params in bindings


def empty(numel: int, earlier: torch.Tensor | None, **options: Any) -> torch.Tensor:
    """Return the `earlier` bucket, or else a new one."""
    return torch.empty(numel, **options) if earlier is None else earlier


def slot(bucket: torch.Tensor, shape: Sequence[int], stride: Sequence[int], offset: int) -> torch.Tensor:
    """A stretch of `bucket`, which starts where its storage does."""
    return bucket.as_strided(shape, stride, offset)


@declare("mutates")
def fill(
    bucket: torch.Tensor,
    tensors: Sequence[torch.Tensor],
    offsets: Sequence[int],
    accumulates: bool = False,
    totals: Container[int] = (),
) -> torch.Tensor:
    """Copy each tensor into its slot of `bucket`, unless it is already there, and return the bucket.

    If the bucket `accumulates`, they are added instead, apart from those at the offsets `totals`, which have
    been computed on top of their slot's values.
    """
    storage = storage_id(bucket)
    for tensor, offset in zip(tensors, offsets, strict=True):
        if not (
            tensor.storage_offset() == offset and storage_id(tensor) == storage and tensor.is_contiguous()
        ):
            target = slot(bucket, (tensor.numel(),), (1,), offset)
            target = target if tensor.dim() == 1 else target.view(tensor.shape)
            target.add_(tensor) if accumulates and offset not in totals else target.copy_(tensor)
    return bucket


@declare("pure")
def cast_all(tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> list[torch.Tensor]:
    results = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    foreach_copy_(results, list(tensors))
    return results
