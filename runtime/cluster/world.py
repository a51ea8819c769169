"""The ranks of a job, and the process groups between them."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardfx.compiler.errors import CompileError, RunError
from shardfx.compiler.ir.checksums import Fingerprint
from shardfx.compiler.ir.collectives import Exchange
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.runtime.cluster.connections import Connections, Partition
from shardfx.runtime.cluster.consistency import ConsistencyCheck, ExpectedValues, consistency_check
from shardfx.runtime.cluster.devices import Requested, claim_gpu, parse_device
from shardfx.runtime.cluster.host_link import HostLink
from shardfx.runtime.cluster.lone_reads import Read
from shardfx.runtime.transport.base import broadcast
from shardfx.runtime.transport.failures import SAME_CALLS
from shardfx.runtime.transport.pending import Group, PendingOps


@dataclass(frozen=True)
class Sent:
    """An exchange that was started, and the bytes that it handed to the network."""

    exchange: Exchange
    sent_bytes: int


class World:
    """One sharded model's view of the job: this rank, its device, and the ways to reach the others."""

    def __init__(self, device: Requested, timeout: float) -> None:
        self._connections = connections = Connections.get(timeout, may_share_gpus=device is not None)
        self.rank, self.size, self.timeout = connections.rank, connections.size, timeout
        self.control = self._wrap(connections.control, tuple(range(self.size)), on_gpu=False)
        self.deferred, self.reads = connections.deferred, connections.reads
        self.is_script_thread = connections.lone_calls.is_script_thread
        self.log: list[Sent] | None = None
        self.recorder: Any = None  # inside `profile`, a `Recorder`
        self._groups: dict[Axes | tuple[int, int], Group] = {}
        self._links: set[tuple[int, int]] = set()
        self._identity = ExpectedValues(
            "called different sharded models",
            "Every rank must compile and call its models in the same order.",
            {"model": f"number {connections.models + 1}"},
        )
        with self.consistency_check("compile") as check:
            self.device = parse_device(device)
            transport = os.environ.get("SHARDFX_TRANSPORT", "")
            if transport not in ("", "native"):
                raise RunError(f'SHARDFX_TRANSPORT is "{transport}". Set it to "native", or unset it.')
            settings = {"device": self.device.type, "timeout": f"{timeout:g}", "SHARDFX_TRANSPORT": transport}
            check.require("have different settings", "Give all ranks the same.", settings)
        self.on_nccl = False
        if self.device.type == "cuda":
            self.device, gpu_each = claim_gpu(
                self.device, self.rank, device is not None, lambda: self.consistency_check("compile")
            )
            connections.use_gpu(self.device)
            # NCCL refuses ranks that share a GPU. They talk over Gloo, through the host's memory.
            self.on_nccl = gpu_each and dist.is_nccl_available()
        # Counted only now, so that the ranks still agree after one of them tried to compile alone.
        self.number = connections.models = connections.models + 1
        self.native = self.on_nccl or transport == "native"
        self.wire_device = self.device if self.on_nccl else torch.device("cpu")
        self.host_link = HostLink(self.device)
        self.reservation: torch.Tensor | None = None  # see `reserve`
        self.has_exceeded_budget = False

    @contextlib.contextmanager
    def consistency_check(self, call: str, read: Read | None = None) -> Iterator[ConsistencyCheck]:
        """Run a block of local work, and then raise on all ranks if any failed in it, or if they differ.

        With `read`, the other ranks need not make this call. Test `read.is_alone` afterwards.
        """
        connections = self._connections
        if connections.default is dist.group.WORLD:
            connections.use_timeout(self.timeout)
        elif read is not None and self.reads.control is not None:
            call += f" on rank {self.rank}"  # only the control group is left, so each rank reads alone
        else:
            raise RunError(f"{call} was called after the process group was destroyed. Destroy it last.")
        if torch.compiler.is_compiling():
            raise CompileError(
                "this calls a sharded model from inside a trace. Put both models in one nn.ModuleDict and "
                "compile that, or compile each with autograd=True and chain them outside."
            )
        late, connections.late_values = connections.late_values, []

        def is_alone() -> bool:
            return read is not None and read.is_alone

        exchange = functools.partial(self.reads.exchange, call=call, read=read)
        if self.recorder is not None and call != "compiling":
            exchange = self.recorder.waiting_in(exchange)
        try:
            with (
                self.compiling() if call == "compiling" else contextlib.nullcontext(),
                consistency_check(
                    self.control, call, [self._identity, *late], self.deferred, exchange, is_alone
                ) as check,
            ):
                yield check
        finally:
            if is_alone():  # the other ranks still have theirs to compare
                connections.late_values = late + connections.late_values

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Enclose work that a steady step does not do. A profile records it as one span."""
        recorder, self.recorder = self.recorder, None
        if recorder is not None:
            recorder.end_span("script", "")
        try:
            yield
        finally:
            self.recorder = recorder
            if recorder is not None:
                recorder.end_span("compile", "")

    def serve_reads(self, has_shards: bool = True) -> None:
        """Let ranks read alone from now on. All ranks must call this."""
        self.reads.has_shards |= has_shards
        self._connections.serve_reads(self.control)

    @contextlib.contextmanager
    def postponed_check(self, call: str) -> Iterator[ConsistencyCheck]:
        """Like `consistency_check`, but nothing is sent now. The next check compares the values."""
        check = ConsistencyCheck([])
        check.require("made different calls", SAME_CALLS, {"an earlier call": call})
        yield check
        self._connections.late_values += check.required
        for action in check.afterwards:
            action()

    def compare_values(
        self,
        check: ConsistencyCheck,
        message: str,
        advice: str,
        among: Sequence[int],
        tensors: Mapping[str, torch.Tensor],
        wait: bool = False,
        investigate: Callable[[], None] | None = None,
    ) -> None:
        """Require `tensors` to be equal on the ranks of `among`, or on all if that is empty.

        `check` compares the tensors in host memory. Unless the host may `wait`, a later check compares the
        tensors on a GPU, once their fingerprints have reached the host on every rank. `investigate` is as in
        `ExpectedValues`, and must compare the GPU tensors too.
        """
        is_alone = len(among or self.control.ranks) == 1
        fingerprints = {} if is_alone else {name: Fingerprint(tensor) for name, tensor in tensors.items()}
        late = {
            name: fingerprint
            for name, fingerprint in fingerprints.items()
            if fingerprint.on_device and not wait
        }
        texts = {name: "on the GPU" if name in late else str(fingerprints[name]) for name in fingerprints}

        def look_closer() -> None:
            late.clear()
            assert investigate
            investigate()

        check.require(message, advice, texts, among=among, investigate=investigate and look_closer)

        def report() -> None:
            sums = {name: str(fingerprint) for name, fingerprint in late.items()}
            self._connections.late_values.append(
                ExpectedValues(f"{message} a few calls ago", advice, sums, among=among)
            )

        # On every rank, also if this one has nothing on its GPU, so that all keep the same queue.
        if self.device.type == "cuda":
            check.afterwards.append(lambda: self.deferred.add(list(late.values()), report))

    def abort_on_error(self, activity: str) -> contextlib.AbstractContextManager[None]:
        """Return a context for code that communicates. An exception in it ends the other ranks' waits."""
        return self._connections.breaker.abort_on_error(activity)

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Sent]]:
        """Yield a list that collects the exchanges which this rank starts inside the block, in order."""
        self.log = []
        try:
            yield self.log
        finally:
            self.log = None

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy `tensor` to this rank's device without waiting. The caller may change the source at once."""
        if tensor.is_cpu and self.device.type == "cuda":
            # From pageable memory CUDA may wait for the stream, and pinned memory it reads only later.
            staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            return staged.to(self.device, non_blocking=True)
        return tensor.to(self.device)

    def broadcast_bytes(self, activity: str, data: bytes, length: int, root: int) -> bytearray:
        """Return the `data` of rank `root`. All ranks must know its `length`."""
        buffer = bytearray(data if self.rank == root else length)
        with self.abort_on_error(activity):
            broadcast(
                self.everyone(on_host=True), activity, torch.frombuffer(buffer, dtype=torch.uint8), root
            )
        return buffer

    def everyone(self, on_host: bool = False) -> Group:
        """Return the group of all ranks, for tensors on `wire_device` or the host. All ranks must call."""
        if on_host and self.on_nccl:
            return self.control
        group = self._connect((tuple(range(self.size)),), "collectives", self.on_nccl)
        assert group is not None
        return group

    def over(self, mesh: Mesh, axes: Axes) -> Group:
        """Return this rank's group over `axes`. All ranks must make the first call for `axes` together."""
        if axes not in self._groups:
            group = self._connect(_partition(mesh, axes), "collectives", self.on_nccl)
            assert group is not None
            self._groups[axes] = group
            if self.on_nccl and group.others:
                # NCCL connects at first use and blocks meanwhile, which is safe only in this common order.
                pending = PendingOps(group, f"connecting the ranks over {', '.join(axes)}")
                pending.collective(
                    group.backend.allreduce, [torch.zeros(1, device=self.device)], sent_bytes=0
                )
                pending.wait()
        return self._groups[axes]

    def host_group(self, partition: Partition) -> Group:
        """Return this rank's group in `partition`, for consistency checks. All ranks must call."""
        if len(partition) == 1:
            return self.control
        if len(partition) == self.size:  # which sends nothing
            return self._wrap(self.control.backend, (self.rank,), on_gpu=False)
        group = self._connect(partition, "checks", on_gpu=False)
        assert group is not None
        return group

    def has_groups(self, groups: Iterable[Axes], links: Iterable[tuple[int, int]]) -> bool:
        return all(map(self._groups.__contains__, groups)) and self._links.issuperset(links)

    def connect(
        self, mesh: Mesh, groups: Iterable[Axes], links: Iterable[tuple[int, int]], pipeline_axis: str | None
    ) -> None:
        """Make the groups over these axes, and between these stages. All ranks call this together."""
        with self.compiling():
            for axes in groups:
                self.over(mesh, axes)
            for link in links:
                assert pipeline_axis is not None
                self._link(mesh, pipeline_axis, link)
                self._links.add(link)

    def group_for(self, mesh: Mesh, exchange: Exchange) -> Group:
        collective = exchange.collective
        if collective.peer is None:
            return self._groups[collective.axes]
        here = mesh.coordinates(self.rank)[collective.axes[0]]
        return self._groups[(here, collective.peer) if collective.kind == "send" else (collective.peer, here)]

    def _link(self, mesh: Mesh, axis: str, link: tuple[int, int]) -> None:
        """Make a group for one direction between two stages. NCCL runs a group's transfers one by one."""
        partition = tuple(tuple(ranks[end] for end in sorted(link)) for ranks in _partition(mesh, (axis,)))
        group = self._connect(partition, "up" if link[0] < link[1] else "down", self.on_nccl)
        if group is not None and link not in self._groups:
            self._groups[link] = group
            pending = PendingOps(group, f"connecting stage {link[0]} to stage {link[1]}")
            post = pending.send if mesh.coordinates(self.rank)[axis] == link[0] else pending.receive
            post(torch.zeros(1, device=self.wire_device), 1 - group.member)
            pending.wait()

    def _connect(self, partition: Partition, use: str, on_gpu: bool) -> Group | None:
        backend = self._connections.group(partition, use, self.device if on_gpu else None)
        if backend is None:
            return None
        return self._wrap(backend, next(ranks for ranks in partition if self.rank in ranks), on_gpu)

    def _wrap(self, backend: dist.ProcessGroup, ranks: Sequence[int], on_gpu: bool) -> Group:
        shared = self._connections
        member = ranks.index(self.rank)
        return Group(backend, tuple(ranks), member, on_gpu, self.timeout, shared.breaker, shared.watchdog)


def _partition(mesh: Mesh, axes: Axes) -> Partition:
    firsts = mesh.group(tuple(axis for axis in mesh.axes if axis not in axes), 0)
    return tuple(mesh.group(axes, first) for first in firsts)
