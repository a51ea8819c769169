"""A linear head and the log-softmax of its logits, a tile at a time, so the full logits are never stored.

The logits are `(x @ weight + bias) * scale`, or with a `cap` the tanh of that times `cap`. Backward computes
each tile again, which is a fourth matmul where there were three.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.ir.library import define

# The rows and the classes of a tile. It fits a CPU's cache, or keeps a GPU's matmuls large.
HOST_TILE, DEVICE_TILE = 1024, 8192


class _Head(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    ignore_index: int
    scale: float
    cap: float | None

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.x.dtype, torch.float32)

    def runs(self, size: int) -> Iterator[slice]:
        step = HOST_TILE if self.x.is_cpu else DEVICE_TILE
        return (slice(start, min(start + step, size)) for start in range(0, size, step))

    def logits(self, rows: slice, classes: slice) -> Tensor:
        x, weight = self.x[rows], self.weight[:, classes]
        found = (x @ weight if self.bias is None else torch.addmm(self.bias[classes], x, weight)).to(
            self.wide
        )
        found = found if self.scale == 1 else found.mul_(self.scale)
        return found if self.cap is None else found.tanh_().mul_(self.cap)

    def places(self, classes: slice) -> tuple[Tensor, Tensor]:
        """Where each row's target is among `classes`, and whether it is."""
        wanted = self.target[:, None] - classes.start
        place = wanted.clamp(0, classes.stop - classes.start - 1)
        return place, (place == wanted) & (self.target[:, None] != self.ignore_index)


def _forward(*args: Any) -> tuple[Tensor, Tensor]:
    head = _Head(*args)
    count, ignored = head.weight.shape[1], head.target == head.ignore_index
    # A target that is no class fails here, as it would in the loss.
    head.x.new_empty(count).index_select(0, head.target.masked_fill(ignored, 0))
    total, picked = (head.x.new_full((len(head.x), 1), -math.inf, dtype=head.wide) for _ in range(2))
    for classes in head.runs(count):
        place, inside = head.places(classes)
        for rows in head.runs(len(head.x)):
            logits = head.logits(rows, classes)
            picked[rows] = logits.gather(1, place[rows]).where(inside[rows], picked[rows])
            top = logits.amax(1, keepdim=True).nan_to_num_(math.nan, 0.0, 0.0)
            total[rows] = total[rows].logaddexp(logits.sub_(top).exp_().sum(1, keepdim=True).log_() + top)
    return total, picked


def _forward_type(x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return tuple(
        x.new_empty((x.shape[0], 1), dtype=torch.promote_types(x.dtype, torch.float32)) for _ in "ab"
    )


def _backward(*args: Any) -> tuple[Tensor | None, ...]:
    """`grad` is that of `picked - logsumexp`, and 0 in rows that are ignored."""
    head, (grad, logsumexp, wanted) = _Head(*args[:-3]), args[-3:]
    x, weight = head.x, head.weight.T
    shapes = (x.shape, weight.shape, weight.shape[:1])
    x_grad, weight_grad, bias_grad = (
        x.new_zeros(shape, dtype=head.wide if at == 0 else x.dtype) if wanted[at] else None
        for at, shape in enumerate(shapes)
    )
    for classes in head.runs(len(weight)):
        place, inside = head.places(classes)
        weight_sum, bias_sum = (x.new_zeros((), dtype=head.wide) for _ in range(2))
        for rows in head.runs(len(x)):
            logits = head.logits(rows, classes)
            slope = head.scale if head.cap is None else (head.cap - logits.square() / head.cap) * head.scale
            tile = (
                logits.sub_(logsumexp[rows]).exp_().scatter_add_(1, place[rows], -inside[rows].to(head.wide))
            )
            tile = tile.mul_(grad[rows] * -slope).to(x.dtype)
            if x_grad is not None:
                x_grad[rows].add_(tile @ weight[classes])
            if weight_grad is not None:
                weight_sum = (tile.T @ x[rows]).to(head.wide).add_(weight_sum)
            if bias_grad is not None:
                bias_sum = tile.sum(0, dtype=head.wide).add_(bias_sum)
        for full, part in ((weight_grad, weight_sum), (bias_grad, bias_sum)):
            if full is not None:
                full[classes] = part
    return None if x_grad is None else x_grad.to(x.dtype), weight_grad, bias_grad


def _backward_type(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor | None, ...]:
    shapes = (x.shape, weight.shape[::-1], weight.shape[1:])
    return tuple(
        x.new_empty(shape) if wanted else None for shape, wanted in zip(shapes, rest[-1], strict=True)
    )


def forward_flops(x: Tensor, weight: Tensor, *rest: Any, **options: Any) -> int:
    return 2 * x.numel() * weight.shape[1]


def backward_flops(x: Tensor, weight: Tensor, *rest: Any, **options: Any) -> int:
    return forward_flops(x, weight) * (1 + sum(map(bool, rest[-1][:2])))


_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor target, SymInt ignore_index, float scale, float? cap"
)

# Gives columns: each row's logsumexp, and its target's logit, which is -inf where that is ignored.
HEAD = define(f"head({_ARGUMENTS}) -> (Tensor, Tensor)", _forward, _forward_type)
# Gives the gradients of x, of the weight as [classes, width], and of the bias.
HEAD_BACKWARD = define(
    f"head_backward({_ARGUMENTS}, Tensor grad, Tensor logsumexp, bool[3] wanted) -> (Tensor, Tensor, Tensor)",
    _backward,
    _backward_type,
)
