"""Seeded random attention problems, run through the attention ops and compared with float64 matmuls.

The tests run the same problems, at smaller sizes, on CPU stand-ins for CUDA's kernels.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from functools import partial
from unittest import mock

import torch
from torch import Tensor

from benchmarks.gpu_check.check import Check, Run, Setup
from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD, tiles
from shardfx.compiler.ops.attention.problem import Problem

# Each kernel first, followed by those that run what it cannot.
BACKENDS = {
    "cudnn": "cudnn,efficient,math",
    "flash": "flash,efficient,math",
    "efficient": "efficient,math",
    "math": "math",
}
MASKS = ("none", "padding", "none", "padding", "boolean", "bias", "learned")
# Of a tensor's largest element. bf16 has 8 bits and fp16 has 11, and backward rounds several times.
_TOLERANCES = {torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def draw(seed: int, longest: int) -> Problem:
    """Return a problem on the CPU with at most `longest` queries and keys."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    kind = MASKS[seed % len(MASKS)]
    dtype = rng.choice([torch.float32, torch.float16, torch.float16, torch.bfloat16, torch.bfloat16])
    batch, key_heads, group = (rng.randint(1, 2) for _ in range(3))
    heads, keys = key_heads * group, rng.randint(1, longest)
    queries = keys if rng.random() < 0.6 else rng.randint(1, longest)
    width = rng.choice([16, 20, 64, 64, 128])
    value_width = width if rng.random() < 0.8 else 32

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def chance(probability: float, *shape: int) -> Tensor:
        return torch.rand(shape, generator=generator) < probability

    mask = None
    if kind == "padding":
        mask = chance(rng.choice([0.1, 0.7]), batch, 1, 1, keys)
    elif kind != "none":
        shape = (rng.choice([1, batch]), rng.choice([1, heads]), queries, keys)
        mask = chance(0.7, *shape) & chance(0.8, *shape[:3], 1)  # some queries see no key
        if kind != "boolean":
            mask = normal(*shape).where(mask | (rng.random() < 0.3), -math.inf)
    documents = None, None
    if rng.random() < 0.3:
        ids = chance(4 / longest, batch, 1, 1, keys + queries).cumsum(-1)
        first = max(keys - queries, 0) if rng.random() < 0.7 else rng.randint(0, keys)
        documents = ids[..., first : first + queries].mT, ids[..., :keys]
    behind = rng.randint(-longest // 4, longest // 2) if rng.random() < 0.25 else None
    ahead = rng.choice([None, 0, 0, 0, keys - queries, rng.randint(-longest // 4, longest // 2)])
    return Problem(
        normal(batch, queries, heads, width).transpose(1, 2),
        normal(batch, key_heads, keys, width),
        normal(batch, key_heads, keys, value_width),
        mask,
        *documents,
        seed=seed,
        dropout=rng.choice([0.0, 0.0, 0.125]),  # cuDNN takes only sixteenths
        scale=1.1 / math.sqrt(width),
        behind=behind,
        ahead=ahead,
        mask_grad=kind == "learned",
    )


def _describe(p: Problem) -> str:
    mask = "no mask" if p.mask is None else f"mask {p.mask.dtype} {list(p.mask.shape)}"
    return (
        f"problem {p.seed} ({p.query.dtype}, q {list(p.query.shape)}, v {list(p.value.shape)}, {mask}, "
        f"mask_grad={p.mask_grad}, documents={p.key_documents is not None}, behind={p.behind}, "
        f"ahead={p.ahead}, dropout={p.dropout})"
    )


def _reference(p: Problem, grad: Tensor, kept: Tensor | float) -> tuple[dict[str, Tensor], Tensor]:
    """Return the output and the gradients, and the logsumexp. This shares no code with the ops."""
    leaves = {"dq": p.query, "dk": p.key, "dv": p.value} | ({"dmask": p.mask} if p.mask_grad else {})
    leaves = {name: tensor.double().requires_grad_() for name, tensor in leaves.items()}
    key, value = (
        leaves[name].repeat_interleave(p.query.shape[1] // p.key.shape[1], 1) for name in ("dk", "dv")
    )
    scores = leaves["dq"] @ key.mT * p.scale
    distance = torch.arange(p.key.shape[2]) - torch.arange(p.query.shape[2])[:, None]
    visible = distance >= (-math.inf if p.behind is None else -p.behind)
    visible &= distance <= (math.inf if p.ahead is None else p.ahead)
    if p.key_documents is not None:
        visible = visible & (p.query_documents == p.key_documents)
    if p.mask is not None and p.mask.dtype == torch.bool:
        visible = visible & p.mask
    elif p.mask is not None:
        scores = scores + leaves.get("dmask", p.mask)
    scores = scores.where(visible, -math.inf)
    sees_a_key = (scores > -math.inf).any(-1, keepdim=True)
    out = (scores.where(sees_a_key, 0).softmax(-1) * sees_a_key * kept) @ value
    grads = torch.autograd.grad(out, list(leaves.values()), grad.double())
    return {"out": out.detach(), **dict(zip(leaves, grads, strict=True))}, scores.detach().logsumexp(-1)


def _dropout_factors(p: Problem, tensors: list, options: tuple) -> Tensor:
    """Read the dropout mask out of the forward kernel: with one-hot values, its output is its weights."""
    keys, width = p.value.shape[2:]
    weights = []
    for start in range(0, keys, width):
        one_hot = torch.arange(keys)[:, None] == torch.arange(start, start + width)
        value = one_hot.expand_as(p.value).contiguous().to(tensors[2])
        weights.append(ATTENTION(*tensors[:2], value, *tensors[3:], *options)[0].cpu())
    return (torch.cat(weights, -1)[..., :keys] != 0) / (1 - p.dropout)


def compare(run: Run, p: Problem) -> None:
    """Run `p` forward and backward on `run.device`, and expect the reference's results."""
    generator = torch.Generator().manual_seed(-p.seed - 1)
    grad = torch.randn(*p.query.shape[:3], p.value.shape[3], generator=generator).to(p.query.dtype)
    # Seeds stay in host memory. Documents, which take other paths there, do so for two problems in three.
    on_device = 4 if p.seed % 3 else 6
    tensors = [x if x is None else x.to(run.device) for x in p[:on_device]] + list(p[on_device:6])
    tensors.append(torch.full(p.query.shape[:3], p.seed, dtype=torch.int32))
    options = (p.dropout, p.scale, p.behind, p.ahead, p.mask_grad, p.backends)
    expected, logsumexp = _reference(p, grad, _dropout_factors(p, tensors, options) if p.dropout else 1.0)
    _fill_free_memory_with_nan(run.device)
    saved = ATTENTION(*tensors, *options)
    _fill_free_memory_with_nan(run.device)
    grads = ATTENTION_BACKWARD(grad.to(run.device), *tensors, *saved, *options)
    actual = dict(zip(expected, (saved[0], *grads), strict=False))
    if p.mask is None or p.mask.dtype == torch.bool:
        # Ring attention merges blocks by this result, which is -inf for a query that sees no key.
        actual["logsumexp"] = ATTENTION(*tensors, *options, True)[1].nan_to_num(math.nan, math.inf, -10.0)
        expected["logsumexp"] = logsumexp.nan_to_num(neginf=-10.0)
    for name, wanted in expected.items():
        error = (actual[name].cpu().double() - wanted).abs().max() / wanted.abs().max().clamp(min=1)
        run.expect_small(f"{_describe(p)}: {name}", float(error), _TOLERANCES[p.query.dtype])


def _fill_free_memory_with_nan(device: torch.device) -> None:
    """Make a read of unwritten memory show. torch's allocator has one pool below 1 MiB and one above."""
    if device.type == "cuda":
        blocks = [torch.empty(size, device=device) for size in [2**16] * 32 + [2**23]]
        for block in blocks:
            block.view(torch.int32).fill_(-1)  # NaN in every floating-point dtype


def random_problems(run: Run, kernel: str, count: int, longest: int = 300) -> None:
    """`longest` should span several of a kernel's blocks, which have up to 128 queries."""
    with mock.patch.multiple(tiles, HOST_TILE_QUERIES=longest // 2, DEVICE_TILE_QUERIES=longest // 2):
        for seed in range(count):
            compare(run, draw(seed, longest)._replace(backends=BACKENDS[kernel]))


def checks(setup: Setup) -> Iterator[Check]:
    for kernel in BACKENDS if setup.ranks == 1 else ():
        # cuDNN builds a graph for each new shape, which takes up to half a second.
        count = 140 if kernel in ("flash", "efficient") else 70
        yield Check(
            f"{count} attention problems, {kernel} first",
            partial(random_problems, kernel=kernel, count=count),
        )
