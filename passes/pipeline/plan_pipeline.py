"""Decide which action each node belongs to, what crosses between ranks, and the order of it all on each rank.

All transfers of a step have one order, that of their sends when the schedule is played with ideal times.
Every rank starts its own in that order. So none can wait for another in a cycle, even if a send or a recv
holds up all that follows until its other end has started, as a kernel's first launch makes it do on a GPU.
A recv is posted just before the action during which its send is due.
"""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.edit import ancestors
from shardfx.compiler.ir.graph import body, info, phase, placeholders
from shardfx.compiler.ir.schedule import SCHEDULED, Action, ActionKind, Order, PostRecv, WaitForSend
from shardfx.passes.pipeline.plan_frequencies import RunFrequencies
from shardfx.passes.pipeline.plan_schedule import Schedule

# The actions of one kind on one stage. Kinds that happen once a rank have its first stage.
StageAction = tuple[ActionKind, int]


@dataclass(frozen=True)
class Transfer:
    """Values that one action makes for another rank, in each of `microbatches`."""

    sender: int
    reader: int
    values: tuple[fx.Node, ...]
    microbatches: range
    made_in: StageAction
    read_in: StageAction  # the first to need one of them


class _Times(NamedTuple):
    start: float
    end: float


class PipelinePlan:
    def __init__(self, graph: fx.Graph, frequencies: RunFrequencies, schedule: Schedule) -> None:
        self.frequencies, self._schedule = frequencies, schedule
        self._times = dict(self._play())
        ranks = range(len(schedule.actions))
        self._actions = [
            [action for action in self._times if schedule.owners[action.stage] == rank] for rank in ranks
        ]
        # By run, each with its own microbatches of that run.
        self.nodes: dict[tuple[StageAction, range], list[tuple[fx.Node, range]]] = defaultdict(list)
        self._ranks: dict[fx.Node, dict[int, StageAction]] = {}  # where each node is, and in which work there
        for node, kind in _kinds(graph, frequencies, schedule.splits_backward):
            port, stage = info(node).port if kind in ("weights", "results") else None, info(node).stage
            # Every rank has the inputs and buffers, and ends with the results.
            holders = ranks if port and port.kind not in ("param", "grad") else [schedule.owners[stage]]
            self._ranks[node] = {rank: (kind, rank if port else stage) for rank in holders}
            for work in self._ranks[node].values():
                for run, microbatches in (
                    frequencies.of(node) if kind in SCHEDULED else [(self.once(kind),) * 2]
                ):
                    self.nodes[work, run].append((node, microbatches))
        self.transfers = list(self._transfers())
        # The numbers of the transfers that each work sends and waits for, by run.
        self.sent: dict[tuple[StageAction, range], list[int]] = defaultdict(list)
        self.awaited: dict[tuple[StageAction, range], list[int]] = defaultdict(list)
        for number, transfer in enumerate(self.transfers):
            self.sent[transfer.made_in, self._run(transfer.made_in[0], transfer.microbatches[0])].append(
                number
            )
            self.awaited[transfer.read_in, self._run(transfer.read_in[0], transfer.microbatches[0])].append(
                number
            )
        self.orders = [self._order(rank) for rank in ranks]

    def tasks(self, rank: int) -> list[list[StageAction]]:
        """The rank's work in the order of the last microbatch, grouped where it always runs back to back."""
        actions, works = self._actions[rank], self._works(rank)
        if not self.frequencies.last:
            return [works]
        pairs = set(itertools.pairwise(actions))
        groups = [works[:1]]
        for one, other in itertools.pairwise(works):
            together = ((Action(*one, at), Action(*other, at)) for at in range(self.frequencies.last + 1))
            if pairs.issuperset(together) or one[0] == "totals":
                groups[-1].append(other)
            else:
                groups.append([other])
        return groups

    def sends(self, action: Action) -> list[int]:
        numbers = self.sent[(action.kind, action.stage), self._run(action.kind, action.microbatch)]
        return [number for number in numbers if action.microbatch in self.transfers[number].microbatches]

    def once(self, kind: ActionKind) -> range:
        """Return the microbatch to assign to an action that runs once a step, outside the schedule."""
        return range(1) if kind == "weights" else range(self.frequencies.last, self.frequencies.last + 1)

    def _run(self, kind: ActionKind, microbatch: int) -> range:
        return self.frequencies.run_of(microbatch) if kind in SCHEDULED else self.once(kind)

    def _works(self, rank: int) -> list[StageAction]:
        first, *others = self._actions[rank]
        return [
            (action.kind, action.stage)
            for action in (first, *(other for other in others if other.microbatch == self.frequencies.last))
        ]

    def _play(self) -> Iterator[tuple[Action, _Times]]:
        """Yield every action with its start and end times, in the order in which its rank runs it."""
        schedule, last = self._schedule, self.frequencies.last
        ranks = range(len(schedule.actions))
        yield from ((Action("weights", rank, 0), _Times(-1, 0)) for rank in ranks)
        durations = {"F": 1, "B": 1 if schedule.splits_backward else 2, "W": 1}
        starts = schedule.start_times(durations)
        yield from (
            (action, _Times(start, start + durations[action.kind])) for action, start in starts.items()
        )
        clock = max(starts.values()) + 2
        for stage in reversed(range(len(schedule.owners))):
            yield Action("totals", stage, last), _Times(clock, clock := clock + 1)
        yield from ((Action("results", rank, last), _Times(clock, clock + 1)) for rank in ranks)

    def _transfers(self) -> Iterator[Transfer]:
        places = {work: at for rank in range(len(self._actions)) for at, work in enumerate(self._works(rank))}
        crossing: dict[tuple[StageAction, int, range], dict[fx.Node, list[StageAction]]] = defaultdict(dict)
        for node, homes in self._ranks.items():
            for user in node.users:
                for reader, work in self._ranks.get(user, {}).items():
                    for microbatches in self.frequencies.finished(node) if reader not in homes else ():
                        (made_in,) = homes.values()
                        crossing[made_in, reader, microbatches].setdefault(node, []).append(work)
        for (made_in, reader, microbatches), values in crossing.items():
            read_in = min(itertools.chain(*values.values()), key=places.__getitem__)
            sender = self._schedule.owners[made_in[1]]
            yield Transfer(sender, reader, tuple(values), microbatches, made_in, read_in)

    def _order(self, rank: int) -> Order:
        def turn(action: Action) -> tuple[float, int]:
            return self._times[action].end, action.stage

        arriving = deque(
            sorted(
                (turn(Action(*transfer.made_in, at)), PostRecv(number, at))
                for number, transfer in enumerate(self.transfers)
                for at in (transfer.microbatches if transfer.reader == rank else ())
            )
        )
        order: list[Action | PostRecv | WaitForSend] = []
        unreleased: dict[WaitForSend, float] = {}
        for action in self._actions[rank]:
            start, end = self._times[action]
            for release in [wait for wait, due in unreleased.items() if due < start]:
                order.append(release)
                del unreleased[release]
            sends = self.sends(action)
            while arriving and (arriving[0][0] < turn(action) if sends else arriving[0][0][0] <= end):
                order.append(arriving.popleft()[1])
            order.append(action)
            unreleased |= {
                WaitForSend(number, action.microbatch): self._read_at(number, action.microbatch)
                for number in sends
            }
        return (*order, *unreleased)

    def _read_at(self, number: int, microbatch: int) -> float:
        """A time after which a wait for the send does not block."""
        made_in, (kind, stage) = self.transfers[number].made_in, self.transfers[number].read_in
        # A parameter is kept anyway, so nothing is gained by waiting early for its send.
        if made_in[0] == "weights" or kind not in SCHEDULED:
            return float("inf")
        return self._times[Action(kind, stage, microbatch)].start


def _kinds(
    graph: fx.Graph, frequencies: RunFrequencies, splits_backward: bool
) -> Iterator[tuple[fx.Node, ActionKind]]:
    yield from ((node, "weights") for node in placeholders(graph) if node.users)
    nodes = body(graph)
    backward = {node for node in nodes if phase(node) == "backward" and node.target is not markers.emit}
    closing: set[fx.Node] = set()
    crossing = []
    for node in nodes:
        for value in node.all_input_nodes if node in backward else ():
            foreign = value in backward and info(value).stage != info(node).stage
            if value in closing or (foreign and value in frequencies.late):
                closing.add(node)
            elif foreign:
                crossing.append(value)
    urgent = ancestors(crossing, backward.__contains__) if splits_backward else backward
    for node in nodes:
        if node.target is markers.emit:
            yield node, "results"
        else:
            yield (
                node,
                "totals" if node in closing else "B" if node in urgent else "W" if node in backward else "F",
            )
