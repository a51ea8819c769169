"""torch's Python functions for the commonest ops.

Each takes the same arguments as its op, in about half the time. Those in `OVERWRITING` also take `out=`,
which may be one of the operands.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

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
BINDINGS: dict[Any, Callable[..., torch.Tensor]] = OVERWRITING | {
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.cat.default: torch.cat,
    aten.reshape.default: torch.reshape,
    aten.permute.default: torch.permute,
}
