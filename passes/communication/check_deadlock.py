"""Prove, before anything runs, that the ranks' communication matches and cannot deadlock.

The rules are NCCL's, the strictest of the backends. Operations on a channel run in the order in which
they were started, tags mean nothing, and nothing is buffered: one ends only after all who take part have
started it. A channel is a group for collectives, and one direction between two ranks for transfers.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import fx

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.graph import body, info, shape, tensor_type
from shardfx.compiler.ir.queries import collective_of


class Event(NamedTuple):
    """A rank starts, or waits for, operation number `turn` of a channel."""

    waits: bool
    channel: Hashable
    turn: int
    parties: tuple[int, ...]
    payload: Hashable  # what all parties must agree on
    text: str


def events_of(graph: fx.Graph, rank: int) -> list[Event]:
    """The events of one pipeline rank. All ranks at that coordinate run this graph, so it speaks for them."""
    turns: Counter[Hashable] = Counter()
    started: dict[fx.Node, Event] = {}
    events = []
    for node in body(graph):
        if node.target is collectives.wait:
            events.append(started[node.all_input_nodes[0]]._replace(waits=True))
        elif node.target is collectives.start:
            collective, facts = collective_of(node), info(node)
            tensors = list(next(iter(node.users)).users) if collective.kind == "recv" else node.args
            payload = tuple((shape(at), tensor_type(at).dtype, info(at).layout) for at in tensors)  # type: ignore[arg-type]
            if collective.peer is None:
                parties: tuple[int, ...] = (rank,)
                text = f"{collective.kind} over {', '.join(collective.axes)}"
            else:
                sends = collective.kind == "send"
                parties = (rank, collective.peer) if sends else (collective.peer, rank)
                text = f"{collective.kind} {'to' if sends else 'from'} rank {collective.peer}"
            channel = (collective.axes, parties)
            text = f"{text} of {facts.origin}"
            started[node] = Event(False, channel, turns[channel], parties, payload, text)
            turns[channel] += 1
            events.append(started[node])
    return events


def check_order(ranks: Sequence[Sequence[Event]]) -> None:
    _check_pairs(ranks)
    begun: Counter[tuple[Hashable, int]] = Counter()  # by channel and rank
    at = [0] * len(ranks)

    def absent(event: Event) -> list[int]:
        return [party for party in event.parties if begun[event.channel, party] <= event.turn]

    moved = True
    while moved:
        moved = False
        for rank, events in enumerate(ranks):
            while at[rank] < len(events) and not (events[at[rank]].waits and absent(events[at[rank]])):
                begun[events[at[rank]].channel, rank] += not events[at[rank]].waits
                at[rank] += 1
                moved = True
    stuck = {rank: events[at[rank]] for rank, events in enumerate(ranks) if at[rank] < len(events)}
    if stuck:
        path = [min(stuck)]
        while (following := absent(stuck[path[-1]])[0]) not in path:
            path.append(following)
        cycle = path[path.index(following) :]
        lines = [f"  rank {rank} waits for its {stuck[rank].text}" for rank in cycle]
        arrows = " -> ".join(map(str, [*cycle, cycle[0]]))
        raise CompileError(
            "\n".join([f"This schedule would deadlock, in the cycle of pipeline ranks {arrows}:", *lines])
            + "\nChoose another schedule or other split modules."
        )


def _check_pairs(ranks: Sequence[Sequence[Event]]) -> None:
    calls: dict[tuple[Hashable, int], dict[int, Event]] = defaultdict(dict)
    for rank, events in enumerate(ranks):
        for event in events:
            if not event.waits:
                calls[event.channel, event.turn][rank] = event
    for sides in calls.values():
        rank, event = next(iter(sides.items()))
        for party in event.parties:
            if party not in sides or sides[party].payload != event.payload:
                answer = f"its {sides[party].text}, of other tensors" if party in sides else "nothing"
                raise CompileError(f"Pipeline rank {party} answers rank {rank}'s {event.text} with {answer}.")
