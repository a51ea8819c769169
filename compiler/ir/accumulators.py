"""Calls of a localized graph that write into memory made for them, and give that memory.

`started` is false for the first microbatch, which finds the memory unwritten.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardfx.compiler.ir.effects import declare
from shardfx.compiler.ir.layout import Reduction

COMBINE: dict[Reduction, Callable[..., Tensor]] = {
    "sum": torch.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "first": torch.add,  # the other ranks send zeros
}


@declare("mutates")
def accumulate(total: Tensor, term: Tensor, reduction: Reduction, started: bool) -> Tensor:
    return COMBINE[reduction](total, term, out=total) if started else total.copy_(term)


@declare("mutates")
def mm_into(total: Tensor, left: Tensor, right: Tensor, started: bool) -> Tensor:
    """Add a product to a contiguous tensor with as many elements."""
    sizes = left.shape[0], right.shape[1]
    matrix = total if total.shape == sizes else total.view(sizes)
    if started:
        torch.addmm(matrix, left, right, out=matrix)
    else:
        torch.mm(left, right, out=matrix)
    return total


@declare("mutates")
def place(full: Tensor, piece: Tensor, view: Sequence[int], start: int, stop: int) -> Tensor:
    """Copy `piece` into a run of the middle dim of `full`, seen as (outer, middle, inner)."""
    part = full.view(view)[:, start:stop]
    part.copy_(piece.reshape(part.shape))
    return full


@declare("pure")
def final_total(total: torch.Tensor) -> torch.Tensor:
    """A value of the last forward that every backward may read. It is a copy, so that no pass moves it."""
    return total.clone()
