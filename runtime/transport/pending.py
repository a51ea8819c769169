"""Starts and awaits all of shardfx's communication, so that each failure can name its purpose."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import nccl_has_failed
from shardfx.runtime.transport.failures import FailureBreaker
from shardfx.runtime.transport.watchdog import Queued, Watchdog


@dataclass(frozen=True)
class Group:
    """A process group, with what it takes to report its failures."""

    backend: dist.ProcessGroup
    ranks: tuple[int, ...]  # ascending
    member: int  # this rank's place among them
    on_gpu: bool  # whether a wait blocks the current CUDA stream instead of the host
    timeout: float
    breaker: FailureBreaker
    watchdog: Watchdog
    tag: int = 0  # a send meets only a receive with the same tag
    others: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "others", self.ranks[: self.member] + self.ranks[self.member + 1 :])


class PendingOps:
    """Operations on one group that are under way for one purpose.

    It holds their tensors until they complete. On a GPU the current stream has waited for NCCL's by then, so
    the allocator may reuse a collective's memory at once. Before 2.16, torch marks that of a send or a
    receive with `record_stream`, so it comes free only when the GPU has got that far.
    """

    __slots__ = ("_activity", "_group", "_operations", "_started", "sent_bytes")

    def __init__(self, group: Group, activity: str) -> None:
        self._group = group
        self._activity = activity
        self._operations: list[tuple[dist.Work, tuple[int, ...], object]] = []
        self._started = time.monotonic()
        self.sent_bytes = 0

    def send(self, tensor: torch.Tensor, member: int) -> None:
        self.sent_bytes += tensor.nbytes
        self._transfer(self._group.backend.send, tensor, member)

    def receive(self, tensor: torch.Tensor, member: int) -> None:
        self._transfer(self._group.backend.recv, tensor, member)

    def collective(self, method: Callable[..., dist.Work], *arguments: Any, sent_bytes: int) -> None:
        """Start a method of the process group, which sends `sent_bytes` under a ring algorithm."""
        self.sent_bytes += sent_bytes
        self._post(method, self._group.others, *arguments)

    def wait(self) -> None:
        if self._group.on_gpu:
            self._wait_on_stream()
        else:
            self._wait_on_host()
        self._operations.clear()

    def _transfer(self, method: Callable[..., dist.Work], tensor: torch.Tensor, member: int) -> None:
        assert tensor.is_contiguous()  # or Gloo would send the wrong elements without an error
        group = self._group
        if not group.on_gpu and sys.platform == "linux":
            # Gloo's I/O thread spins if this one's time slice ends while it holds the link's lock.
            os.sched_yield()
        self._post(method, (group.ranks[member],), [tensor], member, group.tag)
        group.breaker.links[group.backend].add(member)

    def _post(self, method: Callable[..., dist.Work], peers: tuple[int, ...], *arguments: Any) -> None:
        try:
            self._operations.append((method(*arguments), peers, arguments))
        except RuntimeError as error:
            # Gloo refuses a closed link, and NCCL a failed group. Any other refusal is about the arguments.
            is_lost = method.__name__ in ("send", "recv") or isinstance(error, dist.DistError)
            if is_lost or (self._group.on_gpu and nccl_has_failed(self._group.backend)):
                raise self._lost(peers) from error
            raise

    def _wait_on_host(self) -> None:
        group = self._group
        deadline = time.monotonic() + group.timeout
        try:
            for work, peers, _ in self._operations:
                group.watchdog.wait = work
                try:
                    work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
                except RuntimeError as error:
                    raise self._lost(peers) from error
        finally:
            group.watchdog.wait = None

    def _wait_on_stream(self) -> None:
        for work, peers, _ in self._operations:
            try:
                work.wait()
            except RuntimeError as error:
                raise self._lost(peers) from error
        if self._operations and not torch.cuda.is_current_stream_capturing():
            # The watchdog watches an event, because the work itself would keep its tensors alive.
            event = torch.cuda.Event()
            event.record()
            group = self._group
            group.watchdog.queue.append(Queued(self._activity, group.others, event.query, group.timeout))

    def _lost(self, peers: tuple[int, ...]) -> RunError:
        group, activity = self._group, self._activity
        if stuck := group.watchdog.oldest_unfinished():
            activity += f", while its GPU had not finished {stuck.activity}"
        return group.breaker.lost(activity, peers, group.timeout, self._started)
