"""Order the two halves so that one computes while the other's activations are sent.

Needs a scheduled graph. Each half keeps its own order, and the pass plays both on a clock. After every matmul
or collective it goes on with the half whose operands have arrived. If both have, they take turns from
one collective to the next. Only a stretch with no matmul, like the norm between a reduce-scatter and a
gather, interrupts the other half's turn.

    compute   A.attention  B.attention A.norm B...  A.mlp B.norm A...  B.mlp
    link                   A.scatter          A.gather B.scatter B.gather A.scatter
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from torch import fx

from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir import collectives, markers
from shardfx.compiler.ir.edit import descendants
from shardfx.compiler.ir.graph import body, info, section
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.queries import collective_of, only_renames
from shardfx.passes.communication.overlap_weight_grads import carries_activations
from shardfx.passes.communication.plan_times import Times, carried_bytes

# A stretch with no matmul is waited for, if it can begin within this fraction of the other's next kernel.
_PATIENCE = 0.5


def interleave(graph: fx.Graph, times: Times, data_axes: Axes) -> None:
    """Reorder the two halves' nodes, so that one half computes while the other communicates.

    Collectives over `data_axes` keep their order, since other data shards have other sizes and timings.
    """
    for _, action in itertools.groupby(body(graph), _action):
        nodes = list(action)
        if any(_half(node) is not None for node in nodes):
            end = nodes[-1].next
            _sink_views(nodes, end)
            nodes.sort()
            for node in _Clock(nodes, times, data_axes).play():
                end.prepend(node)


def _sink_views(nodes: list[fx.Node], end: fx.Node) -> None:
    """Move the views of a collective's result down, so that its half can start others before it waits.

    They stop at the half's next matmul, because a later wait could cut a fused kernel in two.
    """
    views = descendants(filter(_is_transfer, nodes), lambda node: _is_transfer(node) or only_renames(node))
    next_matmul = dict.fromkeys((0, 1, None), end)
    for node in reversed(nodes):
        if flops(node):
            next_matmul[_half(node)] = node
        elif node in views and not _is_transfer(node) and _half(node) is not None:
            min([next_matmul[_half(node)], *node.users]).prepend(node)


def _action(node: fx.Node) -> Hashable:
    return section(node)._replace(microbatches=range(0))


def _half(node: fx.Node) -> int | None:
    """A transfer between stages can carry both halves, so it belongs to neither."""
    return None if node.target in collectives.COMMUNICATION else info(node).half


def _is_transfer(node: fx.Node) -> bool:
    return node.target is markers.communicate and carries_activations(node)


class _Turn(NamedTuple):
    """What a half does from one node up to its next collective."""

    end: fx.Node  # that collective
    multiplies: bool
    next_multiplies: bool  # whether the turn after it has a matmul


class _Clock:
    def __init__(self, nodes: list[fx.Node], times: Times, data_axes: Axes) -> None:
        self._times, self._seconds = times, {node: times.compute(node) for node in nodes}
        self._halves = [deque(node for node in nodes if _half(node) == half) for half in range(2)]
        self._shared = deque(node for node in nodes if _half(node) is None)  # of neither half
        self._now = 0.0
        self._done: dict[fx.Node, float] = {}  # in the new order, each with the time when its value is there
        self._free_at: dict[Axes, float] = {}
        self._needs = {node: list(filter(self._seconds.__contains__, node.all_input_nodes)) for node in nodes}
        crossing = [
            node for node in filter(_is_transfer, nodes) if {*data_axes} & {*collective_of(node).axes}
        ]
        self._follows = dict(zip(crossing[1:], crossing, strict=False))
        self._turns: dict[fx.Node, _Turn] = {}
        for half in filter(None, self._halves):
            turn = _Turn(half[-1], multiplies=True, next_multiplies=True)
            for node in reversed(half):
                if _is_transfer(node):
                    turn = _Turn(node, multiplies=False, next_multiplies=turn.multiplies)
                elif flops(node):
                    turn = turn._replace(multiplies=True)
                self._turns[node] = turn

    def play(self) -> list[fx.Node]:
        while any(self._halves):
            half = self._choose()
            while True:
                node = half.popleft()
                for needed in sorted(self._missing(node)):
                    if needed is not node and flops(needed):
                        self._catch_up(until=needed)
                    if needed not in self._done:
                        self._run(needed)
                if not half or _is_transfer(node) or flops(node) or flops(half[0]):
                    break
                if self._begin(half[0]) != self._now:
                    break
            self._catch_up()
        return [*self._done, *(node for node in self._shared if node not in self._done)]

    def _choose(self) -> deque[fx.Node]:
        """Return the half that goes on."""
        halves = list(filter(None, self._halves))
        ready = [
            (half, begin, self._turns[half[0]])
            for half in halves
            if (begin := self._begin(half[0])) is not None
        ]
        if not any(turn.multiplies for _, _, turn in ready):
            # Nothing hides the next collective, so the link goes first to the one that a matmul waits for.
            return min(
                (max(begin, self._link_free_at(turn.end)), not turn.next_multiplies, turn.end, half)
                for half, begin, turn in ready
            )[-1]
        # A long kernel cannot be interrupted, so a short wait before it can save a longer one after it.
        patience = _PATIENCE * max(self._seconds[half[0]] for half in halves)
        return min(
            (begin if turn.multiplies else max(self._now, begin - patience), turn.multiplies, turn.end, half)
            for half, begin, turn in ready
        )[-1]

    def _link_free_at(self, node: fx.Node) -> float:
        return self._free_at.get(collective_of(node).axes, 0.0)

    def _missing(self, node: fx.Node) -> set[fx.Node]:
        """Return the node, the shared nodes that must run first, and the halves' nodes that those need."""
        missing, waiting = {node}, [node]
        while waiting:
            user = waiting.pop()
            for value in (*self._needs[user], self._follows.get(user, user)):
                if value not in self._done and value not in missing:
                    missing.add(value)
                    waiting += [value] * (_half(value) is None)
        return missing

    def _begin(self, node: fx.Node) -> float | None:
        """Return when the node can run, or None if the other half must go on first."""
        missing = self._missing(node)
        if any(_half(other) is not None for other in missing if other is not node):
            return None
        return max(map(self._arrival, missing))

    def _arrival(self, node: fx.Node) -> float:
        return max([self._now, *(self._done.get(value, 0.0) for value in self._needs[node])])

    def _run(self, node: fx.Node) -> None:
        self._now = self._done[node] = self._arrival(node) + self._seconds[node]
        if _is_transfer(node):
            collective, begin = collective_of(node), max(self._now, self._link_free_at(node))
            end = begin + self._times.transfer(collective, carried_bytes(node))
            self._done[node] = self._free_at[collective.axes] = end

    def _catch_up(self, until: fx.Node | None = None) -> None:
        """Run the shared nodes that both halves have passed, such as gradients' sums and reductions.

        This waits for no collective, except to keep what comes before the shared matmul `until` before it.
        """
        while self._shared:
            node = self._shared[0]
            if node not in self._done:
                is_due = node < until if until else self._arrival(node) <= self._now
                if not is_due or any(half and half[0] < node for half in self._halves):
                    return
                self._run(node)
            self._shared.popleft()
