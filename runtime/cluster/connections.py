"""Creates this process's process groups, and destroys them at exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import ClassVar

import torch
import torch.distributed as dist

from shardfx.compiler.torch_private import before_groups_end, lazy_nccl_options, set_nccl_device
from shardfx.runtime.cluster.consistency import ExpectedValues, Pace
from shardfx.runtime.cluster.deferred import Deferred
from shardfx.runtime.cluster.lone_calls import LoneCallDetector
from shardfx.runtime.cluster.lone_reads import LoneReads
from shardfx.runtime.cluster.rendezvous import connecting_on_demand, start_default_group
from shardfx.runtime.transport.failures import FailureBreaker
from shardfx.runtime.transport.pending import Group
from shardfx.runtime.transport.watchdog import Watchdog

# NCCL's watchdog ends the process, so it must come after our own message.
_WATCHDOG_DELAY_SECONDS = 10.0

Partition = tuple[tuple[int, ...], ...]


class Connections:
    """What all sharded models of a process share, for as long as its default group lives."""

    current: ClassVar[Connections | None] = None

    def __init__(self, timeout: float, may_share_gpus: bool) -> None:
        self.owns_default = not dist.is_initialized()
        if self.owns_default:
            start_default_group(timeout, may_share_gpus)
        assert dist.group.WORLD is not None
        self.default = dist.group.WORLD
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.breaker = FailureBreaker(self.rank, self.size, self.default.get_group_store())
        self._process = os.getpid()
        self.models = 0
        self._timeout = timeout
        self._groups: dict[tuple[Partition, str, torch.device | None], dist.ProcessGroup | None] = {}
        # All consistency checks share a group, so that calls on different models are found to differ.
        with connecting_on_demand(self.size) as on_demand:
            self.control = self._new_group(tuple(range(self.size)), "gloo", timeout)
        self.breaker.protect(self.control, connected=not on_demand)
        self.watchdog = Watchdog(self.breaker)
        self.deferred = Deferred()
        self.reads = LoneReads(Pace(), self.deferred)
        self.lone_calls = LoneCallDetector(self.default, self.breaker, self.reads, lambda: self.watchdog.wait)
        self.late_values: list[ExpectedValues] = []  # about GPU tensors of earlier calls, for the next check
        atexit.register(self._exit)

    @classmethod
    def get(cls, timeout: float, may_share_gpus: bool) -> Connections:
        if cls.current is not None and cls.current.default is not dist.group.WORLD:
            cls.current.close()
        if cls.current is None:
            cls.current = cls(timeout, may_share_gpus)
        return cls.current

    def use_gpu(self, device: torch.device) -> None:
        """Have the script's own collectives use this rank's GPU, if shardfx made the default group."""
        if self.owns_default and "nccl" in dist.get_backend_config():
            set_nccl_device(self.default, device)

    def group(self, partition: Partition, use: str, gpu: torch.device | None) -> dist.ProcessGroup | None:
        """Return this rank's group in `partition`, on Gloo without `gpu`. All ranks call in one order."""
        key = (partition, use, gpu)
        if key not in self._groups:
            self._groups[key] = None
            for ranks in partition:
                group = self._new_group(ranks, "nccl" if gpu else "gloo", self._timeout)
                if self.rank in ranks:
                    self._groups[key] = group
                    self.breaker.protect(group, on_gpu=gpu is not None)
                    if gpu:
                        set_nccl_device(group, gpu)
        return self._groups[key]

    def use_timeout(self, timeout: float) -> None:
        """Give the backends the timeout of the model that is called now, since models share the groups."""
        if timeout != self._timeout:
            self._timeout = timeout
            self.control.set_timeout(_backend_limit("gloo", timeout))
            for (_, _, gpu), group in self._groups.items():
                if group is not None:
                    group.set_timeout(_backend_limit("nccl" if gpu else "gloo", timeout))

    def serve_reads(self, control: Group) -> None:
        """Keep this process from ending while another rank may still read a model's tensors on its own."""
        if self.size > 1:
            if self.reads.control is None:
                before_groups_end(lambda: self.reads.leave("destroy"))
            self.reads.control = control

    def _exit(self) -> None:
        try:
            if os.getpid() == self._process:
                self.reads.leave("exit")
        finally:
            self.close()

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child, which has none of the threads
            return
        atexit.unregister(self._exit)
        Connections.current = None
        self.reads.close()
        self.watchdog.stop()
        self.lone_calls.stop()
        self.breaker.release_graphs()
        if self.owns_default and self.default is dist.group.WORLD and not self.breaker.tripped:
            dist.destroy_process_group()

    def _new_group(self, ranks: tuple[int, ...], backend: str, timeout: float) -> dist.ProcessGroup:
        limit = _backend_limit(backend, timeout)
        options = lazy_nccl_options() if backend == "nccl" else None
        started = time.monotonic()
        try:
            with _unbound(self.default), _batch_scheduling(backend):
                group: dist.ProcessGroup = dist.new_group(
                    list(ranks), timeout=limit, backend=backend, pg_options=options
                )
        except RuntimeError as error:
            peers = tuple(rank for rank in ranks if rank != self.rank)
            raise self.breaker.lost("making a process group", peers, timeout, started) from error
        return group


def _backend_limit(backend: str, timeout: float) -> timedelta:
    return timedelta(seconds=timeout + (_WATCHDOG_DELAY_SECONDS if backend == "nccl" else 0.0))


@contextlib.contextmanager
def _unbound(default: dist.ProcessGroup) -> Iterator[None]:
    """Unbind the default group from its device inside the block.

    If the script passed `device_id`, torch would have all ranks split its communicator for every group.
    """
    device, default.bound_device_id = default.bound_device_id, None
    try:
        yield
    finally:
        default.bound_device_id = device


@contextlib.contextmanager
def _batch_scheduling(backend: str) -> Iterator[None]:
    """Give threads that start inside the block `SCHED_BATCH`, so that waking up preempts no other thread.

    Otherwise Gloo's I/O thread takes the core from a sender that holds the link's lock, and spins on it.
    """
    with contextlib.ExitStack() as stack:
        if backend == "gloo" and sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # a sandbox may forbid it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
