"""Propagate a split through the graph along the factors that rules name.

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
from shardfx.compiler.ir.layout import DimSplit, Split, chunk
from shardfx.compiler.ir.queries import Dependencies, leads_out
from shardfx.compiler.ir.rule import FactorSplit, Places
from shardfx.compiler.ir.sizes import hint
from shardfx.passes.sharding.propagate.state import Op, PropagationState

_MAX_TRIALS = 12


class Proposal(NamedTuple):
    """A split of one of `op`'s tensors, and where it came from."""

    op: Op
    places: Places  # of that tensor in `op`'s rule
    value: fx.Node
    dim: int
    split: Split
    forward: bool
    sender: tuple[Proposal, Places] | None  # the proposal that the neighbour took, and its tensor


@dataclass
class Worklist:
    """One propagation of splits, which can be scored and undone."""

    state: PropagationState
    dependencies: Dependencies
    forced: Callable[[fx.Node], bool] | None = None  # the makers to enter even if other users disagree
    blocked: list[Proposal] = field(default_factory=list)
    taken: list[tuple[Op, FactorSplit, tuple[FactorSplit, ...]]] = field(default_factory=list)
    _queue: list[tuple[int, bool, int, int, Proposal]] = field(default_factory=list)
    _counter: itertools.count[int] = field(default_factory=itertools.count)

    def to_users(
        self, value: fx.Node, dim: int, split: Split, sender: tuple[Proposal, Places] | None = None
    ) -> Worklist:
        for op, index in self.state.users[value]:
            if sender is None or op is not sender[0].op:
                self._push(Proposal(op, op.rule.operands[index], value, dim, split, True, sender), index)
        return self

    def to_maker(
        self, value: fx.Node, dim: int, split: Split, sender: tuple[Proposal, Places] | None = None
    ) -> Worklist:
        if value in self.state.makers:
            op, index = self.state.makers[value]
            self._push(
                Proposal(op, op.rule.results[index], value, dim, split, False, sender), len(op.operands)
            )
        return self

    def _push(self, proposal: Proposal, index: int) -> None:
        # In graph order, so an op hears from all its operands before it chooses. It prefers the first,
        # and an activation to a mask: attention scores are then split by query, not by key.
        minor = proposal.value not in self.dependencies.params
        heapq.heappush(self._queue, (proposal.op.index, minor, index, next(self._counter), proposal))

    def run(self) -> Worklist:
        while self._queue:
            proposal = heapq.heappop(self._queue)[-1]
            op, before = proposal.op, proposal.op.factor_splits
            factor_split = op.rule.factor_split(proposal.places, proposal.dim, proposal.split)
            if factor_split in before:
                continue
            if (
                factor_split
                and (proposal.forward or self._may_enter(op, factor_split))
                and self.state.admit(op, factor_split)
            ):
                self.taken.append((op, factor_split, before))
                self._pass_on(proposal, factor_split)
            elif proposal.forward:
                self.blocked.append(proposal)
        return self

    def _pass_on(self, proposal: Proposal, factor_split: FactorSplit) -> None:
        op = proposal.op
        # A constant has no layout of its own: passing one on would tie its unrelated users together.
        if op.node in self.dependencies.params or op.node in self.dependencies.inputs:
            for index, value in op.results.items():
                if place := factor_split.on(op.rule.results[index]):
                    self.to_users(value, *place, (proposal, op.rule.results[index]))
        for value, places in zip(op.operands, op.rule.operands, strict=True):
            if not (proposal.forward and value is proposal.value) and (place := factor_split.on(places)):
                self.to_maker(value, *place, (proposal, places))

    def _may_enter(self, op: Op, factor_split: FactorSplit) -> bool:
        if self.forced and self.forced(op.node):
            return True
        # Users in the other phase are not asked: a gradient follows its forward value.
        phase = info(op.node).phase
        return all(
            place in self.state.wanted(user, position) or _will_follow(user, position, place)
            for index, value in op.results.items()
            if (place := factor_split.on(op.rule.results[index]))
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
        return False, (1 + reduced_bytes) * max(split.shard_sizes) / split.size

    def repairs(self) -> list[Split]:
        """Other splits of the seed's dim that would get past an op which factors that dim differently."""
        splits = []
        for proposal in self.blocked:
            if proposal.op.rule.factor_split(proposal.places, proposal.dim, proposal.split):
                continue
            # A dim with no other factor, like the 3 of a qkv on three ranks, was cut from one that has.
            while not (others := self._other_factors(proposal)) and proposal.sender:
                proposal = proposal.sender[0]
            splits += [_at_seed(proposal, split) for split in others]
        return [split for split in splits if split]

    def _other_factors(self, proposal: Proposal) -> list[Split]:
        options = []
        for name, place in sorted(proposal.places.items(), key=lambda item: -item[1].stride):
            splits = chunk(self.state.mesh, proposal.split.axes, proposal.op.rule.sizes[name])
            if place.dim == proposal.dim and len(splits) == 1:
                options.append(splits[0].restrided(splits[0].stride * place.stride))
        return [split for split in options if split != proposal.split]


def _will_follow(user: Op, position: int, entry: DimSplit) -> bool:
    """Whether `user` ends a parameter's gradient, like the sum for a bias, and can take the split."""
    fits = user.rule.factor_split(user.rule.operands[position], *entry) is not None
    return fits and not any(map(user.uses, entry[1].axes)) and leads_out(user.node)


def _at_seed(proposal: Proposal, split: Split) -> Split | None:
    """Carry `split`, of the proposal's dim, back along the path that the proposal took."""
    while proposal.sender:
        earlier, places = proposal.sender
        factor_split = earlier.op.rule.factor_split(places, proposal.dim, split)
        place = factor_split and factor_split.on(earlier.places)
        if not place or place[0] != earlier.dim:
            return None
        proposal, split = earlier, place[1]
    return split


def propagate_best(
    state: PropagationState, dependencies: Dependencies, param: fx.Node, dim: int, split: Split
) -> Worklist:
    """Propagate the split of a parameter's dim, or the refactoring of it that suits the model best.

    Halving a fused qkv dim would give one rank q and half of k. The op that cuts it in three proposes
    `3 x (width on tp)` instead, and the view into heads may then propose `3 x (heads on tp) x 64`.
    """
    candidates, scores = [split], []
    for candidate in candidates:
        worklist = Worklist(state, dependencies).to_users(param, dim, candidate).run()
        for repair in worklist.repairs():
            if repair not in candidates and len(candidates) < _MAX_TRIALS:
                candidates.append(repair)
        if len(candidates) == 1:
            return worklist
        scores.append(worklist.score(candidate))
        worklist.undo()
    best = candidates[scores.index(min(scores))]
    return Worklist(state, dependencies).to_users(param, dim, best).run()


def resume_after_fallbacks(worklist: Worklist) -> None:
    """Split again after an op without a rule, guessing that a dim which kept its size kept its meaning."""
    for proposal in worklist.blocked:  # grows while this runs
        size = shape(proposal.value)[proposal.dim]
        for value in proposal.op.results.values():
            if not proposal.op.has_rule and shape(value)[proposal.dim : proposal.dim + 1] == (size,):
                worklist.to_users(value, proposal.dim, proposal.split).run()
