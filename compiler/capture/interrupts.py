"""Holds Ctrl-C back during a trace. torch calls Python from C++ there, and aborts on some exceptions."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

_SAME_PRESS_SECONDS = 1.0  # torchrun forwards the signal that the terminal has also sent


@contextlib.contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Raise `KeyboardInterrupt` after the block, or at once on a second press, in case the model hangs."""
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_default or threading.current_thread() is not threading.main_thread():
        yield
        return
    presses: list[float] = []

    def remember(*_: object) -> None:
        presses.append(time.monotonic())
        if presses[-1] - presses[0] > _SAME_PRESS_SECONDS:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, remember)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if presses:
            raise KeyboardInterrupt
