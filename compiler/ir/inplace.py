"""The ops that may write over an operand, each with the function of torch's that takes `out=` for it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardfx.compiler.ir.effects import declare

aten = torch.ops.aten

# Each element of the result depends only on the same element of each operand.
POINTWISE: dict[Any, Callable[..., torch.Tensor]] = {
    aten.add.Tensor: torch.add,
    aten.sub.Tensor: torch.sub,
    aten.mul.Tensor: torch.mul,
    aten.mul.Scalar: torch.mul,
    aten.div.Tensor: torch.div,
    aten.div.Scalar: torch.div,
    aten.addcmul.default: torch.addcmul,
    aten.neg.default: torch.neg,
    aten.exp.default: torch.exp,
    aten.tanh.default: torch.tanh,
    aten.sigmoid.default: torch.sigmoid,
    aten.rsqrt.default: torch.rsqrt,
    aten.pow.Tensor_Scalar: torch.pow,
}
OVERWRITING: dict[Any, Callable[..., torch.Tensor]] = POINTWISE | {aten.addmm.default: torch.addmm}


@declare("view")
def with_strides(tensor: torch.Tensor, stride: tuple[int, ...]) -> torch.Tensor:
    """`tensor` laid out in memory as a kernel expects, copied only if it is not."""
    if tensor.stride() == tuple(stride):
        return tensor
    return tensor.new_empty_strided(tensor.shape, stride).copy_(tensor)
