"""Tells a rank that waits for slow peers from one whose peers will never come.

A call under `if rank == 0` is mostly followed by a barrier. Rank 0 then waits for the others in shardfx, and
they wait for it in a collective of the script's own. So a rank that stays in one of those says so
in the rendezvous store, each second. If it has not begun the consistency check that another rank waits in,
and that rank has not begun its collective, neither can end. A peer that is only slow says nothing.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
import threading
from collections.abc import Callable
from types import FrameType

import torch.distributed as dist

from shardfx.compiler.torch_private import collectives_begun
from shardfx.runtime.transport.failures import SAME_CALLS, FailureBreaker

_PERIOD_SECONDS = 1.0
_KEY = "shardfx/blocked"
_COLLECTIVES_FILE = inspect.getfile(inspect.unwrap(dist.barrier))


class LoneCallDetector:
    def __init__(
        self, default: dist.ProcessGroup, breaker: FailureBreaker, current_wait: Callable[[], object]
    ) -> None:
        self._default, self._breaker, self._current_wait = default, breaker, current_wait
        self._store = default.get_group_store()
        self.checks_begun = 0  # begun by this rank
        self._caller, self._stopped = threading.get_ident(), threading.Event()
        # A thread of its own, because the store blocks when its server is frozen.
        self._thread = threading.Thread(target=self._run, name="shardfx-lone-calls", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        # A thread that is inside torch when Python exits aborts the process.
        self._thread.join(_PERIOD_SECONDS)

    def _run(self) -> None:
        before: object = None
        heard = None
        # Once the store or the group is gone, the timeout takes over.
        with contextlib.suppress(RuntimeError):
            for tick in itertools.count():
                if self._stopped.wait(_PERIOD_SECONDS) or self._default is not dist.group.WORLD:
                    return
                wait, collective = self._current_wait(), self._script_collective()
                now = id(wait) if wait else collective
                if not now or now != before:
                    before, heard = now, None
                elif collective:
                    self._store.set(_KEY, f"{self._breaker.rank} {collective} {self.checks_begun} {tick}")
                elif self._store.check([_KEY]):
                    # Only news that changes is of a rank that is still there.
                    earlier, heard = heard, self._store.get(_KEY).decode()
                    if earlier not in (None, heard):
                        self._judge(*heard.split()[:-1])

    def _script_collective(self) -> str:
        """Like `barrier 7`, if the script's thread is in a collective of the default group."""
        frame: FrameType | None = sys._current_frames().get(self._caller)
        if frame is None or frame.f_code.co_filename != _COLLECTIVES_FILE:
            return ""
        name = frame.f_code.co_name
        on_default = frame.f_locals.get("group", ...) in (None, self._default)
        is_collective = on_default and "send" not in name and "recv" not in name
        return f"{name} {collectives_begun(self._default)}" if is_collective else ""

    def _judge(self, rank: str, name: str, collectives: str, checks_begun: str) -> None:
        if int(checks_begun) < self.checks_begun and int(collectives) > collectives_begun(self._default):
            self._breaker.give_up(
                f"Rank {rank} is not coming: it waits for rank {self._breaker.rank} in the script's own "
                f"torch.distributed.{name}. {SAME_CALLS}"
            )
