"""A raw Triton launch. Only a machine with CUDA imports this."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _multiply(target, other, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    tl.store(target + at, tl.load(target + at, inside) * tl.load(other + at, inside), inside)


def multiply_(target: Tensor, other: Tensor) -> None:
    _multiply[(triton.cdiv(target.numel(), 256),)](target, other, target.numel(), BLOCK=256)
