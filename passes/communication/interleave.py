"""Order the two halves so that one computes while the other's activations travel.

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

from torch import fx

from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir import collectives, markers
from shardfx.compiler.ir.graph import body, info, section
from shardfx.compiler.ir.mesh import Axes
from shardfx.passes.communication.overlap_weight_grads import carries_activations
from shardfx.passes.communication.plan_times import Times, carried_bytes

# A stretch with no matmul is waited for, if it can begin within this fraction of the other's next kernel.
_PATIENCE = 0.5


def interleave(graph: fx.Graph, times: Times, data_axes: Axes) -> None:
    """Collectives over `data_axes` keep their order, since other data shards have other sizes and clocks."""
    for _, action in itertools.groupby(body(graph), _action):
        nodes = list(action)
        if any(_half(node) is not None for node in nodes):
            end = nodes[-1].next
            for node in _Clock(nodes, times, data_axes).play():
                end.prepend(node)


def _action(node: fx.Node) -> Hashable:
    return section(node)._replace(microbatches=range(0))


def _half(node: fx.Node) -> int | None:
    """A transfer between stages can carry both halves, so it belongs to neither."""
    return None if node.target in collectives.COMMUNICATION else info(node).half


def _travels(node: fx.Node) -> bool:
    return node.target is markers.communicate and carries_activations(node)


class _Clock:
    def __init__(self, nodes: list[fx.Node], times: Times, data_axes: Axes) -> None:
        self._times, self._seconds = times, {node: times.compute(node) for node in nodes}
        self._halves = [deque(node for node in nodes if _half(node) == half) for half in range(2)]
        self._whole = deque(node for node in nodes if _half(node) is None)
        self._now = 0.0
        self._done: dict[fx.Node, float] = {}  # in the new order, each with the time when its value is there
        self._free_at: dict[Axes, float] = {}
        self._needs = {node: [it for it in node.all_input_nodes if it in self._seconds] for node in nodes}
        shared = [node for node in nodes if _travels(node) and _crosses(node, data_axes)]
        self._follows = dict(zip(shared[1:], shared, strict=False))
        # For each node: whether a matmul comes before its half's next collective, and that collective.
        self._turns: dict[fx.Node, tuple[bool, fx.Node]] = {}
        for half in filter(None, self._halves):
            multiplies, end = True, half[-1]
            for node in reversed(half):
                multiplies, end = (False, node) if _travels(node) else (multiplies or flops(node) > 0, end)
                self._turns[node] = multiplies, end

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
                if not half or _travels(node) or flops(node) or flops(half[0]):
                    break
                if self._begin(half[0]) != self._now:
                    break
            self._catch_up()
        return [*self._done, *(node for node in self._whole if node not in self._done)]

    def _choose(self) -> deque[fx.Node]:
        """Return the half that goes on."""
        halves, options = list(filter(None, self._halves)), []
        # A long kernel cannot be interrupted, so a short wait before it can save a longer one after it.
        patience = _PATIENCE * max(self._seconds[half[0]] for half in halves)
        for half in halves:
            if (begin := self._begin(half[0])) is not None:
                multiplies, end = self._turns[half[0]]
                options.append(
                    ((begin if multiplies else max(self._now, begin - patience), multiplies, end), half)
                )
        return min(options, key=lambda option: option[0])[1]

    def _missing(self, node: fx.Node) -> set[fx.Node]:
        """The node, the whole nodes that must run first, and the halves' nodes that those are waiting for."""
        missing, waiting = {node}, [node]
        while waiting:
            user = waiting.pop()
            for value in (*self._needs[user], self._follows.get(user, user)):
                if value not in self._done and value not in missing:
                    missing.add(value)
                    waiting += [value] * (_half(value) is None)
        return missing

    def _begin(self, node: fx.Node) -> float | None:
        """When the node can run, or None if the other half must go on first."""
        missing = self._missing(node)
        if any(_half(other) is not None for other in missing if other is not node):
            return None
        return max(map(self._arrival, missing))

    def _arrival(self, node: fx.Node) -> float:
        return max([self._now, *(self._done.get(value, 0.0) for value in self._needs[node])])

    def _run(self, node: fx.Node) -> None:
        self._now = self._done[node] = self._arrival(node) + self._seconds[node]
        if _travels(node) and (collective := info(node).collective):
            begin = max(self._now, self._free_at.get(collective.axes, 0.0))
            end = begin + self._times.transfer(collective, carried_bytes(node))
            self._done[node] = self._free_at[collective.axes] = end

    def _catch_up(self, until: fx.Node | None = None) -> None:
        """Run the whole nodes that both halves have passed, such as gradients' sums and reductions.

        This waits for no collective, except to keep what comes before the whole matmul `until` before it.
        """
        while self._whole:
            node = self._whole[0]
            if node not in self._done:
                is_due = node < until if until else self._arrival(node) <= self._now
                if not is_due or any(half and half[0] < node for half in self._halves):
                    return
                self._run(node)
            self._whole.popleft()


def _crosses(node: fx.Node, axes: Axes) -> bool:
    collective = info(node).collective
    return collective is not None and not set(axes).isdisjoint(collective.axes)
