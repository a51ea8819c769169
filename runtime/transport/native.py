"""Exchanges as the backend's own collectives, which is the way on NCCL.

All parcels of an exchange go in one coalesced call. A tensor is read or written where it lies if it is cut
into equal stretches of memory in the order of the ranks. Any other goes through a buffer with a row for each
rank, padded to the largest piece.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from shardfx.compiler.ir.collectives import Cut, Exchange
from shardfx.compiler.torch_private import AllgatherOptions
from shardfx.runtime.transport.base import Finish, Transport, as_bytes, reducible, restored
from shardfx.runtime.transport.messages import Piece
from shardfx.runtime.transport.pending import Group, PendingOps


class _Rows:
    """Converts between a cut tensor and the buffer that has one row for each member's piece."""

    def __init__(self, cut: Cut | None, pieces: Sequence[Piece]) -> None:
        assert cut is not None
        outer, middle, inner = cut.view
        count, share = len(pieces), middle // len(pieces)
        self._pieces = pieces
        self._even = share * count == middle and cut.runs == tuple(
            ((member * share, (member + 1) * share),) for member in range(count)
        )
        self._blocks = (outer, count, share * inner)
        self.width = max(piece.numel for piece in pieces)
        self.in_place = self._even and outer == 1

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        if self._even:
            return whole.reshape(self._blocks).transpose(0, 1).contiguous().view(-1)
        whole = whole.contiguous()
        rows = whole.new_zeros(len(self._pieces), self.width)
        for row, piece in zip(rows, self._pieces, strict=True):
            values = piece.take(whole)
            row[: piece.numel].view(values.shape).copy_(values)
        return rows.view(-1)

    def into(self, whole: torch.Tensor, rows: torch.Tensor) -> None:
        outer, count, stretch = self._blocks
        if self._even:
            whole.view(self._blocks).copy_(rows.view(count, outer, stretch).transpose(0, 1))
        else:
            for row, piece in zip(rows.view(count, self.width), self._pieces, strict=True):
                piece.put(whole, row[: piece.numel])


class AllReduce(Transport):
    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        super().__init__(exchange, group, device)
        self._options = dist.AllreduceCoalescedOptions()
        self._options.reduceOp = self.reduce_op()  # type: ignore[assignment]

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        # Flat, because Gloo rejects a contiguous tensor that has unusual strides in its dims of size 1.
        buffers = [
            reducible(operand.contiguous() if parcel.donated else _copy(operand)).view(-1)
            for operand, parcel in zip(operands, self.parcels, strict=True)
        ]
        if filled := [buffer for buffer in buffers if buffer.numel()]:
            sent_bytes = 2 * (self.count - 1) * sum(buffer.nbytes for buffer in filled) // self.count
            pending.collective(
                self.group.backend.allreduce_coalesced, filled, self._options, sent_bytes=sent_bytes
            )
        return lambda: [
            restored(buffer, parcel.dtype).view(parcel.shape)
            for buffer, parcel in zip(buffers, self.parcels, strict=True)
        ]


class AllGather(Transport):
    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        super().__init__(exchange, group, device)
        by_parcel = zip(self.parcels, zip(*self.received, strict=True), strict=True)
        self._rows = [_Rows(parcel.receive, pieces) for parcel, pieces in by_parcel]
        self._options = AllgatherOptions()

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        results = self.empty_results()
        inputs, outputs, staged = [], [], []
        for operand, result, rows in zip(operands, results, self._rows, strict=True):
            if not rows.width:
                continue
            own = operand.contiguous()
            if own.numel() < rows.width:
                own = torch.nn.functional.pad(own.view(-1), (0, rows.width - own.numel()))
            buffer = result
            if not rows.in_place:
                buffer = result.new_empty(self.count * rows.width)
                staged.append((rows, result, buffer))
            inputs.append(as_bytes(own))
            outputs.append(as_bytes(buffer))
        if inputs:
            method = self.group.backend.allgather_into_tensor_coalesced
            sent_bytes = (self.count - 1) * sum(own.nbytes for own in inputs)
            pending.collective(method, outputs, inputs, self._options, sent_bytes=sent_bytes)

        def finish() -> list[torch.Tensor]:
            for rows, result, buffer in staged:
                rows.into(result, buffer)
            return results

        return finish


class ReduceScatter(Transport):
    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        super().__init__(exchange, group, device)
        by_parcel = zip(self.parcels, zip(*self.sent, strict=True), strict=True)
        self._rows = [_Rows(parcel.send, pieces) for parcel, pieces in by_parcel]
        self._options = dist.ReduceScatterOptions()
        self._options.reduceOp = self.reduce_op()  # type: ignore[assignment]

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        inputs = [
            reducible(rows.of(operand)).view(-1) for operand, rows in zip(operands, self._rows, strict=True)
        ]
        outputs = [rows.new_empty(rows.numel() // self.count) for rows in inputs]
        if any(rows.width for rows in self._rows):
            pending.collective(
                self.group.backend.reduce_scatter_tensor_coalesced,
                [output for output in outputs if output.numel()],
                [rows for rows in inputs if rows.numel()],
                self._options,
                sent_bytes=(self.count - 1) * sum(output.nbytes for output in outputs),
            )
        return lambda: [
            restored(output, parcel.dtype)[: math.prod(parcel.shape)].view(parcel.shape)
            for output, parcel in zip(outputs, self.parcels, strict=True)
        ]


class AllToAll(Transport):
    """This collective takes pieces of any size, so nothing is padded."""

    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        super().__init__(exchange, group, device)
        itemsize = self.dtypes[0].itemsize
        self._sent_bytes = [itemsize * sum(piece.numel for piece in pieces) for pieces in self.sent]
        self._received_bytes = [itemsize * sum(piece.numel for piece in pieces) for pieces in self.received]
        self._numels = [piece.numel for pieces in self.received for piece in pieces]
        self._options = dist.AllToAllOptions()

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        wholes = [operand.contiguous() for operand in operands]
        parts = [
            piece.take(whole) for pieces in self.sent for piece, whole in zip(pieces, wholes, strict=True)
        ]
        outgoing = wholes[0].new_empty(sum(part.numel() for part in parts))
        for part, place in zip(
            parts, outgoing.split_with_sizes([part.numel() for part in parts]), strict=True
        ):
            place.view(part.shape).copy_(part)
        incoming = outgoing.new_empty(sum(self._numels))
        pending.collective(
            self.group.backend.alltoall_base,
            as_bytes(incoming),
            as_bytes(outgoing),
            self._received_bytes,
            self._sent_bytes,
            self._options,
            sent_bytes=outgoing.nbytes - self._sent_bytes[self.member],
        )

        def finish() -> list[torch.Tensor]:
            results = self.empty_results()
            arrived = iter(incoming.split_with_sizes(self._numels))
            for pieces in self.received:
                for piece, result in zip(pieces, results, strict=True):
                    piece.put(result, next(arrived))
            return results

        return finish


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)
