"""A thread for the two things that a blocked main thread cannot do: obey Ctrl-C, and report a stuck GPU."""

from __future__ import annotations

import contextlib
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from shardfx.runtime.transport.failures import FailureBreaker, named

_PERIOD_SECONDS = 0.5


@dataclass(frozen=True)
class Queued:
    """A communication that is queued on a GPU."""

    activity: str
    peers: tuple[int, ...]
    finished: Callable[[], bool]
    timeout: float


class Watchdog:
    def __init__(self, breaker: FailureBreaker) -> None:
        self._breaker = breaker
        self.wait: object | None = None  # a token for the wait in which the main thread is blocked
        self.queue: deque[Queued] = deque()
        self._signals, self._wakeup = socket.socketpair()
        self._signals.settimeout(_PERIOD_SECONDS)
        self._wakeup.setblocking(False)
        self._stopping = False
        self._hears_signals = _listen_for_signals(self._wakeup)
        self._thread = threading.Thread(target=self._run, name="shardfx-watchdog", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self._wakeup.send(b"\0")
        self._thread.join()
        if self._hears_signals and (current := signal.set_wakeup_fd(-1)) != self._wakeup.fileno():
            signal.set_wakeup_fd(current)
        self._signals.close()
        self._wakeup.close()

    def oldest_unfinished(self) -> Queued | None:
        return next((queued for queued in self.queue.copy() if not queued.finished()), None)

    def _run(self) -> None:
        oldest: Queued | None = None
        deadline = 0.0
        while not self._stopping:
            with contextlib.suppress(TimeoutError):
                self._on_signals(self._signals.recv(64))
            while self.queue and self.queue[0].finished():
                self.queue.popleft()
            if self.queue and self.queue[0] is not oldest:
                oldest = self.queue[0]
                deadline = time.monotonic() + oldest.timeout
            if self.queue and oldest is not None and time.monotonic() > deadline:
                deadline = float("inf")
                print(
                    f"shardfx.RunError: Rank {self._breaker.rank} waited {oldest.timeout:g} s for "
                    f"{named(oldest.peers)} in {oldest.activity}. One of them has died or is frozen; see "
                    "their logs. NCCL's watchdog will now end this process.",
                    file=sys.stderr,
                    flush=True,
                )

    def _on_signals(self, numbers: bytes) -> None:
        # A script with a handler of its own means to carry on, to save a checkpoint perhaps.
        if signal.SIGINT not in numbers or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return
        # Python raises KeyboardInterrupt only once the wait is over, so end one that does not end by itself.
        wait = self.wait
        time.sleep(_PERIOD_SECONDS)
        if wait is not None and self.wait is wait:
            self._breaker.disconnect()


def _listen_for_signals(wakeup: socket.socket) -> bool:
    """Have Python write the number of each signal to `wakeup`, unless an event loop already gets them."""
    with contextlib.suppress(ValueError):  # outside the main thread
        taken = signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
        if taken == -1:
            return True
        signal.set_wakeup_fd(taken)
    return False
