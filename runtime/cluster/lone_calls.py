"""Detects a deadlock between a shardfx call on one rank and the script's own collective on the others.

A call under `if rank == 0` is usually followed by a barrier. Rank 0 then waits for the others in shardfx, and
they wait for rank 0 in the barrier. So a rank that stays in one of the script's collectives reports that in
the rendezvous store, each second. If it has not begun the consistency check that another rank waits in, and
that rank has not begun its collective, neither can end. A peer that is only slow reports nothing.

A rank that only reads needs no error. It asks in the store for the blocked ranks to join its check, and this
thread does so for them. See `lone_reads.py`.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

import torch.distributed as dist

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import collectives_begun, process_groups
from shardfx.runtime.cluster.lone_reads import LoneReads
from shardfx.runtime.transport.failures import SAME_CALLS, FailureBreaker

_PERIOD_SECONDS = 1.0
_KEY, _REQUEST_KEY = "shardfx/blocked", "shardfx/request"
# Blocked ranks look for a request this often, and more often just after one, since the next tends to follow.
_SHORTEST_PAUSE_SECONDS, _PAUSE_SECONDS = 0.001, 0.05
_POLLS_PER_SECOND = 200  # of all ranks together
_STUCK_SECONDS = 3.0
_COLLECTIVES_FILE = inspect.getfile(inspect.unwrap(dist.barrier))


class LoneCallDetector:
    def __init__(
        self,
        default: dist.ProcessGroup,
        breaker: FailureBreaker,
        reads: LoneReads,
        current_wait: Callable[[], object],
    ) -> None:
        self._default, self._breaker, self._current_wait = default, breaker, current_wait
        self._store = default.get_group_store()
        self._store.delete_key(_REQUEST_KEY)  # which an earlier attempt at this job may have left
        self._reads = reads
        self._place: object = None  # where the script's thread was last seen
        self._still_since = 0.0
        self._caller, self._stopped = threading.get_ident(), threading.Event()
        # A thread of its own, because the store blocks when its server is frozen.
        self._thread = threading.Thread(target=self._run, name="shardfx-lone-calls", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        # A thread that is inside torch when Python exits aborts the process.
        self._thread.join(_PERIOD_SECONDS)

    def is_script_thread(self) -> bool:
        return threading.get_ident() == self._caller

    def _run(self) -> None:
        previous: object = None
        report, report_time = None, time.monotonic() + _PERIOD_SECONDS
        # Once the store or the group is gone, the timeout takes over.
        with contextlib.suppress(RuntimeError, RunError):
            while not self._stopped.wait(self._pause_seconds()):
                self._reads.release_kept()
                if self._default is not dist.group.WORLD:
                    continue
                self._pass_on_requests()
                if time.monotonic() < report_time:
                    continue
                report_time = time.monotonic() + _PERIOD_SECONDS
                wait, collective = self._current_wait(), self._script_collective()
                current = id(wait) if wait else collective
                if not current or current != previous or self._reads.needs_peers:
                    previous, report = current, None
                elif collective:
                    self._store.set(
                        _KEY, f"{self._breaker.rank} {collective} {self._reads.rounds} {report_time}"
                    )
                elif self._store.check([_KEY]):
                    # A report that keeps changing comes from a rank that is still blocked.
                    earlier, report = report, self._store.get(_KEY).decode()
                    if earlier not in (None, report):
                        self._give_up_if_deadlocked(*report.split()[:-1])

    def _pause_seconds(self) -> float:
        if self._reads.control is None:
            return _PERIOD_SECONDS
        longest = min(max(_PAUSE_SECONDS, self._breaker.size / _POLLS_PER_SECOND), _PERIOD_SECONDS)
        return min(max(_SHORTEST_PAUSE_SECONDS, (time.monotonic() - self._reads.last_served) / 4), longest)

    def _pass_on_requests(self) -> None:
        """Ask blocked ranks to join this rank's check, or join another rank's if this one is blocked."""
        reads, number = self._reads, self._reads.rounds
        if reads.control is None or self._breaker.tripped:
            return
        frame = sys._current_frames().get(self._caller)
        place = frame and (id(frame), frame.f_lasti, collectives_begun(self._default))
        if place != self._place:
            self._place, self._still_since = place, time.monotonic()
        elif reads.needs_peers:
            self._store.set(_REQUEST_KEY, json.dumps([number, self._script_progress()]))
        elif not self._current_wait() and self._store.check([_REQUEST_KEY]):
            number, progress = json.loads(self._store.get(_REQUEST_KEY))
            # A rank that has begun a collective which the reader has not is past the reader's line.
            is_ahead = any(
                count > progress.get(name, count) for name, count in self._script_progress().items()
            )
            is_stuck = time.monotonic() - self._still_since > _STUCK_SECONDS and self._script_collective()
            if is_ahead or is_stuck:
                reads.join_while_blocked(number)

    def _script_progress(self) -> dict[str, int]:
        """Return how many operations this rank has begun on each of the script's own groups."""
        groups = (group for group in process_groups() if group not in self._breaker.links)
        return {group.group_name: collectives_begun(group) for group in groups}

    def _script_collective(self) -> str:
        """Name the default group's collective that the script's thread is in, if any, as in `barrier 7`."""
        frame: FrameType | None = sys._current_frames().get(self._caller)
        if frame is None or frame.f_code.co_filename != _COLLECTIVES_FILE:
            return ""
        name = frame.f_code.co_name
        on_default = frame.f_locals.get("group", ...) in (None, self._default)
        is_collective = on_default and "send" not in name and "recv" not in name
        return f"{name} {collectives_begun(self._default)}" if is_collective else ""

    def _give_up_if_deadlocked(self, rank: str, name: str, collectives: str, rounds: str) -> None:
        if int(rounds) < self._reads.rounds and int(collectives) > collectives_begun(self._default):
            self._breaker.give_up(
                f"Rank {rank} is not coming: it waits for rank {self._breaker.rank} in the script's own "
                f"torch.distributed.{name}. {SAME_CALLS}"
            )
