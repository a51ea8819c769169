"""Lets the ranks wait for a slow disk, and name one that has stopped.

A rank that reads or writes for longer than `timeout` would look frozen to those that are done. So a thread
answers roll calls for it, with the time since its disk last answered. The ranks wait for as long as all make
progress. If one makes none for `timeout` seconds they all raise, and are still in step.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from shardfx.compiler.errors import RunError
from shardfx.runtime.cluster.failures import named
from shardfx.runtime.cluster.world import World

_PERIOD_SECONDS = 5.0


class Disk:
    """The files at `path`, as one call on one rank works on them."""

    def __init__(self, world: World, call: str, path: Path) -> None:
        self._world, self._call, self._path = world, call, path
        self._answered = time.monotonic()
        self._failure: Exception | None = None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Around work on files that each rank does alone. All raise if any fails in it."""
        done, own_error = threading.Event(), None
        self.progress()
        thread = threading.Thread(target=self._answer, args=(done,), name="shardfx-disk", daemon=True)
        thread.start()
        try:
            yield
        except Exception as error:
            own_error = error
        finally:
            done.set()
            thread.join()
        self.progress()
        with self._world.roll_call(self._call):
            if own_error is not None:
                raise own_error

    def progress(self) -> None:
        """Note that the disk has answered. Raises if the ranks have given up meanwhile."""
        if self._failure is not None:
            raise self._failure
        self._answered = time.monotonic()

    def _answer(self, done: threading.Event) -> None:
        world, busy = self._world, {0: 0.0}
        try:
            while busy:
                finished = done.wait(min(_PERIOD_SECONDS, world.timeout / 4))
                with world.roll_call(self._call) as roll:
                    roll.note = None if finished else time.monotonic() - self._answered
                busy = {rank: seconds for rank, seconds in enumerate(roll.notes) if seconds is not None}
                if stuck := [rank for rank, seconds in busy.items() if seconds > world.timeout]:
                    raise RunError(
                        f"The disk is too slow: in {self._call}, {named(stuck)} waited over "
                        f"{world.timeout:g} s for one read or write at {self._path}. What was saved there "
                        "is not damaged. Check that file system, or pass a larger `timeout` to "
                        "shardfx.compile."
                    )
        except Exception as error:
            self._failure = error
