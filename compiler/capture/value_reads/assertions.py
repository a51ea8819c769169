"""`assert` and `if ...: raise` on a tensor's value.

The trace takes the branch that goes on. The condition becomes one more result of the step, so a call that one
process would have refused still raises, on every rank, when it ends.
"""

from __future__ import annotations

import dis
import linecache
import sys
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.state.code import is_users


class Check(NamedTuple):
    failed: Tensor
    place: str  # file:line
    cause: str


@dataclass
class Checked:
    result: Any
    checks: tuple[Check, ...]

    def passed(self) -> Any:
        for failed, place, cause in self.checks:
            if failed:
                file, _, line = place.rpartition(":")
                raise RunError(
                    f"{place}: {cause}, so no gradient was added:\n"
                    f"    {linecache.getline(file, int(line)).strip()}"
                )
        return self.result


def passing_answer() -> bool | None:
    """If the user's code tests a condition and raises on one outcome, return the other outcome."""
    stack = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    frame = next((frame for frame in stack if is_users(frame.f_globals.get("__name__"))), None)
    if frame is None:
        return None
    code = list(dis.get_instructions(frame.f_code))
    index = max(number for number, instruction in enumerate(code) if instruction.offset <= frame.f_lasti)
    index += code[index].opname == "TO_BOOL"
    jump = code[index]
    if not jump.opname.startswith("POP_JUMP") or not jump.opname.endswith(("_TRUE", "_FALSE")):
        return None
    jumps_on = jump.opname.endswith("_TRUE")
    if _raises(code[index + 1 :]):
        return jumps_on
    return not jumps_on if _raises([later for later in code if later.offset >= jump.argval]) else None


def _raises(code: Sequence[dis.Instruction]) -> bool:
    """Whether `code` raises before it jumps or returns."""
    ends = (op for op in code if op.opcode in dis.hasjrel or "RETURN" in op.opname or "RAISE" in op.opname)
    return next((op.opname for op in ends), None) == "RAISE_VARARGS"
