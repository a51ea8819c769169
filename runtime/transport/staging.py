"""Arranges tensors for the backend's collectives. The number of copies does not grow with the ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch

from shardfx.compiler.ir.collectives import Exchange, SplitSizes
from shardfx.runtime.transport.messages import Piece

# NCCL moves 16 bytes at a time only if every rank's row begins at a multiple of that.
_ALIGNMENT_BYTES = 16


class PaddedRows:
    """Converts between a split tensor and one row for each member's piece, padded to the largest.

    A tensor whose outermost dim is split as by `torch.chunk` needs no reordering, only padding at its end.
    """

    def __init__(self, split_sizes: SplitSizes | None, member: int, device: torch.device) -> None:
        assert split_sizes is not None
        self._outer, self._middle, self._inner = split_sizes.view
        self._count, self._shard_size = len(split_sizes.runs), split_sizes.shard_size
        self._own = sum(stop - start for start, stop in split_sizes.runs[member])
        self.width = split_sizes.width
        # Unless chunked: the index of the middle dim that each place in the rows has, and the reverse.
        self._sources = self._places = None
        if self.width and not split_sizes.chunked:
            bounds = torch.tensor([runs[0] if runs else (0, 0) for runs in split_sizes.runs], device="cpu")
            starts, stops = bounds.unsqueeze(2).unbind(1)
            sources = starts + torch.arange(self._shard_size, device="cpu")
            filled = (sources < stops).view(-1).nonzero().view(-1)
            places = filled.new_zeros(self._middle).index_put((sources.view(-1)[filled],), filled)
            self._sources = sources.view(-1).clamp(max=self._middle - 1).to(device, non_blocking=True)
            self._places = places.to(device, non_blocking=True)

    def of_full(self, full: torch.Tensor) -> torch.Tensor:
        if not self.width:
            return full.new_empty(self._count, 0)
        full = full.reshape(self._outer, self._middle, self._inner)
        if self._sources is not None:
            full = full.index_select(1, self._sources)
        blocks = _padded(full, self._count * self._shard_size).reshape(self._outer, self._count, -1)
        return blocks.transpose(0, 1).contiguous().view(self._count, self.width)

    def to_full(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if not self.width:
            return rows.new_empty(0, dtype=dtype)
        blocks = rows.view(dtype).view(self._count, self._outer, -1)
        full = blocks.transpose(0, 1).reshape(self._outer, -1, self._inner)
        chosen = full[:, : self._middle] if self._places is None else full.index_select(1, self._places)
        return chosen.contiguous()

    def of_piece(self, piece: torch.Tensor) -> torch.Tensor:
        piece = piece.reshape(self._outer, self._own, self._inner)
        return _padded(piece, self._shard_size).contiguous().view(1, self.width)

    def to_piece(self, row: torch.Tensor) -> torch.Tensor:
        return row.view(self._outer, self._shard_size, self._inner)[:, : self._own].contiguous()


class Buffers:
    """The buffers that an exchange sends, given each tensor's rows. Small tensors share a flat buffer."""

    def __init__(self, exchange: Exchange, widths: Sequence[int], itemsize: int) -> None:
        self._widths, self._flat = widths, exchange.flattened()
        self._alone = sorted({index for index, width in enumerate(widths) if width} - set(self._flat))
        self._flat_widths = [widths[index] for index in self._flat]
        self._filler = -sum(self._flat_widths) % max(_ALIGNMENT_BYTES // itemsize, 1)

    def pack(self, rows: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        buffers = [rows[index] for index in self._alone]
        if parts := [rows[index] for index in self._flat]:
            buffers.append(torch.cat([*parts, parts[0].new_empty(len(parts[0]), self._filler)], dim=1))
        return buffers

    def unpack(self, buffers: Sequence[torch.Tensor], empty: torch.Tensor) -> list[torch.Tensor]:
        """Return rows with memory of their own, so that each is freed after its own last use."""
        rows = dict(zip(self._alone, buffers, strict=False))
        if self._flat:
            flat, widths = buffers[-1], [*self._flat_widths, *filter(None, [self._filler])]
            parts = [flat.new_empty(len(flat), width) for width in widths]
            torch.split_with_sizes_copy(flat, widths, dim=1, out=parts)
            rows.update(zip(self._flat, parts, strict=False))
        return [rows.get(index, empty) for index in range(len(self._widths))]


class RaggedRows:
    """Converts between split tensors and a buffer with all their pieces, member by member, with no padding.

    Members whose pieces are alike and lie side by side are copied together.
    """

    def __init__(self, splits: Sequence[SplitSizes | None], count: int, device: torch.device) -> None:
        self._splits = [split_sizes for split_sizes in splits if split_sizes]
        self.numels = [sum(split.numel(member) for split in self._splits) for member in range(count)]
        self.in_place = len(self._splits) == 1 and self._splits[0].in_order
        self._blocks: list[tuple[int, list[Piece]]] = []
        for _, alike in itertools.groupby(range(0 if self.in_place else count), self._likeness):
            members = list(alike)
            joined = [SplitSizes(split.view, (_joined(split, members),)) for split in self._splits]
            self._blocks.append((len(members), [Piece(split_sizes, 0, device) for split_sizes in joined]))

    def of(self, full_tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        full_tensors = [full.contiguous() for full in full_tensors]
        if self.in_place:
            return full_tensors[0]
        buffer = full_tensors[0].new_empty(sum(self.numels))
        for index, piece, place in self._places(buffer):
            place.copy_(piece.take(full_tensors[index]).view(place.shape))
        return buffer

    def into(self, full_tensors: Sequence[torch.Tensor], buffer: torch.Tensor) -> None:
        for index, piece, place in self._places(buffer):
            if place.shape[1] == 1:
                piece.put(full_tensors[index], place)
            else:
                piece.take(full_tensors[index]).view(place.shape).copy_(place)

    def _likeness(self, member: int) -> object:
        runs = [split_sizes.runs[member] or ((0, 0),) for split_sizes in self._splits]
        if any(len(own) > 1 for own in runs):
            return member
        return [
            (stop - start, start - member * (stop - start)) if start < stop else None
            for ((start, stop),) in runs
        ]

    def _places(self, buffer: torch.Tensor) -> Iterator[tuple[int, Piece, torch.Tensor]]:
        """Yield each tensor's part of each block of `buffer`, shaped as (outer, member, the rest)."""
        sizes = [sum(piece.numel for piece in pieces) for _, pieces in self._blocks]
        for (members, pieces), block in zip(self._blocks, buffer.split_with_sizes(sizes), strict=True):
            widths = [piece.numel // members for piece in pieces]
            columns = block.view(members, sum(widths)).split_with_sizes(widths, dim=1)
            for index, (split, piece, column) in enumerate(zip(self._splits, pieces, columns, strict=True)):
                if piece.numel:
                    yield index, piece, column.view(members, split.view[0], -1).transpose(0, 1)


def _joined(split_sizes: SplitSizes, members: Sequence[int]) -> tuple[tuple[int, int], ...]:
    first, last = split_sizes.runs[members[0]], split_sizes.runs[members[-1]]
    return ((first[0][0], last[0][1]),) if len(members) > 1 and split_sizes.numel(members[0]) else first


def _padded(tensor: torch.Tensor, length: int) -> torch.Tensor:
    """Pad dim 1 to `length`. The padding is never read, so it is left uninitialized."""
    outer, own, inner = tensor.shape
    return tensor if own == length else torch.cat([tensor, tensor.new_empty(outer, length - own, inner)], 1)
