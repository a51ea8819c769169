"""Attention's backward in ops that autograd can follow, for second derivatives like a gradient penalty."""

from __future__ import annotations

import torch
from torch import Tensor

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ops.attention.kernels import scores
from shardfx.compiler.ops.attention.problem import Problem


def differentiable_backward(problem: Problem, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of the query, key, value and mask. It keeps a [queries, keys] matrix for each head."""
    if problem.dropout:
        raise CompileError(
            "this takes a second derivative through attention with dropout, whose mask stays inside the "
            "GPU's kernel. Set the attention dropout to 0."
        )
    p = problem.ungrouped()
    with torch.autocast(grad.device.type, enabled=False):
        logits = scores(p.query, p.key, p.mask, p.causal, p.scale)
        # Only a mask can hide every key from a query, which then gets zeros.
        weights = logits.softmax(-1) if p.mask is None else torch.ops.aten._safe_softmax(logits, -1)
        query, key, value, grad = (x.to(weights.dtype) for x in (p.query, p.key, p.value, grad))
        weights_grad = grad @ value.mT
        logits_grad = weights * (weights_grad - (weights_grad * weights).sum(-1, keepdim=True))
        grads = (
            logits_grad @ key * p.scale,
            problem.regroup(logits_grad.mT @ query * p.scale),
            problem.regroup(weights.mT @ grad),
        )
    summed = (
        logits_grad.sum_to_size(p.mask.shape).to(p.mask.dtype) if p.mask_grad and p.mask is not None else None
    )
    return *(x.to(p.query.dtype) for x in grads), summed
