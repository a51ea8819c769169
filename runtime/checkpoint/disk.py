"""Lets ranks wait for slow storage, and reports a rank whose storage has stopped responding.

A rank that reads or writes for longer than `timeout` would look frozen to the ranks that are done. So a
thread joins the consistency checks for it, and reports how long ago its last read or write finished. The
ranks wait as long as all of them make progress. If one makes none for `timeout` seconds, all raise, and they
can still communicate afterwards.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.storage import Location
from shardfx.runtime.cluster.world import World
from shardfx.runtime.transport.failures import named

_PERIOD_SECONDS = 5.0


class Disk:
    """Tracks one call's file operations at `path`, on one rank."""

    def __init__(self, world: World, call: str, path: Location) -> None:
        self._world, self._call, self._path = world, call, path
        self._last_progress = time.monotonic()
        self._failure: Exception | None = None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Wrap file operations that each rank does by itself. If any rank fails in them, all raise."""
        done, own_error = threading.Event(), None
        self.progress()
        thread = threading.Thread(target=self._report, args=(done,), name="shardfx-disk", daemon=True)
        thread.start()
        try:
            with explaining_os_errors(self._call, self._path):
                yield
        except Exception as error:
            own_error = error
        finally:
            done.set()
            thread.join()
        self.progress()
        with self._world.consistency_check(self._call):
            if own_error is not None:
                raise own_error

    def run(self, work: Callable[[], Any]) -> Any:
        """Run `work` on every rank, and return rank 0's result, which must be JSON-like."""
        with self.working():
            result = work()
        with self._world.consistency_check(self._call) as check:
            check.payload = result if self._world.rank == 0 else None
        return check.payloads[0]

    def progress(self) -> None:
        """Record that a read or write has finished. Raises if the ranks have given up in the meantime."""
        if self._failure is not None:
            raise self._failure
        self._last_progress = time.monotonic()

    def _report(self, done: threading.Event) -> None:
        world, busy = self._world, {0: 0.0}
        try:
            while busy:
                finished = done.wait(min(_PERIOD_SECONDS, world.timeout / 4))
                with world.consistency_check(self._call) as check:
                    check.payload = None if finished else time.monotonic() - self._last_progress
                busy = {rank: seconds for rank, seconds in enumerate(check.payloads) if seconds is not None}
                if stalled := [rank for rank, seconds in busy.items() if seconds > world.timeout]:
                    raise RunError(
                        f"The disk is too slow: in {self._call}, {named(stalled)} waited over "
                        f"{world.timeout:g} s for one read or write at {self._path}. What was saved there "
                        "before is not damaged. Check that file system, or pass a larger `timeout` to "
                        "shardfx.compile."
                    )
        except Exception as error:
            self._failure = error


@contextlib.contextmanager
def explaining_os_errors(call: str, path: Location) -> Iterator[None]:
    """Turn an error of the storage into a `RunError` that says what is safe and what to do."""
    try:
        yield
    except OSError as error:
        if not call.startswith("save"):
            raise RunError(f"Cannot read {path}: {error}") from error
        raise RunError(
            f"Cannot save to {path}: {error}. What was saved there before is not damaged. Check the free "
            "space and the permissions, or choose another path, and save again."
        ) from error
