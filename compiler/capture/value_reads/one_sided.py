"""A branch on a value, of which one side makes shapes from values and the other does not.

    if is_global.any().item():
        places = is_global.nonzero()

The trace takes the side that it can, and the step checks that each call does.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from shardfx.compiler.capture.errors import PlacedError, ValueDependentShape
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.trace import Trace

OTHER_SIDE = "this batch takes the side of the branch that makes shapes from values and cannot be traced"


@dataclass
class Assumption:
    """The answer that a run assumes for its first condition whose value is not known."""

    is_allowed: bool = True  # false if code may run eagerly, where a wrong assumption could fail a step
    answer: bool | None = None
    needed: bool = False


def trace_one_side(trace: Callable[[Assumption], Trace]) -> Trace:
    """Trace a model. If it branches on a value, accept the one side that has no data-dependent shape.

    A model with no such branch is traced only once.
    """
    try:
        return trace(none := Assumption())
    except CompileError:
        if not none.needed:
            raise
        traces, reasons = [], []
        for answer in (False, True):
            try:
                traces.append(trace(Assumption(answer=answer)))
            except CompileError as error:
                reasons.append(error.reason if isinstance(error, PlacedError) else error)
        if len(traces) == 1 and isinstance(reasons[0], ValueDependentShape):
            return traces[0]
        raise
