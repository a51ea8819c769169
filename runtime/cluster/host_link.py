"""Copies between a rank's device and its host's memory, beside the step's compute.

A copy moves entire storages, and returns the same views of them, so strides and aliasing are unchanged.
Both ends are allocated on the step's stream and held until the wait, so no allocator can reuse them too
early. On a CPU device a copy is made at its wait, which is the latest that a GPU could make it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from shardfx.compiler.ir.collectives import Kind
from shardfx.runtime.cluster.host_memory import HostMemory


class InFlight(NamedTuple):
    results: list[Tensor]
    pairs: list[tuple[Tensor, Tensor]]  # the bytes of each target and its source
    done: torch.cuda.Event | None


class HostLink:
    def __init__(self, device: torch.device) -> None:
        self._device, self._memory = device, HostMemory(device)
        # A stream for each direction, since the link carries both at once.
        self._stream = functools.cache(lambda kind: torch.cuda.Stream(device))
        self._latest: dict[Kind, torch.cuda.Event] = {}
        # Tensors that a step on a GPU keeps on the host anyway, such as counts of rows.
        self._not_moved = WeakIdKeyDictionary()

    def empty_like(self, tensor: Tensor) -> Tensor:
        """Return lasting host memory for the values of a dense tensor."""
        if self._device.type == "cpu":
            return torch.empty_like(tensor, device="cpu")
        return _view(self._memory.take(tensor.nbytes, reuse=False), tensor)

    def start(self, kind: Kind, operands: Sequence[Tensor]) -> InFlight:
        on_gpu, uploads = self._device.type == "cuda", kind == "upload"
        targets: dict[UntypedStorage, UntypedStorage] = {}
        results = []
        for operand in operands:
            if operand in self._not_moved if uploads else on_gpu and operand.is_cpu:
                self._not_moved[operand] = None
                results.append(operand)
                continue
            if (source := operand.untyped_storage()) not in targets:
                nbytes = source.nbytes()
                targets[source] = (
                    torch.empty(nbytes, dtype=torch.uint8, device=self._device).untyped_storage()
                    if uploads
                    else self._memory.take(nbytes)
                )
            results.append(_view(targets[source], operand))
        pairs = [(_bytes_of(target), _bytes_of(source)) for source, target in targets.items()]
        if not on_gpu:
            return InFlight(results, pairs, None)
        stream = self._stream(kind)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            _copy(pairs)
        self._latest[kind] = stream.record_event()
        return InFlight(results, pairs, self._latest[kind])

    def wait(self, copy: InFlight) -> list[Tensor]:
        """Make the step's stream wait. The host must `synchronize` before it reads a download."""
        if copy.done is None:
            _copy(copy.pairs)
        else:
            torch.cuda.current_stream(self._device).wait_event(copy.done)
        return copy.results

    def synchronize(self) -> None:
        """Make the host wait for all copies, so that it may read their targets and write their sources."""
        while self._latest:
            self._latest.popitem()[1].synchronize()

    def end_step(self) -> None:
        """Synchronize, because the script may now read the gradients."""
        self._memory.steps += 1
        self.synchronize()


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    for target, source in pairs:
        target.copy_(source, non_blocking=True)


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _view(storage: UntypedStorage, like: Tensor) -> Tensor:
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())
