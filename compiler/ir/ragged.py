"""Exchanges of one tensor whose number of rows is known only at run time, as of those sent to experts.

An all-to-all has a second operand: a tensor on the host, with the number of rows that go to each member
and the number that come from each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from shardfx.compiler.ir.collectives import Collective, Exchange, SplitSizes, TensorSpec
from shardfx.compiler.ir.graph import TensorType
from shardfx.compiler.ir.layout import Shape


def expected_tensor_spec(
    collective: Collective, operand: Shape, result: TensorType, members: int
) -> TensorSpec:
    """Return the `TensorSpec` that plans assume for a ragged collective: evenly distributed rows."""
    if collective.kind != "all_to_all":
        return TensorSpec(result.shape, result.dtype)
    sent, received = (
        [(at + 1) * rows // members - at * rows // members for at in range(members)]
        for rows in (operand[0], result.shape[0])
    )
    return _with_counts(TensorSpec(result.shape, result.dtype), sent, received)


def with_real_rows(
    exchange: Exchange, operands: Sequence[torch.Tensor]
) -> tuple[Exchange, tuple[torch.Tensor]]:
    """The exchange of this one call, and its one operand."""
    (rows, *counts), (tensor_spec,) = operands, exchange.tensor_specs
    tensor_spec = (
        _with_counts(tensor_spec, *counts[0].tolist())
        if counts
        else replace(tensor_spec, shape=tuple(rows.shape))
    )
    return replace(exchange, tensor_specs=(tensor_spec,)), (rows,)


def _with_counts(tensor_spec: TensorSpec, sent: Sequence[int], received: Sequence[int]) -> TensorSpec:
    def cut(counts: Sequence[int]) -> SplitSizes:
        runs = itertools.pairwise(itertools.accumulate(counts, initial=0))
        return SplitSizes((1, sum(counts), math.prod(tensor_spec.shape[1:])), tuple((run,) for run in runs))

    return replace(
        tensor_spec, shape=(sum(received), *tensor_spec.shape[1:]), send=cut(sent), receive=cut(received)
    )
