"""Writes a checkpoint from a thread while training goes on. A process has at most one such save at a time.

The threads of all ranks coordinate through the job's rendezvous store. They use no process group, so they
cannot disturb the order of training's collectives, and they can finish after the script has destroyed its
groups.
"""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401 (see `_wait_at_exit`)
import contextlib
import functools
import json
import logging
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.disk import explaining_os_errors
from shardfx.runtime.checkpoint.index import Key
from shardfx.runtime.checkpoint.storage import Location
from shardfx.runtime.checkpoint.values import map_tensors
from shardfx.runtime.checkpoint.write import Contents, write
from shardfx.runtime.cluster.world import World
from shardfx.runtime.transport.failures import named, summary

_LONGEST_POLL_SECONDS = 0.2
_FAREWELL_SECONDS = 10.0
# Host buffers for the shards. They are reused from save to save, and live as long as the sharded model.
_BUFFERS: weakref.WeakKeyDictionary[World, dict[Key, torch.Tensor]] = weakref.WeakKeyDictionary()


class HostCopy:
    """A copy of a checkpoint's contents in host memory.

    Copies from a GPU are queued on the current stream, so the host does not wait for them, and later kernels
    cannot overtake them.
    """

    def __init__(self, contents: Contents, world: World) -> None:
        self._devices: set[torch.device] = set()
        self._spare, self._buffers = _BUFFERS.pop(world, {}), dict[Key, torch.Tensor]()
        with torch.inference_mode(False), torch.no_grad():
            self.contents = replace(
                contents,
                parts={
                    key: replace(part, local=self._copy_shard(key, part.local))
                    for key, part in contents.parts.items()
                },
                values=map_tensors(contents.values, self._copy),
                per_rank=map_tensors(contents.per_rank, self._copy),
                frozen={key: (meta, self._copy(term)) for key, (meta, term) in contents.frozen.items()},
            )
        self._spare.clear()
        self._events = [
            torch.cuda.current_stream(device).record_event()
            for device in self._devices
            if device.type == "cuda"
        ]

    def is_ready(self) -> bool:
        return all(event.query() for event in self._events)

    def recycle(self, world: World) -> None:
        """Hand the buffers to the next snapshot. Call this only once nothing reads them."""
        _BUFFERS[world] = self._buffers

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        self._devices.add(tensor.device)
        return tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)

    def _copy_shard(self, key: Key, shard: torch.Tensor) -> torch.Tensor:
        self._devices.add(shard.device)
        buffer = self._spare.pop(key, None)
        if buffer is None or (buffer.shape, buffer.dtype) != (shard.shape, shard.dtype):
            buffer = torch.empty_like(shard, device="cpu", pin_memory=shard.is_cuda)
        self._buffers[key] = buffer
        return buffer.copy_(shard, non_blocking=shard.is_cuda)


class BackgroundSave:
    """A save that is being written in the background. `shardfx.save(..., background=True)` returns it."""

    _latest: ClassVar[BackgroundSave | None] = None

    def __init__(self, snapshot: HostCopy, path: Location, world: World, name: str) -> None:
        self._ranks = _StoreCoordinator(world, path, name)
        self._process, self._path = os.getpid(), path
        self._finished, self._lock = threading.Event(), threading.Lock()
        self._callbacks: list[Callable[[], object]] | None = []  # None once all have been called
        self._is_committed = False
        self._error: BaseException | None = None
        self._is_reported = False
        _wait_at_exit()
        self._thread = threading.Thread(
            target=self._run, args=(snapshot, world), name="shardfx-save", daemon=True
        )
        self._thread.start()
        BackgroundSave._latest = self

    def done(self) -> bool:
        """Return whether the save has ended, in success or failure, so that `wait` would not block."""
        return self._finished.is_set()

    def wait(self) -> None:
        """Block until the checkpoint is complete, or raise `RunError` if the save failed on any rank.

        Any rank may call this, whether or not the others do.
        """
        self._join()
        if self._error is not None:
            self._is_reported = True
            raise RunError(f"The background save to {self._path} failed. {self._error}") from self._error

    def when_committed(self, callback: Callable[[], object]) -> None:
        """Call `callback` as soon as the checkpoint is complete, and never if the save fails.

        Use it to delete an older checkpoint. Callbacks run in order, and maybe on another thread, so they
        must not use collectives.
        """
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
                return
        callback()

    def _join(self) -> None:
        if threading.current_thread() is self._thread:  # a callback, as one that calls `has_checkpoint`
            return
        while not self._finished.wait(_LONGEST_POLL_SECONDS):
            # The thread cannot notice that it is stuck in a write.
            if not self._is_committed and (error := self._ranks.give_up_if_stuck()):
                self._error = error
                self._finished.set()

    def _run(self, snapshot: HostCopy, world: World) -> None:
        try:
            with contextlib.closing(self._ranks):
                while not snapshot.is_ready():
                    time.sleep(0.001)
                try:
                    write(snapshot.contents, self._path, world, self._ranks)
                finally:
                    snapshot.recycle(world)
            self._is_committed = True
            while (callback := self._next_callback()) is not None:
                callback()
        except BaseException as error:
            self._error = error
            if world.rank == 0:
                logging.getLogger("shardfx").error("The background save to %s failed. %s", self._path, error)
        finally:
            self._finished.set()

    def _next_callback(self) -> Callable[[], object] | None:
        with self._lock:
            self._callbacks = self._callbacks or None
            return self._callbacks.pop(0) if self._callbacks else None


def wait_for_previous(*, report: bool = True) -> None:
    """Wait for this process's background save. With `report`, raise its error if nothing has yet."""
    latest = BackgroundSave._latest
    if latest is not None and latest._process == os.getpid():  # a forked child has no writer thread
        if report and not latest._is_reported:
            latest.wait()
        latest._join()


@functools.cache
def _wait_at_exit() -> None:
    def finish() -> None:
        try:
            wait_for_previous()
        except RunError as error:
            print(f"shardfx.RunError: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # Python ignores an exception here, and would report success

    # Unlike `atexit`, this also runs in children of multiprocessing. It runs before the hook that shuts down
    # thread pools, which object store clients need, because that hook was registered earlier.
    threading._register_atexit(finish)  # type: ignore[attr-defined]


class _StoreCoordinator:
    """A `Coordinator` on the rendezvous store. It polls, because a blocking call would lock the store."""

    def __init__(self, world: World, path: Location, name: str) -> None:
        self._store = PrefixStore(f"shardfx/save/{name}", world.control.backend.get_group_store())
        self._rank, self._size, self._timeout, self._path = world.rank, world.size, world.timeout, path
        self._breaker = world.control.breaker
        self._step = 0
        self._last_progress = self._last_heartbeat = time.monotonic()
        self._given_up: RunError | None = None

    def run(self, work: Callable[[], Any]) -> Any:
        self._step += 1
        own_error = None
        try:
            with explaining_os_errors("save", self._path):
                result = work()
            if self._rank == 0:
                self._store.set(f"result {self._step}", json.dumps(result))
        except Exception as error:
            own_error = error
            self._store.compare_set(f"error {self._step}", "", f"Rank {self._rank} raised {summary(error)}")
        self._store.add(f"rank {self._rank}", 1)
        self._store.add(f"arrived {self._step}", 1)
        self._wait_for_all()
        if own_error is not None:
            raise own_error
        self._check_others()
        return json.loads(self._store.get(f"result {self._step}"))

    def progress(self) -> None:
        if self._given_up is not None:
            raise self._given_up
        self._last_progress = time.monotonic()
        if self._last_progress - self._last_heartbeat > min(1.0, self._timeout / 4):
            self._last_heartbeat = self._last_progress
            self._store.add("heartbeats", 1)
            self._check_others()

    def give_up_if_stuck(self) -> RunError | None:
        """Return an error if this rank's writer has stopped making progress. Any thread may call this."""
        if time.monotonic() - self._last_progress > self._timeout:
            self._given_up = self._stall_error([self._rank])
        return self._given_up

    def close(self) -> None:
        """Delete the keys. Rank 0 may be serving the store, so it waits until the others are done with it."""
        with contextlib.suppress(RuntimeError):
            self._store.add("left", 1)
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while self._rank == 0 and time.monotonic() < deadline:
                self._last_progress = time.monotonic()
                if self._store.add("left", 0) == self._size:
                    steps = [
                        f"{kind} {step + 1}"
                        for kind in ("result", "arrived", "error")
                        for step in range(self._step)
                    ]
                    ranks = [f"rank {rank}" for rank in range(self._size)]
                    for key in ("left", "heartbeats", *steps, *ranks):
                        self._store.delete_key(key)
                    return
                time.sleep(0.005)

    def _wait_for_all(self) -> None:
        started = last_change = time.monotonic()
        before = None
        while (arrived := self._store.add(f"arrived {self._step}", 0)) < self._size:
            self._last_progress = now = time.monotonic()
            if (state := (arrived, self._store.add("heartbeats", 0))) != before:
                before, last_change = state, now
            # Once training has lost contact with a rank, waiting as long again would only delay the restart.
            elif now - last_change > min(self._timeout, 30.0 if self._breaker.tripped else math.inf):
                self._check_others()
                error = self._stall_error([rank for rank in range(self._size) if not self._has_arrived(rank)])
                self._store.compare_set(f"error {self._step}", "", str(error))
                raise error
            time.sleep(min(0.002 + (now - started) / 10, _LONGEST_POLL_SECONDS))

    def _has_arrived(self, rank: int) -> bool:
        return self._store.add(f"rank {rank}", 0) == self._step

    def _check_others(self) -> None:
        if self._store.check([f"error {self._step}"]):
            raise RunError(self._store.get(f"error {self._step}").decode())

    def _stall_error(self, ranks: list[int]) -> RunError:
        return RunError(
            f"No more progress from {named(ranks)}. Such a rank has died, or its storage "
            "has stopped responding. What was saved before is not damaged. If the storage is only slow, "
            "pass a larger `timeout` to shardfx.compile."
        )
