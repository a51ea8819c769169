"""Collectives between data shards that the model calls itself. The `per_rank` pass lowers them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import Tensor

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.library import define


def _needs_ranks(*args: Any) -> NoReturn:
    raise CompileError(
        "this reads the result of a collective, which is not known while tracing. Keep it in a tensor."
    )


def _reduced_type(x: Tensor, reduction: str, axes: Sequence[str]) -> Tensor:
    return x.new_empty(x.shape)


def _gathered_type(x: Tensor, count: int, axes: Sequence[str]) -> Tensor:
    return x.new_empty((count, *x.shape))


ALL_REDUCE = define("all_reduce(Tensor x, str reduction, str[] axes) -> Tensor", _needs_ranks, _reduced_type)
# Stacks the tensors of the `count` ranks along `axes` in a new first dim.
ALL_GATHER = define("all_gather(Tensor x, int count, str[] axes) -> Tensor", _needs_ranks, _gathered_type)
