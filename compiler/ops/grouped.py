"""Matrix products with a matrix for each group of rows. Group `g` ends before row `ends[g]`.

torch's op takes no float64 and no row that starts off a multiple of 16 bytes, and traces only in bf16.
Rows past the last group are left unwritten, as there. `load` is the fraction of the rows that an average
group is expected to have. It serves only to count FLOPs.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardfx.compiler.ir.accumulators import accumulate, mm_into
from shardfx.compiler.ir.effects import declare
from shardfx.compiler.ir.library import define

_ALIGNMENT_BYTES = 16


def _aligned(x: Tensor) -> Tensor:
    """Return `x`, or a copy of it, with each row aligned as the kernels require."""
    grain, width = _ALIGNMENT_BYTES // x.itemsize, x.shape[-1]
    *strides, last = x.stride()
    if last == 1 and strides[-1] >= width and not any(at % grain for at in (x.storage_offset(), *strides)):
        return x
    return x.new_empty((*x.shape[:-1], width + -width % grain))[..., :width].copy_(x)


def _groups(ends: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def _matmul_type(rows: Tensor, matrices: Tensor, ends: Tensor, load: float) -> Tensor:
    return rows.new_empty((rows.shape[0], matrices.shape[2]))


def _matmul(rows: Tensor, matrices: Tensor, ends: Tensor, load: float) -> Tensor:
    if not (rows.numel() and matrices.numel()):
        return _matmul_type(rows, matrices, ends, load).zero_()
    if rows.dtype == torch.float64:
        result = _matmul_type(rows, matrices, ends, load)
        for group, matrix in zip(_groups(ends), matrices, strict=True):
            torch.mm(rows[group], matrix, out=result[group])
        return result
    matrices = _aligned(matrices.mT).mT if matrices.stride(1) == 1 else _aligned(matrices)
    return functional.grouped_mm(_aligned(rows), matrices, offs=ends).contiguous()


def _outer_type(left: Tensor, right: Tensor, ends: Tensor, load: float) -> Tensor:
    return left.new_empty((ends.shape[0], left.shape[1], right.shape[1]))


def _outer(left: Tensor, right: Tensor, ends: Tensor, load: float) -> Tensor:
    if not (left.numel() and right.numel() and ends.numel()):
        return _outer_type(left, right, ends, load).zero_()
    if left.dtype == torch.float64:
        return torch.stack([left[group].T @ right[group] for group in _groups(ends)])
    return functional.grouped_mm(_aligned(left).T, _aligned(right), offs=ends).contiguous()


# result[group] = rows[group] @ matrices[g]
GROUPED_MM = define(
    "grouped_mm(Tensor rows, Tensor matrices, Tensor ends, float load) -> Tensor", _matmul, _matmul_type
)
# result[g] = left[group].T @ right[group]
GROUPED_OUTER = define(
    "grouped_outer(Tensor left, Tensor right, Tensor ends, float load) -> Tensor", _outer, _outer_type
)


@declare("mutates")
def outer_into(
    total: Tensor, left: Tensor, right: Tensor, ends: Tensor, load: float, started: bool
) -> Tensor:
    """Add `GROUPED_OUTER` to a contiguous total over microbatches. A GPU has no kernel that does both."""
    if not total.is_cpu:
        return accumulate(total, _outer(left, right, ends, load).view(total.shape), "sum", started)
    matrices = total.view(ends.shape[0], left.shape[1], right.shape[1])
    for group, matrix in zip(_groups(ends), matrices, strict=True):
        mm_into(matrix, left[group].T, right[group], started)
    return total


def matmul_flops(rows: Tensor, matrices: Tensor, ends: Tensor, load: float, **kwargs: Any) -> int:
    return round(2 * rows.shape[0] * matrices.numel() * load)


def outer_flops(left: Tensor, right: Tensor, ends: Tensor, load: float, **kwargs: Any) -> int:
    return round(2 * left.numel() * right.shape[1] * ends.shape[0] * load)


def grouped_matmul(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """`GROUPED_MM` with its derivative."""
    return _Matmul.apply(rows, matrices, ends)  # type: ignore[no-untyped-call, no-any-return]


def grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """`GROUPED_OUTER` with its derivative."""
    return _Outer.apply(left, right, ends)  # type: ignore[no-untyped-call, no-any-return]


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, matrices: Tensor, ends: Tensor) -> Any:
        ctx.save_for_backward(rows, matrices, ends)
        return GROUPED_MM(rows, matrices, ends, 1 / ends.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, matrices, ends = ctx.saved_tensors
        rows_grad = grouped_matmul(grad, matrices.mT, ends) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return rows_grad, None, None
        # Laid out like the matrices, so that the gradient of a transposed parameter needs no copy.
        if matrices.stride(1) == 1:
            return rows_grad, grouped_outer(grad, rows, ends).mT, None
        return rows_grad, grouped_outer(rows, grad, ends), None


class _Outer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, ends: Tensor) -> Any:
        ctx.save_for_backward(left, right, ends)
        return GROUPED_OUTER(left, right, ends, 1 / ends.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        left, right, ends = ctx.saved_tensors
        return grouped_matmul(right, grad.mT, ends), grouped_matmul(left, grad, ends), None
