"""Spread a split through the graph along the factors that rules name.

A split flows from a value to every user that can take it. It flows back into the op that made a value
only if that costs nothing: when all users want it, so that nobody has to gather it again.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from shardfx.compiler.ir.graph import info, shape, tensor_type
from shardfx.compiler.ir.layout import Split, chunk
from shardfx.compiler.ir.queries import Dependencies, leads_out
from shardfx.compiler.ir.sizes import hint
from shardfx.compiler.rules.rule import FactorSplit, Places
from shardfx.passes.sharding.propagate.state import Op, PropagationState

_MAX_TRIALS = 12


class Offer(NamedTuple):
    """A split of one of `op`'s tensors, and where it came from."""

    op: Op
    places: Places  # of that tensor in `op`'s rule
    value: fx.Node
    dim: int
    split: Split
    forward: bool
    sender: tuple[Offer, Places] | None  # the offer that the neighbouring op took, and the tensor there


@dataclass
class Spread:
    """One spreading of splits, which can be scored and undone."""

    state: PropagationState
    dependencies: Dependencies
    insistent: Callable[[fx.Node], bool] | None = None  # the makers to enter even if other users disagree
    blocked: list[Offer] = field(default_factory=list)
    taken: list[tuple[Op, FactorSplit, tuple[FactorSplit, ...]]] = field(default_factory=list)
    _queue: list[tuple[int, bool, int, int, Offer]] = field(default_factory=list)
    _ticket: itertools.count[int] = field(default_factory=itertools.count)

    def to_users(
        self, value: fx.Node, dim: int, split: Split, sender: tuple[Offer, Places] | None = None
    ) -> Spread:
        for op, index in self.state.users[value]:
            if sender is None or op is not sender[0].op:
                self._push(Offer(op, op.rule.operands[index], value, dim, split, True, sender), index)
        return self

    def to_maker(
        self, value: fx.Node, dim: int, split: Split, sender: tuple[Offer, Places] | None = None
    ) -> Spread:
        if value in self.state.makers:
            op, index = self.state.makers[value]
            self._push(Offer(op, op.rule.results[index], value, dim, split, False, sender), len(op.operands))
        return self

    def _push(self, offer: Offer, index: int) -> None:
        # In graph order, so an op hears from all its operands before it chooses. It prefers the first,
        # and an activation to a mask: attention scores are then split by query, not by key.
        minor = offer.value not in self.dependencies.params
        heapq.heappush(self._queue, (offer.op.index, minor, index, next(self._ticket), offer))

    def run(self) -> Spread:
        while self._queue:
            offer = heapq.heappop(self._queue)[-1]
            op, before = offer.op, offer.op.factor_splits
            factor_split = op.rule.factor_split(offer.places, offer.dim, offer.split)
            if factor_split in before:
                continue
            if (
                factor_split
                and (offer.forward or self._may_enter(op, factor_split))
                and self.state.admit(op, factor_split)
            ):
                self.taken.append((op, factor_split, before))
                self._pass_on(offer, factor_split)
            elif offer.forward:
                self.blocked.append(offer)
        return self

    def _pass_on(self, offer: Offer, factor_split: FactorSplit) -> None:
        op = offer.op
        # A constant has no layout of its own: passing one on would tie its unrelated users together.
        if op.node in self.dependencies.params or op.node in self.dependencies.inputs:
            for index, value in op.results.items():
                if found := factor_split.on(op.rule.results[index]):
                    self.to_users(value, *found, (offer, op.rule.results[index]))
        for value, places in zip(op.operands, op.rule.operands, strict=True):
            if not (offer.forward and value is offer.value) and (found := factor_split.on(places)):
                self.to_maker(value, *found, (offer, places))

    def _may_enter(self, op: Op, factor_split: FactorSplit) -> bool:
        if self.insistent and self.insistent(op.node):
            return True
        # Users in the other phase are not asked: a gradient follows its forward value.
        phase = info(op.node).phase
        return all(
            found in self.state.wanted(user, position) or _will_follow(user, position, found)
            for index, value in op.results.items()
            if (found := factor_split.on(op.rule.results[index]))
            for user, position in self.state.users[value]
            if info(user.node).phase == phase
        )

    def undo(self) -> None:
        for op, _, before in reversed(self.taken):
            op.factor_splits = before

    def score(self, split: Split) -> tuple[bool, float]:
        """Lower is better: nothing to gather and little to reduce on the busiest rank, or a long reach."""
        if self.blocked:
            return True, -len(self.taken)
        sums = [
            (any(map(self.dependencies.is_weight, op.operands)), hint(tensor_type(value).nbytes))
            for op, factor_split, _ in self.taken
            for index, value in op.results.items()
            if factor_split.factor not in op.rule.results[index]
        ]
        # The other weights that a split reaches are split anyway, so their sums must not count against it.
        reduced_bytes = max((size for by_weight, size in sums if by_weight), default=0)
        reduced_bytes += sum(size for by_weight, size in sums if not by_weight)
        return False, (1 + reduced_bytes) * max(split.shares) / split.size

    def repairs(self) -> list[Split]:
        """Other splits of the seed's dim that would get past an op which factors that dim differently."""
        found = []
        for offer in self.blocked:
            if offer.op.rule.factor_split(offer.places, offer.dim, offer.split):
                continue
            # A dim with no other factor, like the 3 of a qkv on three ranks, was cut from one that has.
            while not (others := self._other_factors(offer)) and offer.sender:
                offer = offer.sender[0]
            found += [_at_seed(offer, split) for split in others]
        return [split for split in found if split]

    def _other_factors(self, offer: Offer) -> list[Split]:
        found = []
        for name, place in sorted(offer.places.items(), key=lambda item: -item[1].stride):
            splits = chunk(self.state.mesh, offer.split.axes, offer.op.rule.sizes[name])
            if place.dim == offer.dim and len(splits) == 1:
                found.append(splits[0].restrided(splits[0].stride * place.stride))
        return [split for split in found if split != offer.split]


def _will_follow(user: Op, position: int, entry: tuple[int, Split]) -> bool:
    """Whether `user` ends a parameter's gradient, like the sum for a bias, and can take the split."""
    fits = user.rule.factor_split(user.rule.operands[position], *entry) is not None
    return fits and not any(map(user.uses, entry[1].axes)) and leads_out(user.node)


def _at_seed(offer: Offer, split: Split) -> Split | None:
    """Carry `split`, of the offer's dim, back along the path that the offer came."""
    while offer.sender:
        earlier, places = offer.sender
        factor_split = earlier.op.rule.factor_split(places, offer.dim, split)
        found = factor_split and factor_split.on(earlier.places)
        if not found or found[0] != earlier.dim:
            return None
        offer, split = earlier, found[1]
    return split


def spread_best(
    state: PropagationState, dependencies: Dependencies, param: fx.Node, dim: int, split: Split
) -> Spread:
    """Spread the split of a parameter's dim, or the refactoring of it that suits the model best.

    Halving a fused qkv dim would give one rank q and half of k. The op that cuts it in three proposes
    `3 x (width on tp)` instead, and the view into heads may then propose `3 x (heads on tp) x 64`.
    """
    candidates, scores = [split], []
    for candidate in candidates:
        spread = Spread(state, dependencies).to_users(param, dim, candidate).run()
        for repair in spread.repairs():
            if repair not in candidates and len(candidates) < _MAX_TRIALS:
                candidates.append(repair)
        if len(candidates) == 1:
            return spread
        scores.append(spread.score(candidate))
        spread.undo()
    best = candidates[scores.index(min(scores))]
    return Spread(state, dependencies).to_users(param, dim, best).run()


def resume_after_fallbacks(spread: Spread) -> None:
    """Split again after an op without a rule, guessing that a dim which kept its size kept its meaning."""
    for offer in spread.blocked:  # grows while this runs
        size = shape(offer.value)[offer.dim]
        for value in () if offer.op.has_rule else offer.op.results.values():
            if shape(value)[offer.dim : offer.dim + 1] == (size,):
                spread.to_users(value, offer.dim, offer.split).run()
