"""A simulated step as a picture: for each stage's rank a row of actions, and rows of collectives under it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import graphviz

from shardfx.compiler.cost.step_time import Interval, Simulation, Transfer
from shardfx.compiler.ir.printing import seconds_text
from shardfx.compiler.ir.schedule import SCHEDULED
from shardfx.compiler.report.draw.dot import FONT, label

# In inches.
_WIDTH, _ROW, _BAR, _DIGIT = 12.0, 0.42, 0.34, 0.075
# For each kind of action: its name, and a fill for each of a rank's stages in turn.
_KINDS = {
    "F": ("forward", ("#a5d8ff", "#4dabf7")),
    "B": ("backward", ("#b2f2bb", "#51cf66")),
    "W": ("weight gradients", ("#ffec99", "#fcc419")),
    "": ("once a step", ("#dee2e6",)),
}
_ROLES = {"weight": "#7048e8", "gradient": "#2b8a3e", "activation": "#f76707"}
_LANE = 0.4  # the height of a row of collectives, in rows of actions
_PIXEL = 0.01


def timeline(simulation: Simulation, title: str) -> str:
    """Graphviz source in which every position is fixed."""
    step = simulation.step_seconds or 1e-6
    heading = f"Estimated step: {seconds_text(step)}. Numbers are microbatches. In a gap, the rank waits."
    drawing = graphviz.Graph(
        graph_attr={"layout": "neato", "fontname": FONT, "fontsize": "12", "labelloc": "t", "pad": "0.15"},
        node_attr={"fontname": FONT, "fontsize": "10", "shape": "box", "fixedsize": "shape", "margin": "0"},
    )

    def put(x: float, row: float, width: float, text: str, fill: str = "", height: float = 1.0) -> None:
        look = (
            {"style": "filled", "fillcolor": fill, "color": "white" if height == 1 else fill}
            if fill
            else {"shape": "plaintext"}
        )
        position = f"{x + width / 2:.4f},{-row * _ROW:.4f}!"
        size = {"width": f"{max(width, 0.01):.4f}", "height": f"{height * _BAR:.3f}"}
        drawing.node(f"n{len(drawing.body)}", label([text]), pos=position, **size, **look)

    kinds, roles, chunked, row = set(), set(), False, 0.0
    for track in simulation.tracks:
        put(-0.9, row, 0.8, f"rank {track.rank}")
        put(_WIDTH + 0.1, row, 0.8, f"{simulation.bubble(track):.0%} idle")
        stages = sorted(
            {interval.action.stage for interval in track.intervals if interval.action.kind in SCHEDULED}
        )
        chunked |= len(stages) > 1
        labelled = set()
        for action, x, end in _bars([(interval.action, interval) for interval in track.intervals], step):
            scheduled = action.kind in SCHEDULED
            kind, microbatch = (action.kind, str(action.microbatch)) if scheduled else ("", "")
            kinds.add(kind)
            fills = _KINDS[kind][1]
            fill = fills[stages.index(action.stage) % len(fills) if scheduled else 0]
            has_label = action not in labelled and end - x > _DIGIT * len(microbatch)
            labelled |= {action} if has_label else set()
            put(x, row, end - x, microbatch * has_label, fill)
        row += (1 - _LANE) / 2
        lanes: dict[str, list[tuple[str, Transfer]]] = {}
        for transfer in sorted(track.transfers, key=lambda transfer: transfer.start_seconds):
            collective = transfer.start.exchange.collective
            if collective.kind != "recv":
                lane = f"over {', '.join(collective.axes)}" if collective.axes else f"{collective.kind}s"
                lanes.setdefault(lane, []).append((collective.role, transfer))
        for lane in sorted(lanes):
            row += _LANE
            put(-0.9, row, 0.8, lane, height=_LANE)
            for role, x, end in _bars(lanes[lane], step):
                roles.add(role)
                put(x, row, end - x, "", _ROLES[role], 0.7 * _LANE)
        row += (1 + _LANE) / 2

    rows, tick = row, _round_step(step / 8)
    for index in range(int(step / tick) + 1):
        put(_WIDTH * index * tick / step - 0.4, rows - 0.2, 0.8, seconds_text(index * tick) if index else "0")
    for index, (name, fills) in enumerate(look for kind, look in _KINDS.items() if kind in kinds):
        put(1.5 * index, rows + 0.7, 1.4, name, fills[0])
    for index, role in enumerate(role for role in _ROLES if role in roles):
        put(6.2 + 1.9 * index, rows + 0.7, 0.3, "", _ROLES[role], 0.7 * _LANE)
        put(6.5 + 1.9 * index, rows + 0.7, 1.55, f"sending {role}s")
    drawing.attr(label=label([title, heading, "A rank's stages take turns in light and dark." * chunked]))
    return str(drawing.source)


def _bars(spans: Sequence[tuple[Any, Interval | Transfer]], step: float) -> list[tuple[Any, float, float]]:
    """Return each span's key, left edge and right edge. Like neighbours merge if no pixel separates them."""
    bars: list[tuple[Any, float, float]] = []
    for key, span in spans:
        left, right = (_WIDTH * seconds / step for seconds in (span.start_seconds, span.end_seconds))
        if bars and bars[-1][0] == key and left - bars[-1][2] < _PIXEL:
            left = bars.pop()[1]
        bars.append((key, left, right))
    return bars


def _round_step(seconds: float) -> float:
    """The next of 1, 2 and 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(seconds))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= seconds)
