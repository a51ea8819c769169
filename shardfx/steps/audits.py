"""Trace a step again now and then, to catch a change of Python state that its guard cannot see."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field

from shardfx.compiler.capture.errors import refusal
from shardfx.compiler.errors import RunError
from shardfx.compiler.guards.state_guard import StateGuard

# Audits take this share of the time. They also come at calls 2, 4, 8 and so on, as far as a trace is so quick
# that nobody will notice: for each of the first audits and for all later ones, it may take so many seconds.
_AUDIT_SHARE, _FREE_SECONDS, _LATER_FREE_SECONDS = 0.0025, (2.0, 0.5), 0.1
_STALE = (
    "this no longer computes what was traced, because of a value that shardfx cannot watch. "
    "Steps since call {call} may have used the old value. Keep it in an attribute, a dict or a tensor that "
    "the code reaches by name, or pass it as an argument."
)


@dataclass
class Audits:
    """Those of one mode. All ranks count the same calls, and so stall for an audit together."""

    calls: int = 0  # that have begun
    due: float = 2
    _last: int = 1
    _verified: int = 1
    _count: int = 0
    _since: float = field(default_factory=time.perf_counter)

    @property
    def is_due(self) -> bool:
        return self.calls + 1 >= self.due

    def run(self, guard: StateGuard) -> int:
        """Audit the coming call's step, and return how many calls this rank would wait for the next audit."""
        start, call = time.perf_counter(), self.calls + 1
        # A slow trace cannot come in a quick one's turn.
        affordable = max(_free_seconds(self._count - 1), _AUDIT_SHARE * (start - self._since))
        if not self._count or guard.seconds < 2 * affordable:
            if origin := guard.audit():
                raise RunError(str(refusal(origin, _STALE.format(call=self._verified))))
            guard.seconds, self._verified = time.perf_counter() - start, call
        call_seconds = (start - self._since) / (call - self._last)
        wait = math.ceil(guard.seconds / (_AUDIT_SHARE * call_seconds))
        return min(wait, call) if guard.seconds < _free_seconds(self._count) else wait

    def count_call(self, wait: int) -> None:
        """Count a call that all ranks have begun. `wait` is the most that an audit in it returned, or 0."""
        self.calls += 1
        if wait:
            self._count, self._last, self.due = self._count + 1, self.calls, self.calls + wait
        if wait or self.calls == 1:
            self._since = time.perf_counter()


def _free_seconds(audits_so_far: int) -> float:
    return _FREE_SECONDS[audits_so_far] if audits_so_far < len(_FREE_SECONDS) else _LATER_FREE_SECONDS
