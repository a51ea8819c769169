"""`random_bits` as one Triton kernel. Only a process that draws on a GPU imports this."""

# mypy: ignore-errors

import math

import torch
import triton
import triton.language as tl

_TILE = 4096  # elements


@triton.jit
def _mix64(x):
    x = x.to(tl.uint64)
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _random_bits(out, key, indices, sizes, strides, count, height: tl.constexpr, width: tl.constexpr):
    """A tile of rows and columns. `indices`, `sizes` and `strides` have the last dim first."""
    tiles = (sizes[0] + width - 1) // width
    rows = (tl.program_id(0) // tiles).to(tl.int64) * height + tl.arange(0, height)
    columns = (tl.program_id(0) % tiles).to(tl.int64) * width + tl.arange(0, width)
    row, rest = rows * 0, rows
    for dim in tl.static_range(1, len(sizes)):
        row += tl.load(indices[dim] + rest % sizes[dim]) * strides[dim]
        rest //= sizes[dim]
    column = tl.load(indices[0] + columns, columns < sizes[0])
    row, column = _mix64(row ^ tl.load(key))[:, None], _mix64((-1 - column) ^ tl.load(key))[None, :]
    bits = ((row.to(tl.uint32) ^ column.to(tl.uint32)) * 0x7FEB352D).to(tl.int32)
    bits = (bits ^ (bits >> 15)).to(tl.uint32) * 0x846CA68B + (row >> 32).to(tl.uint32)
    inside = (rows < count)[:, None] & (columns < sizes[0])[None, :]
    tl.store(out + rows[:, None] * sizes[0] + columns[None, :], bits.to(tl.int32), inside)


def random_bits(key: torch.Tensor, indices: list[torch.Tensor], extents: list[int]) -> torch.Tensor:
    """Compute `random.random_bits` in one kernel. Each index tensor must vary only along its own dim."""
    sizes = [index.numel() for index in indices]
    out, count = key.new_empty(sizes, dtype=torch.int32), math.prod(sizes[:-1])
    strides = [math.prod(extents[dim + 1 : -1]) for dim in range(len(sizes))]
    width = min(triton.next_power_of_2(sizes[-1]), 256)
    grid = (triton.cdiv(count, _TILE // width) * triton.cdiv(sizes[-1], width),)
    backwards = (
        tuple(per_dim[::-1]) for per_dim in ([index.contiguous() for index in indices], sizes, strides)
    )
    _random_bits[grid](out, key, *backwards, count, _TILE // width, width)
    return out
