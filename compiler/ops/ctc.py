"""The CTC loss of each row. torch's op keeps a tensor for backward whose shape depends on the lengths."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.ir.library import define

aten = torch.ops.aten


def _ctc(
    scores: Tensor, targets: Tensor, lengths: Tensor, target_lengths: Tensor, blank: int, zero_infinity: bool
) -> tuple[Tensor, Tensor]:
    """The losses, and the gradient of each by its row of `scores`, which is `[time, rows, classes]`."""
    inputs = scores.contiguous(), targets.contiguous(), lengths.tolist(), target_lengths.tolist()
    losses, alpha = aten._ctc_loss(*inputs, blank, zero_infinity)
    grad = aten._ctc_loss_backward(torch.ones_like(losses), *inputs, losses, alpha, blank, zero_infinity)
    return losses.masked_fill(losses.isposinf(), 0) if zero_infinity else losses, grad.contiguous()


CTC = define(
    "ctc(Tensor scores, Tensor targets, Tensor lengths, Tensor target_lengths, int blank, "
    "bool zero_infinity) -> (Tensor, Tensor)",
    _ctc,
    lambda scores, *_: (scores.new_empty(scores.shape[1]), scores.new_empty(scores.shape)),
)


class CtcLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        losses, grad = CTC(*arguments)
        ctx.save_for_backward(grad)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.saved_tensors[0] * grad[:, None], *[None] * 5
