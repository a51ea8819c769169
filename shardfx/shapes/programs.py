"""The compiled steps of one model: which of them serves a call, which to drop, and when to warn."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from shardfx.compiler.capture import Signature
from shardfx.compiler.errors import warn
from shardfx.compiler.ir.sizes import Bindings
from shardfx.compiler.ir.trace import Mode
from shardfx.shapes.domain import Dim, Domain, Lengths
from shardfx.shapes.history import History

LIMIT_BYTES = 256 * 2**20
# A layer that is unfrozen once is no reason to warn. Nor are the few programs that a model needs for one row,
# for fewer rows than ranks, or on either side of a window.
_COMPILES_BEFORE_WARNING, _SHAPES_BEFORE_WARNING = 4, 16

Step = TypeVar("Step")


@dataclass(eq=False)
class Entry(Generic[Step]):
    step: Step
    mode: Mode
    signature: Signature  # without the inputs' shapes
    domain: Domain
    nbytes: int
    serial: int = 0  # the same on all ranks, which compile together
    used: int = 0


class Programs(Generic[Step]):
    def __init__(self) -> None:
        self._entries: dict[Signature, list[Entry[Step]]] = {}
        self._histories: dict[Hashable, History] = {}
        self._latest: dict[Mode, Entry[Step]] = {}
        self._clock = itertools.count(1)
        self.compiles: Counter[Mode] = Counter()
        self._lasting: Counter[Mode] = Counter()  # those for a reason that may well come again
        self._warned = False

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entries in self._entries.values() for entry in entries)

    def serving(self, found: Signature, lengths: Lengths) -> dict[int, tuple[Entry[Step], Bindings]]:
        """By serial, and so with the programs for fixed sizes before those that came to replace them."""
        bound = ((entry, entry.domain.bind(lengths)) for entry in self._entries.get(found, ()))
        return {entry.serial: (entry, sizes) for entry, sizes in bound if sizes is not None}

    def use(self, entry: Entry[Step]) -> Step:
        entry.used = next(self._clock)
        return entry.step

    def history(self, mode: Mode, lengths: Lengths) -> History:
        return self._histories.get((mode, *lengths)) or History(lengths)

    def add(self, entry: Entry[Step], refused: Mapping[Dim, str]) -> None:
        """Keep a new step, and drop those that were used longest ago to make room for it."""
        lengths = entry.domain.lengths
        self._histories.setdefault((entry.mode, *lengths), History(lengths)).add(lengths, refused)
        self.compiles[entry.mode] += 1
        entry.serial, self._latest[entry.mode] = self.compiles.total(), entry
        self._entries.setdefault(entry.signature, []).append(entry)
        self.use(entry)
        # A loop that takes turns to train and evaluate needs both, however large they are.
        spare = [it for each in self._entries.values() for it in each if it not in self._latest.values()]
        for old in sorted(spare, key=lambda it: it.used):
            if self.nbytes > LIMIT_BYTES:
                self._entries[old.signature].remove(old)
                if not self._entries[old.signature]:
                    del self._entries[old.signature]

    def warn_if_repeated(self, mode: Mode, found: Signature, lengths: Lengths, changes: list[str]) -> None:
        """Before a compile: say once what keeps causing them. `changes` are those to Python state."""
        before, history = self._latest.get(mode), self.history(mode, lengths)
        if before is None or self._warned:
            return
        causes = found.changes(before.signature) + changes
        lasting, advice = bool(causes), "Keep values that change at every step in tensors."
        if not causes:
            advice = "Pad the inputs to a few sizes, as with `pad PATTERN VALUE multiple=64` in the spec."
            for dim in before.domain.misses(lengths):
                causes.append(f"{dim} is {lengths[dim]}, after {before.domain.lengths[dim]}")
                if not lasting and (refusal := history.refusal(dim)):
                    lasting, advice = True, f"Each size of it needs a program, because {refusal}\n{advice}"
        self._lasting[mode] += lasting
        count = self.compiles[mode] + 1
        if 1 + self._lasting[mode] >= _COMPILES_BEFORE_WARNING or count >= _SHAPES_BEFORE_WARNING:
            self._warned = True
            cause = "; ".join(causes[:5]) or "another rank needs it, or its program had been dropped"
            message = f"shardfx is compiling this model's call again ({count} times so far), now because"
            warn(f"{message} {cause}. {advice}")
