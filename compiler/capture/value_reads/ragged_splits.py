"""Rows that are split by counts in a tensor, go through a layer for each part, and are joined again.

    torch.cat([expert(part) for expert, part in zip(experts, rows.split(counts.tolist()))])

No part has a shape that a trace could know, but their join has. So the counts and the parts are proxies
that only record what is done to them, and the join does it to all rows at once, by grouped matmuls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardfx.compiler.capture.constant_values import BRANCH
from shardfx.compiler.capture.overrides import autocast_operand
from shardfx.compiler.capture.value_reads.unread import Opaque, Unread
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ops.grouped import grouped_matmul

_ROWWISE = (functional.relu, functional.gelu, functional.silu, torch.relu, torch.tanh, torch.mul, torch.add)


@dataclass(frozen=True, eq=False)
class _Split:
    rows: Tensor
    counts: Sequence[Unread]


class _Part(Opaque):
    """One part of a split or, with a `function`, its result for such parts."""

    __slots__ = ("args", "function", "kwargs", "number", "split")

    def __init__(
        self, split: _Split, number: int, function: Any = None, args: Any = (), kwargs: Any = None
    ) -> None:
        super().__init__(split.counts[number].origin)
        self.split, self.number = split, number
        self.function, self.args, self.kwargs = function, args, kwargs or {}

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.cat:
            return _cat(*args, **kwargs or {})
        if not isinstance(first := args[0], _Part) or (
            func is not functional.linear and func not in _ROWWISE
        ):
            raise CompileError(BRANCH)
        return _Part(first.split, first.number, func, args, kwargs)

    def __mul__(self, other: Any) -> Any:
        return self.__torch_function__(torch.mul, (), (self, other))

    def __add__(self, other: Any) -> Any:
        return self.__torch_function__(torch.add, (), (self, other))


def _cat(parts: Sequence[Any], dim: int = 0) -> Tensor:
    first = next(part for part in parts if isinstance(part, _Part))
    split = first.split
    if dim != 0 or len(parts) != len(split.counts) or split.rows.dim() != 2:
        first.refuse()
    ends = torch.stack([count.value.view(()) for count in split.counts]).cumsum(0, dtype=torch.int32)

    def joined(each: Sequence[Any]) -> Any:
        """One value for all rows from one value for each part."""
        if (
            all(value is None or isinstance(value, int | float | str) for value in each)
            and len(set(each)) == 1
        ):
            return each[0]
        if not all(
            isinstance(part, _Part) and part.split is split and part.number == number
            for number, part in enumerate(each)
        ):
            first.refuse()
        if any((part.function, part.kwargs) != (each[0].function, each[0].kwargs) for part in each):
            first.refuse()
        function, columns = each[0].function, list(zip(*(part.args for part in each), strict=True))
        if function is functional.linear and not each[0].kwargs:
            return _linear(ends, joined(columns[0]), *columns[1:])
        return function(*map(joined, columns), **each[0].kwargs) if function else split.rows

    result: Tensor = joined(parts)
    for count in split.counts:
        count.used = True
    return result


def _linear(ends: Tensor, rows: Tensor, weights: Sequence[Tensor], biases: Sequence[Any] = ()) -> Tensor:
    result = grouped_matmul(autocast_operand(rows), autocast_operand(torch.stack(list(weights))).mT, ends)
    if all(bias is None for bias in biases):
        return result
    parts = (torch.arange(rows.shape[0], device=rows.device)[:, None] >= ends).sum(1)
    return result + autocast_operand(torch.stack(list(biases)))[parts]


def replacing_split(function: Callable[..., Any]) -> Callable[..., Any]:
    def split(rows: Tensor, *args: Any, **kwargs: Any) -> Any:
        counts, dim = (*args, *kwargs.values(), 0)[:2]
        if not isinstance(counts, list | tuple) or {*map(type, counts)} != {Unread}:
            return function(rows, *args, **kwargs)
        if dim != 0:
            counts[0].refuse()
        ragged_split = _Split(rows, counts)
        return tuple(_Part(ragged_split, number) for number in range(len(counts)))

    return split
