"""The kernels behind `shardfx::attention`, under one interface."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


class Problem(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None  # additive
    seeds: Tensor | None  # random bits for each query; the first seeds this shard's dropout
    dropout: float
    causal: bool
    scale: float

    def ungrouped(self) -> Problem:
        """With a key and value head for each query head."""
        heads = self.query.shape[1]
        return self._replace(key=repeat_heads(self.key, heads), value=repeat_heads(self.value, heads))

    def regroup(self, grad: Tensor) -> Tensor:
        """The gradient of the key or value, from that of its ungrouped form."""
        heads = self.key.shape[1]
        return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)

    def seed(self) -> int:
        """Reading it waits for the device, but torch's kernels take their seed from the host."""
        return 0 if self.seeds is None else int(self.seeds[0, 0, 0]) + 2**31


class Kernel(NamedTuple):
    # Gives the output and the logsumexp of each query's scores.
    forward: Callable[[Problem], tuple[Tensor, Tensor]]
    # Takes (problem, grad, out, logsumexp, mask_grad). Gives the gradients of query, key, value and scores.
    backward: Callable[[Problem, Tensor, Tensor, Tensor, bool], tuple[Any, ...]]


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool:
        return mask if mask.dtype == torch.float32 != dtype and mask.is_cpu else mask.to(dtype)
    return torch.zeros((), dtype=dtype, device=mask.device).where(mask, -math.inf)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads:
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)


def scores(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """What the softmax takes, in at least float32."""
    dtype = torch.promote_types(query.dtype, torch.float32)
    found = (query.to(dtype) * scale) @ key.to(dtype).mT
    if causal:
        rows, columns = (torch.arange(size, device=query.device) for size in found.shape[-2:])
        found = found + additive(rows[:, None] >= columns, dtype)
    return found if mask is None else found + additive(mask, dtype)


def _kept(p: Problem, weights: Tensor) -> Tensor | float:
    """The factor that dropout puts on each weight."""
    if not p.dropout:
        return 1.0
    generator = torch.Generator(weights.device).manual_seed(p.seed())
    kept = torch.empty_like(weights).bernoulli_(1 - p.dropout, generator=generator)
    return kept / (1 - p.dropout) if p.dropout < 1 else kept


def _math(problem: Problem) -> tuple[Tensor, Tensor]:
    p = problem.ungrouped()
    logits = scores(p.query, p.key, p.mask, p.causal, p.scale)
    # A query that may attend to nothing gets zeros, as in the fused kernels.
    logsumexp = logits.logsumexp(-1).nan_to_num(math.nan, math.inf, 0.0)
    weights = (logits - logsumexp[..., None]).exp()
    return ((weights * _kept(p, weights)) @ p.value.to(weights.dtype)).to(p.query.dtype), logsumexp


def _math_backward(
    problem: Problem, grad: Tensor, out: Tensor, logsumexp: Tensor, _: bool
) -> tuple[Any, ...]:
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


def _cpu_flash(p: Problem) -> Any:
    return aten._scaled_dot_product_flash_attention_for_cpu.default(
        p.query, p.key, p.value, 0.0, p.causal, attn_mask=p.mask, scale=p.scale
    )


def _cpu_flash_backward(p: Problem, grad: Tensor, out: Tensor, logsumexp: Tensor, _: bool) -> tuple[Any, ...]:
    out = out if out.stride(-1) == 1 else out.contiguous()
    grads = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        grad, p.query, p.key, p.value, out, logsumexp, 0.0, p.causal, attn_mask=p.mask, scale=p.scale
    )
    return *grads, None


def _cuda_flash(p: Problem) -> Any:
    found = aten._scaled_dot_product_flash_attention.default(
        p.query, p.key, p.value, 0.0, p.causal, scale=p.scale
    )
    return found[:2]


def _cuda_flash_backward(
    p: Problem, grad: Tensor, out: Tensor, logsumexp: Tensor, _: bool
) -> tuple[Any, ...]:
    lengths = (None, None, p.query.shape[2], p.key.shape[2])
    unused_state = (out.new_empty(2, dtype=torch.uint64), out.new_empty((), dtype=torch.uint64))
    tensors = (grad, p.query, p.key, p.value, out, logsumexp.contiguous())
    grads = aten._scaled_dot_product_flash_attention_backward.default(
        *tensors, *lengths, 0.0, p.causal, *unused_state, scale=p.scale
    )
    return *grads, None


def _aligned_mask(p: Problem) -> Tensor | None:
    """The memory-efficient kernel wants every dim of the mask, and its rows aligned to 16 elements."""
    if p.mask is None:
        return None
    keys = p.key.shape[2]
    padded = functional.pad(p.mask.expand(-1, -1, -1, keys), (0, -keys % 16)).contiguous()
    return padded[..., :keys].expand(*p.query.shape[:3], keys)


def _efficient(problem: Problem) -> tuple[Tensor, Tensor]:
    p = problem.ungrouped()
    args = (p.query, p.key, p.value, _aligned_mask(p), True, p.dropout, p.causal)
    with torch.random.fork_rng([p.query.device], enabled=bool(p.dropout)):
        if p.dropout:
            torch.cuda.default_generators[p.query.device.index].manual_seed(p.seed())
        out, logsumexp, _, _ = aten._scaled_dot_product_efficient_attention.default(*args, scale=p.scale)
    return out, logsumexp[..., : p.query.shape[2]]


def _efficient_backward(
    problem: Problem, grad: Tensor, out: Tensor, logsumexp: Tensor, mask_grad: bool
) -> tuple[Any, ...]:
    p = problem.ungrouped()
    padded = functional.pad(logsumexp, (0, -logsumexp.shape[-1] % 32), value=math.inf).contiguous()
    tensors = (grad, p.query, p.key, p.value, _aligned_mask(p), out, padded)
    seed_and_offset = (torch.tensor(p.seed(), device="cpu"), torch.tensor(0, device="cpu"))
    query, key, value, logits = aten._scaled_dot_product_efficient_attention_backward.default(
        *tensors, *seed_and_offset, p.dropout, [True, True, True, mask_grad], p.causal, scale=p.scale
    )
    return query, problem.regroup(key), problem.regroup(value), logits


MATH = Kernel(_math, _math_backward)
CPU_FLASH = Kernel(_cpu_flash, _cpu_flash_backward)
CUDA_FLASH = Kernel(_cuda_flash, _cuda_flash_backward)
CUDA_EFFICIENT = Kernel(_efficient, _efficient_backward)


def choose(p: Problem, mask_grad: bool) -> Kernel:
    """The fastest kernel that applies. With dropout, forward and backward get the same one."""
    if not (p.query.numel() and p.key.numel()):
        return MATH
    if not p.query.is_cuda:
        fits = p.query.is_cpu and p.query.shape[-1] == p.value.shape[-1] and not (p.dropout or mask_grad)
        return CPU_FLASH if fits else MATH
    cuda = torch.backends.cuda
    if p.mask is None and not p.dropout and p.query.shape[-1] % 8 == 0:
        params = cuda.SDPAParams(p.query, p.key, p.value, None, 0.0, p.causal, True)
        if cuda.can_use_flash_attention(params):
            return CUDA_FLASH
    # The kernel's limits are on dtypes and the last dim, so one head stands for all.
    params = cuda.SDPAParams(p.query[:, :1], p.key[:, :1], p.value[:, :1], None, p.dropout, p.causal, False)
    return CUDA_EFFICIENT if cuda.can_use_efficient_attention(params) else MATH
