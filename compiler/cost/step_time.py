"""Estimate when each rank of a pipeline does what, by running the programs on a clock.

A rank computes one block at a time. Exchanges run beside compute, one at a time over each set of axes,
and copies one at a time in each direction. The host issues all of these ahead of the device, which waits
only when it has caught up with the host.
Ranks of one stage are taken to move together, so only the pipeline's axis makes a rank wait for another.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from shardfx.compiler.cost import op_cost
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.ir.program import CallBlock, Program, Start
from shardfx.compiler.ir.schedule import Action


@dataclass(frozen=True)
class Interval:
    action: Action
    start_seconds: float
    end_seconds: float


@dataclass
class Transfer:
    """When one exchange is on its link."""

    start: Start
    start_seconds: float
    end_seconds: float
    blocking_seconds: float  # for which its rank does not compute because of it


@dataclass
class Track:
    """One rank's step."""

    rank: int
    intervals: list[Interval] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    compute_seconds: float = 0.0
    exposed_seconds: float = 0.0  # waiting for copies, and for collectives within its stage
    starved_seconds: float = 0.0  # waiting for the host to issue more
    issued_seconds: float = 0.0  # the host's own clock
    end_seconds: float = 0.0

    def issue(self, host_seconds: float, device_seconds: float) -> None:
        """Delay work of `device_seconds`, if it would end before the host has issued all of it."""
        self.issued_seconds += host_seconds
        if host_seconds and (delay := self.issued_seconds - self.end_seconds - device_seconds) > 0:
            self.starved_seconds += delay
            self.end_seconds += delay

    def spend(self, action: Action, seconds: float) -> None:
        start, self.end_seconds = self.end_seconds, self.end_seconds + seconds
        if self.intervals and self.intervals[-1].action == action and self.intervals[-1].end_seconds == start:
            start = self.intervals.pop().start_seconds
        if self.end_seconds > start:
            self.intervals.append(Interval(action, start, self.end_seconds))


@dataclass(frozen=True)
class Simulation:
    tracks: tuple[Track, ...]  # one for each coordinate on the pipeline's axis

    @property
    def step_seconds(self) -> float:
        return max(track.end_seconds for track in self.tracks)

    def bubble(self, track: Track) -> float:
        """Return the fraction of the step in which this rank only waits for other stages."""
        busy = track.compute_seconds + track.exposed_seconds + track.starved_seconds
        return max(0.0, 1 - busy / self.step_seconds) if self.step_seconds else 0.0


@dataclass
class _Meeting:
    """An exchange between stages. It takes `seconds` from when the last of those it needs has begun."""

    missing: int
    begin_seconds: float = 0.0
    seconds: float = 0.0


def simulate(programs: Sequence[Program], hardware: Hardware) -> Simulation:
    """Run `programs`, one for each coordinate on the pipeline's axis, on a common clock."""
    tracks = tuple(Track(program.rank) for program in programs)
    meetings: dict[object, _Meeting] = {}
    running = {
        _run(program, stage, len(programs), track, meetings, hardware): -1
        for stage, (program, track) in enumerate(zip(programs, tracks, strict=True))
    }
    while running:
        before, running = running, {run: at for run in running if (at := next(run, None)) is not None}
        assert running != before, "the stages' programs wait for each other"
    return Simulation(tracks)


def _run(
    program: Program,
    stage: int,
    stages: int,
    track: Track,
    meetings: dict[object, _Meeting],
    hardware: Hardware,
) -> Iterator[int]:
    """Run one program, yielding its place whenever it needs another to go on."""
    ends: dict[int | None, float | _Meeting] = {}
    transfers: dict[int | None, Transfer] = {}
    free_at: dict[object, float] = {}
    counts = Counter[object]()
    block_seconds = op_cost.by_block(program, lambda node: op_cost.compute_seconds(node, hardware))
    host_seconds = op_cost.by_block(program, lambda node: op_cost.dispatch_seconds(node, hardware))
    exchanges = {id(start.exchange): start.exchange for start in program.code if isinstance(start, Start)}
    times = {
        key: (op_cost.exchange_seconds(what, hardware, program.mesh), op_cost.packing_seconds(what, hardware))
        for key, what in exchanges.items()
    }
    for place, instruction in enumerate(program.code):
        action = instruction.action
        if isinstance(instruction, CallBlock):
            track.issue(host_seconds[instruction.block], block_seconds[instruction.block])
            track.compute_seconds += block_seconds[instruction.block]
            track.spend(action, block_seconds[instruction.block])
        elif isinstance(instruction, Start):
            (handle,), what = instruction.results, instruction.exchange.collective
            seconds, packing = times[id(instruction.exchange)]
            # A collective's kernel takes cores from compute while it runs. Copy engines take none.
            contended = 0.0 if instruction.exchange.is_copy else hardware.contention * seconds
            lost = packing + contended
            track.issue(op_cost.OPS_PER_EXCHANGE * hardware.dispatch_us * 1e-6, 0.0)
            track.compute_seconds += lost
            track.spend(action, lost)
            channel = what.axes, what.kind in ("recv", "upload"), what.peer
            begin = max(track.end_seconds - contended, free_at.get(channel, 0.0))
            ends[handle] = free_at[channel] = begin + seconds
            transfers[handle] = Transfer(instruction, begin, begin + seconds, lost)
            track.transfers.append(transfers[handle])
            if program.pipeline_axis in what.axes:
                ends_of = (stage, what.peer) if what.kind == "send" else (what.peer, stage)
                link = what.axes if what.peer is None else ends_of
                counts[link] += 1
                needed = stages if what.peer is None else 1  # a recv is posted early, so only its send counts
                meeting = ends[handle] = meetings.setdefault((link, counts[link]), _Meeting(needed))
                if what.kind != "recv":
                    meeting.missing -= 1
                    meeting.begin_seconds = max(meeting.begin_seconds, begin)
                    meeting.seconds = max(meeting.seconds, seconds)
        else:
            end, transfer = ends.pop(instruction.operands[0]), transfers.pop(instruction.operands[0])
            before = track.end_seconds
            if isinstance(end, _Meeting):
                while end.missing:
                    yield place
                transfer.start_seconds = end.begin_seconds
                transfer.end_seconds = end.begin_seconds + end.seconds
                track.end_seconds = max(track.end_seconds, transfer.end_seconds)
            elif end > track.end_seconds:
                track.exposed_seconds += end - track.end_seconds
                track.end_seconds = end
            transfer.blocking_seconds += track.end_seconds - before
