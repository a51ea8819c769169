"""Reads and writes the parts of a tensor that are sent, and packs small ones into one message."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardfx.compiler.ir.collectives import PACK_BELOW_BYTES, SplitSizes


def shaped(tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """`reshape`, without the cost of calling it where it would do nothing."""
    return tensor if tensor.shape == shape else tensor.reshape(shape)


class Piece:
    """One member's piece of a tensor that is split among a group."""

    def __init__(self, split_sizes: SplitSizes, member: int, device: torch.device) -> None:
        runs = [(start, stop) for start, stop in split_sizes.runs[member] if start < stop]
        outer, middle, inner = self._view = split_sizes.view
        self._offset = runs[0][0] * inner if runs else 0
        length = sum(stop - start for start, stop in runs)
        self._indices = (
            torch.cat([torch.arange(*run, device=device) for run in runs]) if len(runs) > 1 else None
        )
        self.numel = outer * length * inner
        # Whether the piece is one stretch of memory, so that it can be sent or received where it lies.
        self.in_place = self._indices is None and (outer == 1 or length == middle)
        # Flat if it can be, like the parts of a message.
        self._shape = (self.numel,) if self.in_place else (outer, length, inner)
        self._stride = (1,) if self.in_place else (middle * inner, inner, 1)

    def take(self, full: torch.Tensor) -> torch.Tensor:
        """Return this piece of a contiguous tensor. It is a view unless it has several runs."""
        if self._indices is not None:
            return full.view(self._view).index_select(1, self._indices)
        return full.as_strided(self._shape, self._stride, full.storage_offset() + self._offset)

    def put(self, full: torch.Tensor, values: torch.Tensor) -> None:
        if self._indices is not None:
            full.view(self._view).index_copy_(1, self._indices, shaped(values, self._shape))
        else:
            self.take(full).copy_(shaped(values, self._shape))


@dataclass(frozen=True)
class Message:
    """The tensors that are packed into one message, by their index, with their element counts."""

    indices: tuple[int, ...]
    numels: tuple[int, ...]
    dtype: torch.dtype

    @property
    def packed(self) -> bool:
        return len(self.indices) > 1

    def pack(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Return this message's tensors as one contiguous buffer, without a copy where possible."""
        if self.packed:
            sizes = zip(self.indices, self.numels, strict=True)
            return torch.cat([shaped(tensors[index], (numel,)) for index, numel in sizes])
        return tensors[self.indices[0]].contiguous()

    def empty(self, device: torch.device) -> torch.Tensor:
        return torch.empty(sum(self.numels), dtype=self.dtype, device=device)

    def unpack(self, buffer: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
        parts = buffer.view(-1).split_with_sizes(self.numels) if self.packed else [buffer]
        return list(zip(self.indices, parts, strict=True))


def plan_messages(numels: Sequence[int], dtypes: Sequence[torch.dtype]) -> list[Message]:
    """Plan one message for the small pieces of each dtype, and one for each large piece."""
    small: dict[torch.dtype, list[int]] = {}
    large = []
    for index, (numel, dtype) in enumerate(zip(numels, dtypes, strict=True)):
        if numel * dtype.itemsize >= PACK_BELOW_BYTES:
            large.append([index])
        elif numel:
            small.setdefault(dtype, []).append(index)
    return [
        Message(tuple(indices), tuple(numels[index] for index in indices), dtypes[indices[0]])
        for indices in (*small.values(), *large)
    ]
