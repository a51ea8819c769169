"""Pipeline schedules as data: for each rank, the order of its forward and backward steps.

A step is `F` (forward), `B` (backward) or `W`. Where there are `W` steps, `B` computes only what the
previous stage waits for, and `W` the weight gradients. Timelines below show microbatch numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import cast

from shardfx.compiler.ir.schedule import Action, ActionKind


@dataclass(frozen=True)
class Schedule:
    actions: tuple[tuple[Action, ...], ...]  # by rank
    owners: tuple[int, ...]  # the rank of each stage

    @property
    def splits_backward(self) -> bool:
        return any(action.kind == "W" for action in self.actions[0])

    @property
    def forwards_first(self) -> bool:
        """Whether no rank has a forward after a backward."""
        pairs = (pair for actions in self.actions for pair in itertools.pairwise(actions))
        return all(one.kind == "F" or other.kind != "F" for one, other in pairs)

    def start_times(self, durations: Mapping[str, float]) -> dict[Action, float]:
        """When each action starts if transfers are free and its kind alone decides how long it takes."""
        starts: dict[Action, float] = {}
        ends: dict[Action | None, float] = {None: 0.0}
        clocks, done = [0.0] * len(self.actions), [0] * len(self.actions)
        while len(starts) < sum(map(len, self.actions)):
            before = len(starts)
            for rank, actions in enumerate(self.actions):
                while done[rank] < len(actions) and self._awaited(actions[done[rank]]) in ends:
                    action = actions[done[rank]]
                    starts[action] = max(clocks[rank], ends[self._awaited(action)])
                    clocks[rank] = ends[action] = starts[action] + durations[action.kind]
                    done[rank] += 1
            assert len(starts) > before, "the schedule waits for itself"
        return starts

    def _awaited(self, action: Action) -> Action | None:
        kind, stage, microbatch = action
        if kind == "F":
            return Action("F", stage - 1, microbatch) if stage else None
        if kind == "W":
            return Action("B", stage, microbatch)
        last = stage == len(self.owners) - 1
        return Action("F", stage, microbatch) if last else Action("B", stage + 1, microbatch)


def stage_owners(name: str, ranks: int, chunks: int) -> tuple[int, ...]:
    if name == "zbv":
        return (*range(ranks), *reversed(range(ranks)))
    return tuple(range(ranks)) * chunks


def make_schedule(name: str, ranks: int, chunks: int, microbatches: int) -> Schedule:
    # Some patterns need more microbatches than there are. Leaving steps out of a valid order keeps it valid.
    orders = (_ORDERS[name](rank, ranks, chunks, microbatches) for rank in range(ranks))
    actions = tuple(tuple(step for step in order if step.microbatch < microbatches) for order in orders)
    return Schedule(actions, stage_owners(name, ranks, chunks))


def _alternate(forwards: list[Action], ahead: int, backwards: list[Action]) -> Iterator[Action]:
    yield from forwards[:ahead]
    for pair in itertools.zip_longest(forwards[ahead:], backwards):
        yield from filter(None, pair)


def _steps(kind: ActionKind, stage: int, count: int) -> list[Action]:
    return [Action(kind, stage, microbatch) for microbatch in range(count)]


def _gpipe(rank: int, ranks: int, chunks: int, count: int) -> Iterator[Action]:
    """
    F0 F1 F2 .. .. B0 B1 B2
    .. F0 F1 F2 B0 B1 B2 ..
    """
    return _alternate(_steps("F", rank, count), count, _steps("B", rank, count))


def _one_f_one_b(rank: int, ranks: int, chunks: int, count: int) -> Iterator[Action]:
    """
    F0 F1 .. B0 F2 B1 .. B2
    .. F0 B0 F1 B1 F2 B2 ..
    """
    return _alternate(_steps("F", rank, count), ranks - 1 - rank, _steps("B", rank, count))


def _interleaved(rank: int, ranks: int, chunks: int, count: int) -> Iterator[Action]:
    """1F1B in which a rank takes `ranks` microbatches through one of its stages, then through the next."""
    stages = range(rank, ranks * chunks, ranks)

    def rounds(kind: ActionKind, order: list[int]) -> list[Action]:
        firsts = range(0, count, ranks)
        return [Action(kind, stage, first + at) for first in firsts for stage in order for at in range(ranks)]

    ahead = 2 * (ranks - 1 - rank) + (chunks - 1) * ranks
    return _alternate(rounds("F", list(stages)), ahead, rounds("B", list(reversed(stages))))


def _zero_bubble(rank: int, ranks: int, chunks: int, count: int) -> Iterator[Action]:
    """ZB-H1: 1F1B in which rank r puts off each W by r microbatches, to fill the wait at the end.

    F0 F1 .. B0 W0 F2 B1 W1 B2 W2
    .. F0 B0 F1 B1 W0 F2 B2 W1 W2
    """
    weights = iter(_steps("W", rank, count))
    for action in _one_f_one_b(rank, ranks, chunks, count):
        yield action
        if action.kind == "B" and action.microbatch >= rank:
            yield next(weights)
    yield from weights


def _zbv(rank: int, ranks: int, chunks: int, count: int) -> Iterator[Action]:
    """ZB-V: stages run down the ranks and back up, so that rank 0 has the first and the last.

    In the pattern, capitals are steps of the rank's later stage, and small letters of its earlier one.
    """
    count, rest = max(count, 2 * ranks - 1), ranks - rank
    pattern = "f" * (2 * rest - 1) + "Ff" * rank + "FBW" * rest
    pattern += "fbwFBW" * (count - (2 * rest - 1) - rank) + "bwFBW" * (rest - 1)
    pattern += "bB" * rank + "bw" * rest + "W" * rank + "w" * rank
    counters = {letter: itertools.count() for letter in "fbwFBW"}
    for letter in pattern:
        stage = 2 * ranks - 1 - rank if letter.isupper() else rank
        yield Action(cast(ActionKind, letter.upper()), stage, next(counters[letter]))


_ORDERS: dict[str, Callable[[int, int, int, int], Iterator[Action]]] = {
    "gpipe": _gpipe,
    "1f1b": _one_f_one_b,
    "interleaved": _interleaved,
    "zero_bubble": _zero_bubble,
    "zbv": _zbv,
}
