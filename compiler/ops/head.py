"""A linear head with the log-softmax of its logits, as two ops whose rules never split the logits themselves.

The logits are `(x @ weight + bias) * scale`, or with a `cap` the tanh of that times `cap`. The functions here
only define the ops. No program calls them, since `passes/rank/tile_logits.py` writes them out in tiles.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.ir.library import define


def _logits(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignored: int,
    scale: float,
    cap: float | None,
) -> tuple[Tensor, Tensor]:
    """Return the logits, and a mask of each row's target."""
    logits = x @ weight if bias is None else torch.addmm(bias, x, weight)
    logits = logits.to(torch.promote_types(x.dtype, torch.float32)) * scale
    is_target = (
        torch.arange(weight.shape[1], device=x.device) == target.masked_fill(target == ignored, -1)[:, None]
    )
    return logits if cap is None else logits.tanh() * cap, is_target


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    logits, is_target = _logits(*args)
    return logits.logsumexp(1, keepdim=True), logits.where(is_target, -math.inf).amax(1, keepdim=True)


def _backward(*args: Any) -> tuple[Tensor | None, ...]:
    """Return the gradients of the input, weight and bias, or None for those that are not wanted.

    `grad` is the gradient of `picked - logsumexp`, and is 0 in rows that are ignored.
    """
    (x, weight, _, _, _, scale, cap, grad, logsumexp, wanted), (logits, is_target) = args, _logits(*args[:7])
    slope = scale if cap is None else (cap - logits.square() / cap) * scale
    product = ((is_target.to(logits.dtype) - (logits - logsumexp).exp()) * grad * slope).to(x.dtype)
    gradients = product @ weight.T, product.T @ x, product.sum(0)
    return tuple(
        gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)
    )


def forward_flops(x: Tensor, weight: Tensor, *rest: Any, **options: Any) -> int:
    return 2 * x.numel() * weight.shape[1]


def backward_flops(x: Tensor, weight: Tensor, *rest: Any, **options: Any) -> int:
    return forward_flops(x, weight) * sum(map(bool, rest[-1][:2]))


_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, SymInt ignore_index, float scale, float? cap"
)

# Gives columns: each row's logsumexp, and its target's logit, which is -inf where that is ignored.
HEAD = define(f"head({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, _forward)
# Gives the gradients of x, of the weight as [classes, width], and of the bias.
HEAD_BACKWARD = define(
    f"head_backward({_ARGUMENTS}, Tensor grad, Tensor logsumexp, bool[3] wanted) -> (Tensor, Tensor, Tensor)",
    _backward,
    _backward,
)
