"""The interface of attention's kernels, and those that need no GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.ops.attention.problem import Problem, additive
from shardfx.compiler.torch_private import bare_call

_CPU_FORWARD = bare_call(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default)
_CPU_BACKWARD = bare_call(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default)


class AttentionKernel(NamedTuple):
    # Gives the output and the logsumexp of each query's scores. A query that sees nothing gets zeros,
    # and whichever logsumexp gives it no gradient.
    forward: Callable[[Problem], tuple[Tensor, Tensor]]
    # Takes (problem, grad, out, logsumexp). Gives the gradients of query, key, value and scores.
    backward: Callable[[Problem, Tensor, Tensor, Tensor], tuple[Any, ...]]


def scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """Return the masked attention scores that go into the softmax, in at least float32."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    logits = (query.to(dtype) * scale) @ key.to(dtype).mT
    if causal:
        rows, columns = (torch.arange(size, device=query.device) for size in logits.shape[-2:])
        logits = logits + additive(rows[:, None] >= columns, dtype)
    return logits if mask is None else logits + additive(mask, dtype)


def _kept(p: Problem, weights: Tensor) -> Tensor | float:
    """The factor that dropout puts on each weight."""
    if not p.dropout:
        return 1.0
    generator = torch.Generator(weights.device).manual_seed(p.seed)
    kept = torch.empty_like(weights).bernoulli_(1 - p.dropout, generator=generator)
    return kept / (1 - p.dropout) if p.dropout < 1 else kept


def _math(problem: Problem) -> tuple[Tensor, Tensor]:
    p = problem.ungrouped()
    logits = scores(p.query, p.key, p.mask, p.causal, p.scale)
    logsumexp = logits.logsumexp(-1).nan_to_num(math.nan, math.inf, 0.0)
    weights = (logits - logsumexp[..., None]).exp()
    return ((weights * _kept(p, weights)) @ p.value.to(weights.dtype)).to(p.query.dtype), logsumexp


def _math_backward(problem: Problem, grad: Tensor, out: Tensor, logsumexp: Tensor) -> tuple[Any, ...]:
    p = problem.ungrouped()
    weights = (scores(p.query, p.key, p.mask, p.causal, p.scale) - logsumexp[..., None]).exp()
    query, key, value, grad, out = (x.to(weights.dtype) for x in (p.query, p.key, p.value, grad, out))
    kept = _kept(p, weights)
    logits_grad = weights * (grad @ value.mT * kept - (grad * out).sum(-1, keepdim=True))
    grads = (
        logits_grad @ key * p.scale,
        problem.regroup(logits_grad.mT @ query * p.scale),
        problem.regroup((weights * kept).mT @ grad),
    )
    return *(x.to(p.query.dtype) for x in grads), logits_grad


def _cpu_options(p: Problem) -> dict[str, Any]:
    return {"attn_mask": None if p.mask is None else additive(p.mask, p.query.dtype), "scale": p.scale}


def _cpu_flash(p: Problem) -> Any:
    return _CPU_FORWARD(p.query, p.key, p.value, 0.0, p.causal, **_cpu_options(p))


def _cpu_flash_backward(p: Problem, grad: Tensor, out: Tensor, logsumexp: Tensor) -> tuple[Any, ...]:
    grads = _CPU_BACKWARD(grad, p.query, p.key, p.value, out, logsumexp, 0.0, p.causal, **_cpu_options(p))
    return *grads, None


MATH = AttentionKernel(_math, _math_backward)
CPU_FLASH = AttentionKernel(_cpu_flash, _cpu_flash_backward)
