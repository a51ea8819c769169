"""Pinned host memory for offloaded tensors.

torch's pinned allocator rounds each size up to a power of two, which can double what a model needs. These
buffers are rounded up by at most a sixteenth, and are reused, because pinning stalls the device.
"""

from __future__ import annotations

import bisect
import mmap
import operator
import weakref
from collections import deque

import torch

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.printing import bytes_text

# A free buffer serves a request that is at most this many times smaller.
_MOST_WASTE = 4
_NBYTES = operator.attrgetter("nbytes")


class _Buffer:
    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes, self.memory, self.last_step = nbytes, mmap.mmap(-1, nbytes), 0
        if device.type == "cuda":
            address = torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()
            try:
                torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, nbytes, 0))
            except torch.cuda.CudaError as error:
                raise RunError(
                    f"Cannot pin {bytes_text(nbytes)} more of host memory: {error}. Offload less, or give "
                    "the job more host memory."
                ) from error
            weakref.finalize(self, _unpin, device, address, self.memory).atexit = False


def _unpin(device: torch.device, address: int, memory: mmap.mmap) -> None:
    """Wait for any copy that still uses `memory`, which stays mapped until this returns."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


class HostMemory:
    """A pool of buffers. A buffer returns to the pool when the last tensor in it is freed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.steps = device, 0
        self._free: list[_Buffer] = []  # by size
        self._returned = deque[_Buffer]()  # by any thread, at any time

    def take(self, nbytes: int, reuse: bool = True) -> torch.UntypedStorage:
        if not nbytes:
            return torch.UntypedStorage(0, device="cpu")
        buffer = self._find(nbytes) if reuse else _Buffer(nbytes, self._device)
        buffer.last_step = self.steps
        # The storage keeps this view alive.
        view = memoryview(buffer.memory)[:nbytes]
        weakref.finalize(view, self._returned.append if reuse else id, buffer).atexit = False
        return torch.frombuffer(view, dtype=torch.uint8).untyped_storage()

    def _find(self, nbytes: int) -> _Buffer:
        free = self._free
        while self._returned:
            bisect.insort(free, self._returned.pop(), key=_NBYTES)
        unit = max(mmap.PAGESIZE, 1 << max(0, nbytes.bit_length() - 5))
        rounded = -(-nbytes // unit) * unit
        index = bisect.bisect_left(free, nbytes, key=_NBYTES)
        if index < len(free) and free[index].nbytes <= _MOST_WASTE * rounded:
            return free.pop(index)
        # Where batches grow, each new buffer replaces a smaller one that this step has not used.
        for smaller in reversed(range(index)):
            if free[smaller].last_step < self.steps and _MOST_WASTE * free[smaller].nbytes >= nbytes:
                del free[smaller]
                break
        return _Buffer(rounded, self._device)
