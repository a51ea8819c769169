"""Floats as integers in the same order, for maxima and minima across ranks.

NCCL's `max` and `min` of floats drop NaN, where torch's keep it. As an integer, NaN can be made to win.
"""

from __future__ import annotations

import torch
from torch import Tensor

from shardfx.compiler.ir.effects import declare


def key_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype == torch.float64 else torch.int32


@declare("pure")
def to_sort_key(x: Tensor, nan_is_greatest: bool) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    limits = torch.iinfo(key_dtype(x.dtype))
    key = _reverse_negatives(wide.view(key_dtype(x.dtype)))
    return key.masked_fill(wide.isnan(), limits.max if nan_is_greatest else limits.min)


@declare("pure")
def from_sort_key(key: Tensor, dtype: torch.dtype) -> Tensor:
    """The inverse of `to_sort_key`. The greatest and the least integer are both bit patterns of NaN."""
    return _reverse_negatives(key).view(torch.promote_types(dtype, torch.float32)).to(dtype)


def _reverse_negatives(bits: Tensor) -> Tensor:
    """Floats have a sign and a magnitude, so as integers the negative ones run backwards."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)
