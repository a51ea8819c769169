"""The result of `sharded.profile()`: its figures, as text and as a trace for Perfetto."""

from __future__ import annotations

import json
import os
import statistics
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.printing import bytes_text, numberless, seconds_text
from shardfx.compiler.report.summary import short_cause, table
from shardfx.runtime.execute.recorder import Span

_ROWS = 12
# Ranks are level if their busy times differ by less than this share, or by less than these seconds.
_NOISE_SHARE, _NOISE_SECONDS = 0.1, 0.005
_OUTSIDE = {
    "script": "the script and the optimizer",
    "check": "waiting for other ranks between calls",
    "compile": "shardfx's compiling and audits",
}


@dataclass
class ModuleFigures:
    """A module's own ops, without its children's, over the whole profile."""

    seconds: float = 0.0
    planned_seconds: float = 0.0
    nbytes: int = 0  # alive at the peak
    planned_nbytes: int = 0
    line: str = ""  # the source line that took the most time


@dataclass
class CollectiveTimes:
    """The time for which a collective kept its rank from computing, in its starts and its waits."""

    count: int = 0
    seconds: float = 0.0
    planned_seconds: float = 0.0


@dataclass
class RankProfile:
    spans: list[Span] = field(repr=False)
    modules: dict[str, ModuleFigures] = field(default_factory=dict)
    collectives: dict[str, CollectiveTimes] = field(default_factory=dict)

    @staticmethod
    def from_json(text: bytes) -> RankProfile:
        data = json.loads(text)
        return RankProfile(
            [Span(*span) for span in data["spans"]],
            {name: ModuleFigures(**figures) for name, figures in data["modules"].items()},
            {name: CollectiveTimes(**times) for name, times in data["collectives"].items()},
        )

    def seconds_in(self, *kinds: str) -> float:
        return sum(span.seconds for span in self.spans if span.kind in kinds)

    @property
    def busy_seconds(self) -> float:
        """The time in which this rank was neither waiting for others, nor compiling or auditing."""
        return self.seconds_in("op", "start", "script")


class Profile:
    """Filled in when the `with` block ends, and then equal on all ranks. `print` it for a summary."""

    def __init__(self) -> None:
        self.busy_seconds: list[float] = []  # of every rank
        self.ranks: dict[int, RankProfile] = {}  # the slowest, and up to eight that are evenly spaced

    @property
    def slowest_rank(self) -> int:
        """The rank that spent the most time on anything but waiting for others, compiling and auditing."""
        if not self.busy_seconds:
            raise RunError("The profile has not ended. Read the report after its `with` block.")
        return self.busy_seconds.index(max(self.busy_seconds))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a trace in Chrome's JSON format, which Perfetto opens. One rank may call this alone."""
        slowest = self.slowest_rank
        events = [event for rank in self.ranks for event in _events(rank, self.ranks[rank], rank == slowest)]
        (file := Path(path).expanduser()).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    def __repr__(self) -> str:
        if not self.ranks:
            return "<Profile that has not ended>"
        rank = self.slowest_rank
        profile = self.ranks[rank]
        sections = (
            self._slowest(rank),
            _totals(rank, profile),
            _modules(profile),
            _collectives(profile),
            _memory(profile),
        )
        return "\n\n".join("\n".join(lines) for lines in sections if lines[1:])

    def _slowest(self, rank: int) -> list[str]:
        """Compare the slowest rank with the others, or with the plan where no other runs a module."""
        least, most = min(self.busy_seconds), self.busy_seconds[rank]
        if most - least < max(_NOISE_SHARE * most, _NOISE_SECONDS):
            return [
                f"The ranks are level: they are busy for {seconds_text(least)} to {seconds_text(most)}.",
                f"The figures below are those of rank {rank}.",
            ]
        profile, others = self.ranks[rank], [self.ranks[other] for other in self.ranks if other != rank]
        script = profile.seconds_in("script"), [other.seconds_in("script") for other in others]
        places = [(_OUTSIDE["script"], *script, script[0])]
        for module, figures in profile.modules.items():
            peers = (other.modules[module].seconds for other in others if module in other.modules)
            place = (module or "the top module") + (figures.line and f" ({figures.line})")
            places.append((place, figures.seconds, list(filter(None, peers)), figures.planned_seconds))
        place, seconds, peer_seconds, planned = max(
            places, key=lambda row: row[1] - statistics.median(row[2] or [row[3]])
        )
        usual = seconds_text(statistics.median(peer_seconds or [planned]))
        return [
            f"The slowest rank is rank {rank}: it is busy for {seconds_text(most)}, "
            f"and the fastest for {seconds_text(least)}.",
            f"It loses the most time in {place}: {seconds_text(seconds)}, against {usual} "
            f"{'on other ranks' if peer_seconds else 'in the plan'}.",
        ]


def _totals(rank: int, profile: RankProfile) -> list[str]:
    planned = [
        sum(row.planned_seconds for row in rows.values()) for rows in (profile.modules, profile.collectives)
    ]
    return table(
        [
            [f"Time on rank {rank}", "measured", "planned"],
            ["  computing", seconds_text(profile.seconds_in("op")), seconds_text(planned[0])],
            ["  collectives", seconds_text(profile.seconds_in("start", "wait")), seconds_text(planned[1])],
            *([f"  {text}", seconds_text(profile.seconds_in(kind)), ""] for kind, text in _OUTSIDE.items()),
        ]
    )


def _largest(rows: Iterable[tuple[str, float, float]]) -> list[tuple[str, float, float]]:
    """Add up the measured and planned figures of equal names, and return the largest."""
    totals: dict[str, tuple[str, float, float]] = {}
    for name, measured, planned in rows:
        _, measured_before, planned_before = totals.get(name, (name, 0, 0))
        totals[name] = name, measured_before + measured, planned_before + planned
    return sorted(totals.values(), key=lambda row: -row[1])[:_ROWS]


def _pattern(module: str) -> str:
    return numberless(module, count=1) or "the top module"


def _modules(profile: RankProfile) -> list[str]:
    by_time = sorted(profile.modules.items(), key=lambda item: item[1].seconds)
    lines = {_pattern(name): figures.line for name, figures in by_time}
    rows = _largest((_pattern(name), figures.seconds, figures.planned_seconds) for name, figures in by_time)
    cells = ([f"  {name}", *map(seconds_text, times), lines[name]] for name, *times in rows)
    return table([["Computing, by module", "measured", "planned", "slowest line"], *cells])


def _collectives(profile: RankProfile) -> list[str]:
    rows = _largest(
        (short_cause(name).replace("* more", "others"), times.seconds, times.planned_seconds)
        for name, times in profile.collectives.items()
    )
    cells = [(*map(seconds_text, times), name) for name, *times in rows]
    heading = "measured", "planned", "Collectives, by the time that computing does not hide"
    return [f"  {measured:>9} {planned:>9}  {name}" for measured, planned, name in (heading, *cells)]


def _memory(profile: RankProfile) -> list[str]:
    modules = [(_pattern(name), row.nbytes, row.planned_nbytes) for name, row in profile.modules.items()]
    rows = _largest(("all", measured, planned) for _, measured, planned in modules) + _largest(modules)
    cells = ([f"  {name}", *map(bytes_text, sizes)] for name, *sizes in rows)
    return table([["Memory at the peak, by module", "measured", "planned"], *cells])


def _events(rank: int, profile: RankProfile, is_slowest: bool) -> Iterator[dict[str, Any]]:
    """Yield a slice for each span, one from each collective's start to the end of its wait, and memory."""
    title = f"rank {rank} (slowest)" if is_slowest else f"rank {rank}"
    yield {"ph": "M", "pid": rank, "name": "process_name", "args": {"name": title}}
    started: defaultdict[str, deque[int]] = defaultdict(deque)
    for number, span in enumerate(profile.spans):
        # Whole nanoseconds, because Perfetto drops slices that overlap by a rounding error.
        start, end = round(1e9 * span.start_seconds), round(1e9 * (span.start_seconds + span.seconds))
        event = {"pid": rank, "tid": rank, "cat": span.kind, "ts": start / 1e3}
        name = f"{span.module}: {span.name}" if span.module else span.name
        name = _OUTSIDE.get(span.kind) or (name if span.kind == "op" else f"{span.kind} {name}")
        duration = max(end - start - 1, 0) / 1e3
        yield event | {"ph": "X", "name": name, "dur": duration, "args": {"line": span.line}}
        yield event | {"ph": "C", "name": "live tensors", "args": {"bytes": span.live_bytes}}
        flight = event | {"cat": "collective", "name": span.name.partition(" of ")[0].partition(", for ")[0]}
        if span.kind == "start":
            started[span.name].append(number)
            yield flight | {"ph": "b", "id": f"{rank}.{number}", "args": {"cause": span.name}}
        elif span.kind == "wait" and started[span.name]:
            yield flight | {"ph": "e", "id": f"{rank}.{started[span.name].popleft()}", "ts": end / 1e3}
