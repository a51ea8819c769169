"""Tracks which dims of a call's inputs vary. A dim counts as varying once its size has changed.

All ranks compile together, and only compiles are remembered, so their histories are the same.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping

from shardfx.shapes.guards import Dim, Lengths, ShapeGuards

# One short or odd length may be all that a model cannot take as a symbol.
_TRIES = 2


class History:
    """The sizes that were compiled for, in the calls that have one mode and the same input names."""

    def __init__(self, first: Lengths) -> None:
        self._first = first
        self._varying: set[Dim] = set()
        # For each dim, the first dim that has always had the same size, as `input_ids` has for `labels`.
        self._shared_symbols: dict[Dim, Dim] = {}
        self._refusals: dict[Dim, dict[Hashable, str]] = {}  # the reason at each length
        self.add(first)

    def _updated_with(self, lengths: Lengths) -> tuple[set[Dim], dict[Dim, Dim]]:
        groups: dict[Hashable, Dim] = {}
        shared_symbols = {
            dim: groups.setdefault((self._shared_symbols.get(dim), size), dim)
            for dim, size in lengths.items()
        }
        changed = {dim for dim, size in lengths.items() if size != self._first[dim]}
        return self._varying | changed, shared_symbols

    def shape_guards(self, lengths: Lengths) -> ShapeGuards:
        """Return the shapes to compile for, some of them symbolic, for a call with these lengths."""
        varying, shared_symbols = self._updated_with(lengths)
        refused = {shared_symbols[dim] for dim, reasons in self._refusals.items() if len(reasons) >= _TRIES}
        symbolic = {
            dim: first for dim, first in shared_symbols.items() if dim in varying and first not in refused
        }
        return ShapeGuards(lengths, symbolic)

    def add(self, lengths: Lengths, refused: Mapping[Dim, str] | None = None) -> None:
        """Record a compile, and why it could not let some dims vary."""
        self._varying, self._shared_symbols = self._updated_with(lengths)
        for dim, reason in (refused or {}).items():
            self._refusals.setdefault(dim, {})[lengths[dim]] = reason

    def refusal(self, dim: Dim) -> str | None:
        """Return why each size of `dim` needs a program of its own, or None if it does not."""
        reasons = list(self._refusals.get(dim, {}).values())
        return reasons[-1] if len(reasons) >= _TRIES else None
