"""A rank's memory over its step, as a chart in plain text."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from shardfx.compiler.cost import op_cost
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.ir.printing import bytes_text
from shardfx.compiler.ir.program import CallBlock, Program
from shardfx.compiler.ir.schedule import SCHEDULED

_COLUMNS, _ROWS = 72, 6

# The most bytes in one slice of the step's compute time, and the kind of action that runs at its middle.
Column = tuple[int, str]


def columns(program: Program, by_instruction: Sequence[int], hardware: Hardware) -> list[Column]:
    seconds = op_cost.by_block(program, lambda node: op_cost.compute_seconds(node, hardware))
    durations = (seconds[call.block] if isinstance(call, CallBlock) else 0 for call in program.code)
    clock = list(itertools.accumulate(durations, initial=0.0))
    scale = _COLUMNS / (clock[-1] or 1)
    peaks, kinds = [0] * _COLUMNS, [" "] * _COLUMNS
    actions = (instruction.action for instruction in program.code)
    for action, nbytes, (start, end) in zip(actions, by_instruction, itertools.pairwise(clock), strict=True):
        for column in range(min(int(start * scale), _COLUMNS - 1), min(int(end * scale) + 1, _COLUMNS)):
            peaks[column] = max(peaks[column], nbytes)
            if action.kind in SCHEDULED and start * scale <= column + 0.5 < end * scale:
                kinds[column] = action.kind
    return list(zip(peaks, kinds, strict=True))


def chart(over_time: Sequence[Column], lasting_bytes: int) -> list[str]:
    """Return the lines of a chart, in which `.` fills the lower half of a row."""
    heights = [nbytes + lasting_bytes for nbytes, _ in over_time]
    top, lines = max(heights) or 1, []
    for row in reversed(range(_ROWS)):
        halves = (round(2 * _ROWS * height / top) - 2 * row for height in heights)
        label = bytes_text(top * (row + 1) / _ROWS) if (row + 1) % (_ROWS // 2) == 0 else ""
        lines.append(f"  {label:>9} |{''.join(' .#'[max(0, min(2, half))] for half in halves)}".rstrip())
    runs = itertools.groupby(kind for _, kind in over_time)
    return [*lines, f"  {'':>9} +" + "".join(kind.ljust(len(list(run)), "-") for kind, run in runs)]
