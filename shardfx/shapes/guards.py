"""The input shapes that one compiled program serves."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Mapping
from typing import NamedTuple

from shardfx.compiler.capture import Call
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.sizes import Bindings, Formula, SizeConstraints, decide, hint, same, symbols


class Dim(NamedTuple):
    input: str
    number: int

    def __str__(self) -> str:
        return f"dim {self.number} of {self.input}"


# The size of every dim of a call's inputs. Where ranks pass their own rows, it is the count of each split.
Lengths = Mapping[Dim, int | tuple[int, ...]]


def lengths_of(call: Call, samples: Mapping[Dim, tuple[int, ...]]) -> Lengths:
    return {
        Dim(name, dim): samples.get(Dim(name, dim), size)
        for name, tensor in sorted(call.tensors.items())
        for dim, size in enumerate(tensor.shape)
    }


class ShapeGuards:
    """The conditions on the input sizes of one program. Compile for `shapes` and `rows`, then `close`."""

    def __init__(self, lengths: Lengths, shared_symbols: Mapping[Dim, Dim]) -> None:
        """`shared_symbols` maps each dim that varies to the dim whose symbolic size it shares."""
        self.lengths, self.guards = lengths, SizeConstraints()
        # Dims of 0 and 1 have meanings of their own, as in broadcasting.
        self.shared_symbols = {
            dim: symbol_dim for dim, symbol_dim in shared_symbols.items() if _total(lengths[dim]) > 1
        }
        self._fixed = {dim: length for dim, length in lengths.items() if dim not in self.shared_symbols}
        self._conditions: list[tuple[Formula, bool]] = []
        varying = {
            symbol_dim: self._vary(symbol_dim) for symbol_dim in dict.fromkeys(self.shared_symbols.values())
        }
        self.shapes: dict[str, Shape] = {}
        self.rows: dict[str, tuple[int, ...]] = {}
        for dim, length in lengths.items():
            length = varying[self.shared_symbols[dim]] if dim in self.shared_symbols else length
            self.shapes[dim.input] = (*self.shapes.get(dim.input, ()), _total(length))
            if isinstance(length, tuple):
                self.rows[dim.input] = length

    def _vary(self, dim: Dim) -> int | tuple[int, ...]:
        length = self.lengths[dim]
        *inner, total = (self.guards.symbol(*named) for named in _named(dim, length).items())
        decide(operator.gt, total, 1)
        if not isinstance(length, tuple):
            return total
        # The symbols are where each split's rows end, so that the global batch is one symbol and not a sum.
        ends = {hint(end): end for end in (*inner, total, 0)}
        for end in inner:
            same(end, ends[hint(end)])  # a split without rows must have none in every call
        cuts = itertools.pairwise(ends[hint(end)] for end in (0, *inner, total))
        return tuple(stop - start if stop > start else 0 for start, stop in cuts)

    def close(self) -> None:
        """Freeze the conditions. Drawing a plan may record more, which the program does not need."""
        self._conditions = list(self.guards.conditions.items())

    def bind(self, lengths: Lengths) -> Bindings | None:
        """Return the values of the symbols, or None if the program does not serve these lengths."""
        if not self._fixed.items() <= lengths.items():
            return None
        if any(lengths[dim] != lengths[symbol_dim] for dim, symbol_dim in self.shared_symbols.items()):
            return None
        bindings = self._values(lengths)
        return bindings if self.holds(bindings) else None

    def holds(self, bindings: Bindings) -> bool:
        return self._broken(bindings) is None

    def _values(self, lengths: Lengths) -> dict[str, int]:
        bindings: dict[str, int] = {}
        for symbol_dim in set(self.shared_symbols.values()):
            bindings |= _named(symbol_dim, lengths[symbol_dim])
        return bindings

    def _broken(self, bindings: Bindings) -> Formula | None:
        """Return the first guard that fails. Later guards may assume it, such as a nonzero divisor."""
        return next(
            (condition for condition, outcome in self._conditions if condition.value(bindings) != outcome),
            None,
        )

    def misses(self, lengths: Lengths) -> list[Dim]:
        """Return the dims whose `lengths` the program was not compiled for."""
        dims = [dim for dim, length in self._fixed.items() if lengths.get(dim, length) != length]
        if dims or lengths.keys() != self.lengths.keys():
            return dims
        dims = [dim for dim, symbol_dim in self.shared_symbols.items() if lengths[dim] != lengths[symbol_dim]]
        return dims or self._dims({symbol.name for symbol in symbols(self._broken(self._values(lengths)))})

    def pinned(self) -> dict[Dim, str]:
        """Return the dims that the trace specialized to one size, each with the line that did so."""
        return {dim: place for name, place in self.guards.pinned.items() for dim in self._dims({name})}

    def _dims(self, names: set[str]) -> list[Dim]:
        shared_symbols = self.shared_symbols.items()
        return [
            dim
            for dim, symbol_dim in shared_symbols
            if not names.isdisjoint(_named(symbol_dim, self.lengths[symbol_dim]))
        ]


def _total(length: int | tuple[int, ...]) -> int:
    return sum(length) if isinstance(length, tuple) else length


def _named(dim: Dim, length: int | tuple[int, ...]) -> dict[str, int]:
    """Return the symbols of a dim with their values. The last symbol is the dim's size."""
    name = f"{dim.input}[{dim.number}]"
    if not isinstance(length, tuple):
        return {name: length}
    *inner, total = itertools.accumulate(length)
    return {f"{name}.end{index}": end for index, end in enumerate(inner)} | {name: total}
