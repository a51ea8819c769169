"""A simulated step as a picture: a row for each stage's rank, and a bar for each action."""

from __future__ import annotations

import math

import graphviz

from shardfx.compiler.cost.step_time import Simulation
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


def timeline(simulation: Simulation, title: str) -> str:
    """Graphviz source in which every position is fixed."""
    step = simulation.step_seconds or 1e-6
    heading = f"Estimated step: {seconds_text(step)}. Numbers are microbatches, and gaps are idle time."
    drawing = graphviz.Graph(
        graph_attr={"layout": "neato", "fontname": FONT, "fontsize": "12", "labelloc": "t", "pad": "0.15"},
        node_attr={"fontname": FONT, "fontsize": "10", "shape": "box", "fixedsize": "shape", "margin": "0"},
    )

    def put(x: float, row: float, width: float, text: str, fill: str = "") -> None:
        look = {"style": "filled", "fillcolor": fill, "color": "white"} if fill else {"shape": "plaintext"}
        position = f"{x + width / 2:.4f},{-row * _ROW:.4f}!"
        size = {"width": f"{max(width, 0.01):.4f}", "height": str(_BAR)}
        drawing.node(f"n{len(drawing.body)}", label([text]), pos=position, **size, **look)

    kinds, chunked = set(), False
    for row, track in enumerate(simulation.tracks):
        put(-0.9, row, 0.8, f"rank {track.rank}")
        put(_WIDTH + 0.1, row, 0.8, f"{simulation.bubble(track):.0%} idle")
        stages = sorted({it.action.stage for it in track.intervals if it.action.kind in SCHEDULED})
        chunked |= len(stages) > 1
        for interval in track.intervals:
            action, scheduled = interval.action, interval.action.kind in SCHEDULED
            kind, microbatch = (action.kind, str(action.microbatch)) if scheduled else ("", "")
            kinds.add(kind)
            fills = _KINDS[kind][1]
            fill = fills[stages.index(action.stage) % len(fills) if scheduled else 0]
            x, end = (_WIDTH * seconds / step for seconds in (interval.start_seconds, interval.end_seconds))
            put(x, row, end - x, microbatch if end - x > _DIGIT * len(microbatch) else "", fill)

    rows, tick = len(simulation.tracks), _round_step(step / 8)
    for index in range(int(step / tick) + 1):
        put(_WIDTH * index * tick / step - 0.4, rows - 0.2, 0.8, seconds_text(index * tick) if index else "0")
    for index, (name, fills) in enumerate(look for kind, look in _KINDS.items() if kind in kinds):
        put(1.5 * index, rows + 0.7, 1.4, name, fills[0])
    drawing.attr(label=label([title, heading, "A rank's stages take turns in light and dark." * chunked]))
    return str(drawing.source)


def _round_step(seconds: float) -> float:
    """The next of 1, 2 and 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(seconds))
    return next(digit * power for digit in (1, 2, 5, 10) if digit * power >= seconds)
