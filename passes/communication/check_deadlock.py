"""Prove, before anything runs, that the transfers between stages match and cannot deadlock.

The rules are stricter than any backend's. The transfers in one direction between two ranks run in the order
in which they were started, tags mean nothing, and nothing is buffered. A rank may also stand still in each
send and recv until its other end has started. Collectives within a stage need no proof: all its ranks start
them in one order.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import info
from shardfx.compiler.ir.program import Instruction, Start
from shardfx.compiler.ir.schedule import Action, PostRecv
from shardfx.passes.pipeline.plan_pipeline import PipelinePlan


class Event(NamedTuple):
    """A rank starts, or waits for, operation number `turn` of a channel."""

    waits: bool
    channel: Hashable
    turn: int
    parties: tuple[int, ...]
    payload: tuple[int, int]  # the transfer and the microbatch, which all parties must agree on
    text: str


def events_of(pipeline_plan: PipelinePlan, rank: int) -> list[Event]:
    """The events of one pipeline rank. All ranks at that coordinate do the same, so it speaks for them."""
    turns: Counter[Hashable] = Counter()
    events = []
    for entry in pipeline_plan.orders[rank]:
        sends = pipeline_plan.sends(entry) if isinstance(entry, Action) else []
        for number in [entry.transfer] if isinstance(entry, PostRecv) else sends:
            transfer = pipeline_plan.transfers[number]
            link = transfer.sender, transfer.reader
            text = f"send to rank {transfer.reader}" if sends else f"recv from rank {transfer.sender}"
            text += f" of {info(transfer.values[-1]).origin}"
            start = Event(False, link, turns[link], link, (number, entry.microbatch), text)
            events += [start, start._replace(waits=True)]
            turns[link] += 1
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


def check_program(events: Sequence[Event], code: Sequence[Instruction]) -> None:
    """Raise unless a rank's finished code starts its transfers in the order that was proved."""
    proved = [event for event in events if not event.waits]
    numbers = (start.exchange.collective.transfer for start in code if isinstance(start, Start))
    for event, number in zip(proved, (number for number in numbers if number is not None), strict=True):
        if event.payload[0] != number:
            raise CompileError(
                f"A pass has moved the {event.text} out of its turn, which could deadlock. This is a bug in "
                "shardfx. Until it is fixed, choose another schedule or other split modules."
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
