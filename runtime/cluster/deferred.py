"""Comparisons of values that are on a GPU, put off until they have reached the host on every rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shardfx.compiler.ir.checksums import Fingerprint


class Deferred:
    """Actions that wait for fingerprints. Every rank adds the same ones, and runs them at the same call.

    Each consistency check counts the ranks on which the oldest batch is not ready, and runs it if there are
    none. Actions added meanwhile form the next batch, so that batches finish while a GPU is still busy.
    """

    def __init__(self) -> None:
        self._queue: list[tuple[Sequence[Fingerprint], Callable[[], None]]] = []
        self._batch_size = 0

    def add(self, fingerprints: Sequence[Fingerprint], action: Callable[[], None]) -> None:
        self._queue.append((fingerprints, action))

    def is_ready(self) -> bool:
        self._batch_size = self._batch_size or len(self._queue)
        batch = self._queue[: self._batch_size]
        return all(fingerprint.is_ready() for fingerprints, _ in batch for fingerprint in fingerprints)

    def run_batch(self) -> None:
        batch, self._queue = self._queue[: self._batch_size], self._queue[self._batch_size :]
        self._batch_size = 0
        for _, action in batch:
            action()

    def restart(self) -> None:
        """Let the next check choose the batch again."""
        self._batch_size = 0

    def run_all(self) -> None:
        """Run every action now. The host waits for the GPU."""
        self._batch_size = len(self._queue)
        self.run_batch()
