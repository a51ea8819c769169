"""Digests of tensors, which show that ranks hold different values, or that code has written to one."""

from __future__ import annotations

import ctypes
import itertools
import zlib
from collections import deque

import torch

from shardfx.compiler.errors import RunError

_CHUNK_BYTES = 1 << 24
_UNFOLDED_BYTES = 1 << 18
_FIRST_WATCHED, _WATCH_PERIOD = 4096, 61  # a prime, so that each layer gets its turn
_FOLD_COLUMNS = 4093  # a prime, so that the columns do not line up with a dim of the tensor


def checksum(tensor: torch.Tensor) -> str:
    """Return the CRC of all the values as text. For a tensor on a GPU, the host waits."""
    total = 0
    for chunk in _bytes_of(tensor).split(_CHUNK_BYTES):
        total = _crc(chunk.cpu(), total)
    return f"checksum {total:08x}"


class Fingerprint:
    """A digest of all of a tensor's present values, cheap enough for every step.

    Making one never waits for a GPU: the data are copied to the host behind the work that is already queued.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self.on_device = not tensor.is_cpu
        self._in_transit: tuple[torch.Tensor, torch.cuda.Event] | None = None
        folded = _folded(_bytes_of(tensor))
        if self.on_device:
            on_host = torch.zeros(len(folded), dtype=torch.uint8, device="cpu", pin_memory=True)
            self._in_transit = on_host.copy_(folded, non_blocking=True), torch.cuda.Event()
            self._in_transit[1].record(torch.cuda.current_stream(tensor.device))
        else:
            self._value = _crc(folded, 0)

    def is_ready(self) -> bool:
        return self._in_transit is None or self._in_transit[1].query()

    def value(self) -> int:
        """Return the digest. The host waits unless it `is_ready`."""
        if self._in_transit is not None:
            on_host, arrival = self._in_transit
            if not arrival.query():
                arrival.synchronize()
            self._value, self._in_transit = _crc(on_host, 0), None
        return self._value

    def __str__(self) -> str:
        return f"checksum {self.value():08x}"


def memory_fingerprint(tensor: torch.Tensor) -> Fingerprint:
    """Return a fingerprint of the memory from a tensor's first element to its last, which needs no copy."""
    span = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return Fingerprint(tensor.detach().as_strided((span + 1 if tensor.numel() else 0,), (1,)))


class WriteWatch:
    """Notices writes that torch does not count, such as a raw kernel's, by fingerprints before and after.

    On a GPU that costs launches, so after a start it watches only a sample, and reports at a later use.
    """

    def __init__(self) -> None:
        self._uses = itertools.count()
        self._waiting: deque[tuple[Fingerprint, Fingerprint, str]] = deque()

    def before(self, tensor: torch.Tensor) -> Fingerprint | None:
        if tensor.is_cuda and not torch.cuda.is_current_stream_capturing():
            use = next(self._uses)
            return memory_fingerprint(tensor) if use < _FIRST_WATCHED or use % _WATCH_PERIOD == 0 else None
        return memory_fingerprint(tensor) if tensor.is_cpu else None

    def has_changed(self, tensor: torch.Tensor, before: Fingerprint, message: str) -> bool:
        """For a tensor on a GPU the answer is no, and a later call raises `message` if that was wrong."""
        if not before.on_device:
            return memory_fingerprint(tensor).value() != before.value()
        self._waiting.append((before, memory_fingerprint(tensor), message))
        while self._waiting and self._waiting[0][1].is_ready():
            before, after, message = self._waiting.popleft()
            if before.value() != after.value():
                raise RunError(message)
        return False


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def _crc(memory: torch.Tensor, start: int) -> int:
    if not len(memory):
        return start
    if type(memory) is not torch.Tensor or not memory.data_ptr():  # its values may lie elsewhere
        memory = torch.empty(len(memory), dtype=torch.uint8, device="cpu").copy_(memory)
    return zlib.crc32((ctypes.c_char * len(memory)).from_address(memory.data_ptr()), start)


def _folded(memory: torch.Tensor) -> torch.Tensor:
    """Reduce many bytes to the row and column sums of a matrix of 64-bit words, at the speed of memory.

    A change hides only if it cancels exactly in every row and column that it touches, which takes four words.
    """
    if len(memory) <= _UNFOLDED_BYTES:
        return memory
    if memory.storage_offset() % 8:
        memory = memory.clone()
    end = len(memory) - len(memory) % (8 * _FOLD_COLUMNS)
    words = memory[:end].view(torch.int64).view(-1, _FOLD_COLUMNS)
    parts = words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), memory[end:]
    # Into zeros, because a null device runs no kernel and would give stale memory.
    return torch.cat(parts, out=memory.new_zeros(sum(map(len, parts))))
