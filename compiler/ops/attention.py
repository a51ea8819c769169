"""Attention as one op and its backward, which choose their kernel when they run.

torch's own op chooses while tracing, and on fake tensors it often chooses the slow math path.
Tensors are [batch, heads, seq, dim]. The key and value may have fewer heads than the query.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.ops.attention_kernels import Problem, additive, choose
from shardfx.compiler.ops.library import define


def _empty(like: Tensor, last: int) -> Tensor:
    """Laid out as [batch, seq, heads, dim], which is how the fused kernels write."""
    batch, heads, seq, _ = like.shape
    return like.new_empty((batch, seq, heads, last)).transpose(1, 2)


def _as_declared(tensor: Tensor) -> Tensor:
    """Inductor relies on the strides that the fake implementations give."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _problem(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, seeds: Tensor | None, *options: Any
) -> Problem:
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    return Problem(query, key, value, None if mask is None else additive(mask, query.dtype), seeds, *options)


def _attention(*args: Any) -> tuple[Tensor, Tensor]:
    problem = _problem(*args)
    out, logsumexp = choose(problem, mask_grad=False).forward(problem)
    return _as_declared(out), logsumexp.contiguous()


def _attention_type(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    logsumexp = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    return _empty(query, value.shape[-1]), logsumexp


def _backward(grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    query, key, value, mask, seeds, out, logsumexp, dropout, causal, scale, mask_grad = args
    problem = _problem(query, key, value, mask, seeds, dropout, causal, scale)
    *grads, scores_grad = choose(problem, mask_grad).backward(problem, grad, out, logsumexp, mask_grad)
    summed = scores_grad.sum_to_size(mask.shape).to(mask.dtype).contiguous() if mask_grad else None
    return *map(_as_declared, grads), summed


def _backward_type(grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    mask, mask_grad = args[3], args[-1]
    return *(_empty(x, x.shape[-1]) for x in args[:3]), mask.new_empty(mask.shape) if mask_grad else None


_OPERANDS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seeds"
_OPTIONS = "float dropout, bool causal, float scale"

ATTENTION = define(f"attention({_OPERANDS}, {_OPTIONS}) -> (Tensor, Tensor)", _attention, _attention_type)
ATTENTION_BACKWARD = define(
    f"attention_backward(Tensor grad, {_OPERANDS}, Tensor out, Tensor logsumexp, {_OPTIONS}, bool mask_grad)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_type,
)


class Attention(torch.autograd.Function):
    """`shardfx::attention` with its derivative. It takes the op's arguments and gives the first result."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        out, logsumexp = ATTENTION(*args)
        ctx.save_for_backward(*args[:5], out, logsumexp)
        ctx.options = args[5:]
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        grads = ATTENTION_BACKWARD(grad, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[3])
        return *grads, None, None, None, None
