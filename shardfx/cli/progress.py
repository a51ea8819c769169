"""Tell the user what a slow command is doing. A quick one says nothing."""

from __future__ import annotations

import threading
import time
from typing import Self, TextIO


class Progress:
    """On a terminal, one line with a clock that is wiped at the end. Elsewhere, a line for each slow step."""

    def __init__(self, stream: TextIO, tick_seconds: float = 1.0) -> None:
        self._stream, self._tick_seconds = stream, tick_seconds
        self._step = self._shown = ""
        self._lock, self._finished = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._tick, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._thread.join()
        self._write("")

    def step(self, text: str) -> None:
        self._step = text

    def say(self, text: str) -> None:
        """Print a line that stays."""
        self._write(text + "\n")

    def _tick(self) -> None:
        start = time.monotonic()
        while not self._finished.wait(self._tick_seconds):
            if self._stream.isatty():
                self._write(f"{self._step}... {time.monotonic() - start:.0f} s")
            elif self._shown != self._step:
                self._shown = self._step
                self.say(f"{self._shown}...")

    def _write(self, text: str) -> None:
        with self._lock:
            self._stream.write("\r\x1b[K" * self._stream.isatty() + text)
            self._stream.flush()
