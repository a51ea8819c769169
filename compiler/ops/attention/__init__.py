"""Attention as one op and its backward, which choose their kernel when they run.

torch's own op chooses while tracing, and on fake tensors it often chooses the slow math path.
Tensors are [batch, heads, seq, dim]. The key and value may have fewer heads than the query. The arguments
are those of `Problem`, but `seeds` has random bits for each query, and the first seeds this shard's dropout.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.ir.library import define
from shardfx.compiler.ops.attention import tiles
from shardfx.compiler.ops.attention.double_backward import differentiable_backward
from shardfx.compiler.ops.attention.kernels import CPU_FLASH
from shardfx.compiler.ops.attention.problem import Problem, heads_inside, upload


def _empty(like: Tensor, last: int) -> Tensor:
    """Return an empty result with the strides of the real one, which Inductor relies on."""
    batch, heads, seq, _ = like.shape
    return like.new_empty((batch, seq, heads, last)).transpose(1, 2)


def _aligned(x: Tensor) -> Tensor:
    """Return `x`, or a copy if it is not aligned. GPU kernels load 16 bytes at a time without checking."""
    grain = 1 if x.is_cpu else 16 // x.element_size()
    *strides, last = x.stride()
    if last == 1 and (grain == 1 or not any(step % grain for step in (x.storage_offset(), *strides))):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def problem_of(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    query_documents: Tensor | None,
    key_documents: Tensor | None,
    seeds: Tensor | None,
    *options: Any,
) -> Problem:
    if mask is not None and mask.is_cpu and mask.dtype == torch.bool and mask.shape[2] == 1:
        # Padding that is in host memory can be looked at for free.
        mask = None if mask.all() else upload(mask, query.device)
    seed = 0 if seeds is None or not seeds.numel() else int(seeds[0, 0, 0]) + 2**31
    return Problem(
        _aligned(query), _aligned(key), _aligned(value), mask, query_documents, key_documents, seed, *options
    )


def _attention(*args: Any) -> tuple[Tensor, Tensor]:
    out, logsumexp = tiles.forward(problem_of(*args[:13]), *args[13:])
    return heads_inside(out), logsumexp.contiguous()


def _attention_type(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    logsumexp = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    return _empty(query, value.shape[-1]), logsumexp


def _backward(grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    problem, mask, (out, logsumexp) = problem_of(*args[:7], *args[9:]), args[3], args[7:9]
    grad = grad if grad.is_cpu else _aligned(grad)
    *grads, scores = tiles.backward(problem, grad, _aligned(out), logsumexp)
    summed = scores.sum_to_size(mask.shape).to(mask.dtype).contiguous() if problem.mask_grad else None
    return *(heads_inside(x if x.dtype == out.dtype else x.to(out.dtype)) for x in grads), summed


def _backward_type(grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    mask, mask_grad = args[3], args[13]
    return *(_empty(x, x.shape[-1]) for x in args[:3]), mask.new_empty(mask.shape) if mask_grad else None


_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? query_documents, Tensor? key_documents, "
    "Tensor? seeds"
)
_OPTIONS = "float dropout, float scale, SymInt? behind, SymInt? ahead"

# With `partial`, a query that sees nothing has the logsumexp -inf, so that blocks of keys can be merged.
ATTENTION = define(
    f"attention({_OPERANDS}, {_OPTIONS}, bool mask_grad=False, str? backends=None, bool partial=False)"
    " -> (Tensor, Tensor)",
    _attention,
    _attention_type,
)
ATTENTION_BACKWARD = define(
    f"attention_backward(Tensor grad, {_OPERANDS}, Tensor out, Tensor logsumexp, {_OPTIONS}, bool mask_grad,"
    " str? backends=None) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _backward_type,
)
ATTENTION_OPS = (ATTENTION, ATTENTION_BACKWARD)


def decomposed(*args: Any, **kwargs: Any) -> Any:
    """Call the CPU's flash kernel directly if it is sure to be chosen, and `ATTENTION` otherwise."""
    is_known = not kwargs and not any(args[13:]) and _is_cpu_flash(*args[:13])
    return _attention(*args) if is_known else ATTENTION(*args, **kwargs)


def decomposed_backward(*args: Any, **kwargs: Any) -> Any:
    is_known = not kwargs and _is_cpu_flash(*args[1:8], *args[10:])
    return _backward(*args) if is_known else ATTENTION_BACKWARD(*args, **kwargs)


def _is_cpu_flash(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> bool:
    """Whether one call of the CPU's flash kernel computes the result, judging by fixed sizes alone."""
    parts = (*query.shape, *key.shape, *value.shape, *rest)
    if any(isinstance(part, Tensor | torch.SymInt) for part in parts) or not query.is_cpu:
        return False
    problem = problem_of(query, key, value, *rest)
    return problem.is_one_tile and tiles.choose(problem) is CPU_FLASH


class Attention(torch.autograd.Function):
    """`shardfx::attention` with its derivative. It takes the op's arguments, without `mask_grad`."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        # Both ops get the same options, and choose their kernel from their arguments alone.
        ctx.options = (*args[7:11], ctx.needs_input_grad[3], *args[11:])
        out, logsumexp = ATTENTION(*args[:7], *ctx.options)
        ctx.save_for_backward(*args[:7], out, logsumexp)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled():
            problem = Problem._make((*ctx.saved_tensors[:6], 0, *ctx.options))
            return *differentiable_backward(problem, grad), *[None] * 8
        grads = ATTENTION_BACKWARD(grad, *ctx.saved_tensors, *ctx.options)
        return *grads, *[None] * 8
