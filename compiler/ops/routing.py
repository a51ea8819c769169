"""Ops that take tokens to their experts and back.

Each token has `k` routes, and route `r` belongs to token `r // k`. Between `dispatch` and `combine` there is
a row for each route, sorted by expert. Each rank sorts its own routes, so such rows have no order that all
ranks share: `passes/experts/` proves that no result depends on one.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from shardfx.compiler.ir.library import define


def _sort_routes(ids: Tensor, experts: int, own: Tensor | None) -> tuple[Tensor, ...]:
    # The row of an id past the last expert was never computed, so any value will do for it.
    ids = ids.clamp(max=experts - 1).int()
    if own is not None:
        experts, ids = own.shape[0], ids - own[:1].int()
        ids = torch.where(ids < 0, experts, ids.clamp(max=experts))
    groups, order = ids.sort(stable=True)
    slots = torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=ids.device))
    numbers = torch.arange(experts, dtype=torch.int32, device=ids.device)
    return order, slots, groups, torch.searchsorted(groups, numbers, right=True, out_int32=True)


def _sorted_type(ids: Tensor, experts: int, own: Tensor | None) -> tuple[Tensor, ...]:
    ends = ids.new_empty(experts if own is None else own.shape[0], dtype=torch.int32)
    return *(ids.new_empty(ids.shape, dtype=dtype) for dtype in (torch.int64, torch.int64, torch.int32)), ends


# Gives the route of each row, the row of each route, the expert of each row, and where each expert's rows
# end. With `own`, a run of experts, they are counted from its first, and all other routes come last.
SORT_ROUTES = define(
    "sort_routes(Tensor ids, int experts, Tensor? own) -> (Tensor, Tensor, Tensor, Tensor)",
    _sort_routes,
    _sorted_type,
)


def dispatch(tokens: Tensor, order: Tensor, k: int) -> Tensor:
    return tokens.index_select(0, order if k == 1 else order // k)


def combine(rows: Tensor, slots: Tensor, ends: Tensor | None, k: int, dtype: torch.dtype) -> Tensor:
    """The sum of each token's rows. With `ends`, rows past the last expert's count as zeros."""
    routes = rows.index_select(0, slots)
    if ends is not None:
        # Not a product: those rows were never written, and may hold NaN.
        routes.masked_fill_((slots >= ends[-1]).reshape(-1, *[1] * (rows.dim() - 1)), 0)
    return routes.to(dtype) if k == 1 else routes.unflatten(0, (-1, k)).sum(1, dtype=dtype)


def expert_rows(table: Tensor, groups: Tensor) -> Tensor:
    """For each row, its expert's entry of a table such as the biases."""
    return table.index_select(0, groups.clamp(max=table.shape[0] - 1))


def _expert_sums(rows: Tensor, groups: Tensor, ends: Tensor) -> Tensor:
    count, flat = ends.shape[0], rows.reshape(rows.shape[0], rows.shape[1:].numel())
    sums: Tensor = torch.ops.aten.embedding_dense_backward(flat, groups, count + 1, count, False)
    return sums[:count].reshape(count, *rows.shape[1:])


def _sums_type(rows: Tensor, groups: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty((ends.shape[0], *rows.shape[1:]))


DISPATCH = define("dispatch(Tensor tokens, Tensor order, int k) -> Tensor", dispatch, dispatch)
COMBINE = define(
    "combine(Tensor rows, Tensor slots, Tensor? ends, int k, ScalarType dtype) -> Tensor", combine, combine
)
EXPERT_ROWS = define("expert_rows(Tensor table, Tensor groups) -> Tensor", expert_rows, expert_rows)
EXPERT_SUMS = define(
    "expert_sums(Tensor rows, Tensor groups, Tensor ends) -> Tensor", _expert_sums, _sums_type
)
ROUTING_OPS = (SORT_ROUTES, DISPATCH, COMBINE, EXPERT_ROWS, EXPERT_SUMS)


def count_routes(ends: Tensor) -> Tensor:
    return ends.diff(prepend=ends.new_zeros(1))[None]


def _sort_arrivals(
    order: Tensor, ends: Tensor, arriving: Tensor, shard_sizes: Sequence[int], expected: int
) -> tuple[Tensor, ...]:
    ranks, experts = arriving.shape
    counts = torch.cat([ends, arriving.sum(1, dtype=ends.dtype)]).tolist()  # the one wait for the device
    bounds, received = [0, *counts[: -ranks - 1], order.shape[0]], counts[-ranks:]
    cuts = [bounds[at] for at in itertools.accumulate(shard_sizes, initial=0)]
    sent = [stop - start for start, stop in itertools.pairwise(cuts)]
    ids = torch.arange(experts, device=ends.device).repeat(ranks)
    ids = ids.repeat_interleave(arriving.flatten(), output_size=sum(received))
    sizes = (torch.tensor(splits, device="cpu") for splits in ([sent, received], [received, sent]))
    return *_sort_routes(ids, experts, None), *sizes


def _arrivals_type(
    order: Tensor, ends: Tensor, arriving: Tensor, shard_sizes: Sequence[int], expected: int
) -> tuple[Tensor, ...]:
    sizes = (torch.empty((2, len(shard_sizes)), dtype=torch.int64, device="cpu") for _ in range(2))
    return *_sorted_type(order.new_empty(expected), arriving.shape[1], None), *sizes


COUNT_ROUTES = define("count_routes(Tensor ends) -> Tensor", count_routes, count_routes)
# For an all-to-all. `order` and `ends` are of this rank's own routes, `arriving` has the number that each
# rank sends to each of this one's experts, and `shard_sizes` the number of experts on each rank. Gives what
# `sort_routes` would for the rows that arrive, and on the host, how many rows go to and come from each rank,
# on the way out and on the way back.
SORT_ARRIVALS = define(
    "sort_arrivals(Tensor order, Tensor ends, Tensor arriving, int[] shares, int expected)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _sort_arrivals,
    _arrivals_type,
)
