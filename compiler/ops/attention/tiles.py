"""Run a problem as one call of a kernel where one takes it, and otherwise a tile of queries at a time.

A tile has only the keys that it can see, and a dense mask of its own. So the work follows the structure of
the mask, and the memory is linear in the sequence.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.ops.attention import cuda
from shardfx.compiler.ops.attention.backends import allowed_backends
from shardfx.compiler.ops.attention.kernels import CPU_FLASH, MATH, AttentionKernel
from shardfx.compiler.ops.attention.problem import Problem, cut

HOST_TILE_QUERIES, DEVICE_TILE_QUERIES = 512, 2048


class Tile(NamedTuple):
    queries: slice
    keys: slice
    problem: Problem
    kernel: AttentionKernel


def choose(p: Problem) -> AttentionKernel | None:
    if p.query.is_cuda:
        return cuda.choose(p)
    if not p.is_plain:
        return None
    fits = p.query.is_cpu and p.query.shape[-1] == p.value.shape[-1] and not (p.dropout or p.mask_grad)
    return CPU_FLASH if fits and _prefers_flash(p.backends) else MATH


@functools.cache
def _prefers_flash(backends: str | None) -> bool:
    on_cpu = (name for name in allowed_backends(backends) if name in ("flash", "math"))
    return next(on_cpu, "flash") == "flash"


def tiles(p: Problem) -> Iterator[Tile]:
    """Yield the tiles that cover the problem. Each query is in one tile, or in none if it sees no key."""
    queries, keys = p.reach(0, p.query.shape[2])
    crossed = p.behind is not None and p.ahead is not None and p.behind + p.ahead < 0
    if crossed or queries.start >= queries.stop or keys.start >= keys.stop or not p.query.numel():
        return
    part = p.part(queries, keys)
    if kernel := choose(part):
        yield Tile(queries, keys, part, kernel)
        return
    step = HOST_TILE_QUERIES if p.query.is_cpu else DEVICE_TILE_QUERIES
    for start in range(queries.start, queries.stop, step):
        rows, columns = p.reach(start, min(start + step, queries.stop))
        if queries.stop - queries.start > step:
            columns = _rounded_up(_within_documents(p, rows, columns), columns, step // 8)
        if columns.start < columns.stop:
            part = p.part(rows, columns).dense()
            yield Tile(rows, columns, part, choose(part) or MATH)


def _within_documents(p: Problem, queries: slice, keys: slice) -> slice:
    """Trim both ends of `keys` to the documents of `queries`, if the document ids are on the host."""
    if p.query_documents is None or p.key_documents is None or not p.key_documents.is_cpu:
        return keys
    asking, asked = cut(p.query_documents, queries, keys), p.key_documents[..., keys]
    near = (asked >= asking.amin(2, keepdim=True)) & (asked <= asking.amax(2, keepdim=True))
    positions = near.flatten(0, 2).any(0).nonzero()[:, 0] + keys.start
    return slice(int(positions[0]), int(positions[-1]) + 1) if len(positions) else slice(0, 0)


def _rounded_up(keys: slice, limits: slice, least_step: int) -> slice:
    """Widen `keys` within `limits` to one of a few lengths: four for each power of two.

    cuDNN builds and keeps a graph for each shape, so the data must not give it new shapes at every step.
    """
    length = keys.stop - keys.start
    step = max(least_step, 1 << max(length.bit_length() - 3, 0))
    length = min(-(-length // step) * step, limits.stop - limits.start)
    start = max(limits.start, keys.stop - length)
    return slice(start, start + length)


def _zeros(like: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    batch, heads, seq, _ = like.shape
    return like.new_zeros((batch, seq, heads, width), dtype=dtype).transpose(1, 2)


def _marked(p: Problem, logsumexp: Tensor) -> Tensor:
    """Set `logsumexp` to -inf for queries that see no key. Kernels return inf or a finite number there."""
    unseeing = logsumexp == math.inf
    if p.mask is not None and p.is_plain:
        visible, first = p.mask.max(-1)
        unseeing |= (
            ~visible | (first > torch.arange(p.lengths[0], device=first.device)) if p.causal else ~visible
        )
    return logsumexp.masked_fill(unseeing, -math.inf)


def forward(p: Problem, partial: bool = False) -> tuple[Tensor, Tensor]:
    if not partial and p.is_one_tile and (kernel := choose(p)):
        return kernel.forward(p)
    results = None

    def blank() -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(p.query.dtype, torch.float32)
        logsumexp = p.query.new_full(p.query.shape[:3], -math.inf if partial else 0.0, dtype=wide)
        return _zeros(p.query, p.value.shape[-1], p.query.dtype), logsumexp

    for tile in tiles(p):
        out, logsumexp = tile.kernel.forward(tile.problem)
        logsumexp = _marked(tile.problem, logsumexp) if partial else logsumexp
        if tile.problem.lengths[0] == p.lengths[0]:
            return out, logsumexp
        results = results or blank()
        results[0][:, :, tile.queries], results[1][:, :, tile.queries] = out, logsumexp
    return results or blank()


def backward(p: Problem, grad: Tensor, out: Tensor, logsumexp: Tensor) -> tuple[Any, ...]:
    """The gradients of query, key, value and mask, in their dtypes or wider ones."""
    if p.is_one_tile and (kernel := choose(p)):
        return kernel.backward(p, grad, out, logsumexp)
    totals = None

    def blank() -> tuple[Any, ...]:
        wide = logsumexp.dtype
        mask = torch.zeros_like(p.mask, dtype=wide) if p.mask_grad and p.mask is not None else None
        return *(_zeros(x, x.shape[-1], wide) for x in (p.query, p.key, p.value)), mask

    for tile in tiles(p):
        if tile.problem.lengths == p.lengths:
            return tile.kernel.backward(tile.problem, grad, out, logsumexp)
        saved = (x[:, :, tile.queries] for x in (grad, out, logsumexp))
        *grads, scores = tile.kernel.backward(tile.problem, *saved)
        totals = totals or blank()
        for total, part, rows in zip(totals, grads, (tile.queries, tile.keys, tile.keys), strict=False):
            total[:, :, rows].add_(part)
        if p.mask_grad:
            total = cut(totals[3], tile.queries, tile.keys)
            total.add_(scores.sum_to_size(total.shape))
    return totals or blank()
