"""Exchanges as the backend's own collectives, which is the way on NCCL.

An exchange is one launch. Each tensor in it is a trip round the ring of its own, so small parcels share one
flat buffer. Large ones are read and written where they lie, if their cut allows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from shardfx.compiler.ir.collectives import Exchange
from shardfx.compiler.torch_private import AllgatherOptions
from shardfx.runtime.transport.base import Finish, Transport, as_bytes, reducible, restored
from shardfx.runtime.transport.pending import Group, PendingOps
from shardfx.runtime.transport.staging import Buffers, Dealt, Rows


class _Collective(Transport):
    def __init__(
        self,
        exchange: Exchange,
        group: Group,
        device: torch.device,
        widths: Sequence[int],
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(exchange, group, device)
        self.dtype = dtype or self.dtypes[0]  # of the buffers
        self.buffers = Buffers(exchange, widths, self.dtype.itemsize)

    def unpack(self, arrived: Sequence[torch.Tensor], rows: int) -> list[torch.Tensor]:
        empty = torch.empty(0, dtype=self.dtype, device=self.device)
        return self.buffers.unpack([restored(buffer, self.dtype).view(rows, -1) for buffer in arrived], empty)

    def shaped(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [result.view(parcel.shape) for result, parcel in zip(results, self.parcels, strict=True)]


class AllReduce(_Collective):
    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        super().__init__(exchange, group, device, [math.prod(parcel.shape) for parcel in exchange.parcels])
        flattened = set(exchange.flattened())
        self._spared = [not parcel.donated and at not in flattened for at, parcel in enumerate(self.parcels)]
        self._options = dist.AllreduceCoalescedOptions()
        self._options.reduceOp = self.reduce_op()  # type: ignore[assignment]

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        rows = [
            operand.clone(memory_format=torch.contiguous_format) if spared else operand.contiguous()
            for operand, spared in zip(operands, self._spared, strict=True)
        ]
        # Flat, because Gloo rejects a contiguous tensor that has unusual strides in its dims of size 1.
        buffers = [
            reducible(it).view(-1) for it in self.buffers.pack([row.view(1, row.numel()) for row in rows])
        ]
        if buffers:
            sent_bytes = 2 * (self.count - 1) * sum(buffer.nbytes for buffer in buffers) // self.count
            method = self.group.backend.allreduce_coalesced
            pending.collective(method, buffers, self._options, sent_bytes=sent_bytes)
        return lambda: self.shaped(self.unpack(buffers, 1))


class AllGather(_Collective):
    """It moves bytes, so its parcels may have any dtypes."""

    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        self._rows = [Rows(parcel.receive, exchange.member, device) for parcel in exchange.parcels]
        widths = [
            rows.width * it.dtype.itemsize for rows, it in zip(self._rows, exchange.parcels, strict=True)
        ]
        super().__init__(exchange, group, device, widths, torch.uint8)
        self._options = AllgatherOptions()

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        pieces = [as_bytes(piece)[None] for piece in map(Rows.of_piece, self._rows, operands)]
        inputs = [own.view(-1) for own in self.buffers.pack(pieces)]
        outputs = [own.new_empty(self.count * own.numel()) for own in inputs]
        if inputs:
            method = self.group.backend.allgather_into_tensor_coalesced
            sent_bytes = (self.count - 1) * sum(own.nbytes for own in inputs)
            pending.collective(method, outputs, inputs, self._options, sent_bytes=sent_bytes)
        return lambda: self.shaped(
            list(map(Rows.to_whole, self._rows, self.unpack(outputs, self.count), self.dtypes))
        )


class ReduceScatter(_Collective):
    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        self._rows = [Rows(parcel.send, exchange.member, device) for parcel in exchange.parcels]
        super().__init__(exchange, group, device, [rows.width for rows in self._rows])
        self._options = dist.ReduceScatterOptions()
        self._options.reduceOp = self.reduce_op()  # type: ignore[assignment]

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        packed = self.buffers.pack([rows.of_whole(it) for rows, it in zip(self._rows, operands, strict=True)])
        inputs = [reducible(buffer).view(-1) for buffer in packed]
        outputs = [buffer.new_empty(buffer.numel() // self.count) for buffer in inputs]
        if inputs:
            method = self.group.backend.reduce_scatter_tensor_coalesced
            sent_bytes = (self.count - 1) * sum(output.nbytes for output in outputs)
            pending.collective(method, outputs, inputs, self._options, sent_bytes=sent_bytes)
        return lambda: self.shaped(list(map(Rows.to_piece, self._rows, self.unpack(outputs, 1))))


class AllToAll(Transport):
    """This collective takes pieces of any size, so nothing is padded."""

    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        super().__init__(exchange, group, device)
        self._outgoing = Dealt([parcel.send for parcel in self.parcels], self.count, device)
        self._incoming = Dealt([parcel.receive for parcel in self.parcels], self.count, device)
        itemsize = self.dtypes[0].itemsize
        self._sent_bytes = [itemsize * numel for numel in self._outgoing.numels]
        self._received_bytes = [itemsize * numel for numel in self._incoming.numels]
        self._options = dist.AllToAllOptions()

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        outgoing = self._outgoing.of(operands)
        incoming = outgoing.new_empty(sum(self._incoming.numels))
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
            if self._incoming.in_place:
                return [incoming.view(self.parcels[0].shape)]
            results = self.empty_results()
            self._incoming.into(results, incoming)
            return results

        return finish
