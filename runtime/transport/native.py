"""Exchanges as the backend's own collectives. These are used on NCCL.

An exchange is one launch, but each tensor in it goes round the ring separately. So small tensors share one
flat buffer. Large ones are read and written in place, if their split sizes allow.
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
from shardfx.runtime.transport.staging import Buffers, PaddedRows, RaggedRows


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
        return [
            result.view(tensor_spec.shape)
            for result, tensor_spec in zip(results, self.tensor_specs, strict=True)
        ]


class AllReduce(_Collective):
    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        widths = [math.prod(tensor_spec.shape) for tensor_spec in exchange.tensor_specs]
        super().__init__(exchange, group, device, widths)
        flattened = set(exchange.flattened())
        self._needs_copy = [
            not tensor_spec.donated and index not in flattened
            for index, tensor_spec in enumerate(self.tensor_specs)
        ]
        self._options = dist.AllreduceCoalescedOptions()
        self._options.reduceOp = self.reduce_op()  # type: ignore[assignment]

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        rows = [
            operand.clone(memory_format=torch.contiguous_format) if needs_copy else operand.contiguous()
            for operand, needs_copy in zip(operands, self._needs_copy, strict=True)
        ]
        # Flat, because Gloo rejects a contiguous tensor that has unusual strides in its dims of size 1.
        buffers = [
            reducible(buffer).view(-1)
            for buffer in self.buffers.pack([row.view(1, row.numel()) for row in rows])
        ]
        if buffers:
            sent_bytes = 2 * (self.count - 1) * sum(buffer.nbytes for buffer in buffers) // self.count
            method = self.group.backend.allreduce_coalesced
            pending.collective(method, buffers, self._options, sent_bytes=sent_bytes)
        return lambda: self.shaped(self.unpack(buffers, 1))


class AllGather(_Collective):
    """Moves bytes, so its tensors may have any dtypes."""

    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        self._rows = [
            PaddedRows(tensor_spec.receive, exchange.member, device) for tensor_spec in exchange.tensor_specs
        ]
        widths = [
            rows.width * tensor_spec.dtype.itemsize
            for rows, tensor_spec in zip(self._rows, exchange.tensor_specs, strict=True)
        ]
        super().__init__(exchange, group, device, widths, torch.uint8)
        self._options = AllgatherOptions()

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        pieces = [as_bytes(piece)[None] for piece in map(PaddedRows.of_piece, self._rows, operands)]
        inputs = [buffer.view(-1) for buffer in self.buffers.pack(pieces)]
        outputs = [buffer.new_empty(self.count * buffer.numel()) for buffer in inputs]
        if inputs:
            method = self.group.backend.allgather_into_tensor_coalesced
            sent_bytes = (self.count - 1) * sum(buffer.nbytes for buffer in inputs)
            pending.collective(method, outputs, inputs, self._options, sent_bytes=sent_bytes)
        return lambda: self.shaped(
            list(map(PaddedRows.to_full, self._rows, self.unpack(outputs, self.count), self.dtypes))
        )


class ReduceScatter(_Collective):
    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        self._rows = [
            PaddedRows(tensor_spec.send, exchange.member, device) for tensor_spec in exchange.tensor_specs
        ]
        super().__init__(exchange, group, device, [rows.width for rows in self._rows])
        self._options = dist.ReduceScatterOptions()
        self._options.reduceOp = self.reduce_op()  # type: ignore[assignment]

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        packed = self.buffers.pack(
            [rows.of_full(operand) for rows, operand in zip(self._rows, operands, strict=True)]
        )
        inputs = [reducible(buffer).view(-1) for buffer in packed]
        outputs = [buffer.new_empty(buffer.numel() // self.count) for buffer in inputs]
        if inputs:
            method = self.group.backend.reduce_scatter_tensor_coalesced
            sent_bytes = (self.count - 1) * sum(output.nbytes for output in outputs)
            pending.collective(method, outputs, inputs, self._options, sent_bytes=sent_bytes)
        return lambda: self.shaped(list(map(PaddedRows.to_piece, self._rows, self.unpack(outputs, 1))))


class AllToAll(Transport):
    """This collective takes pieces of any size, so nothing is padded."""

    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        super().__init__(exchange, group, device)
        self._outgoing = RaggedRows(
            [tensor_spec.send for tensor_spec in self.tensor_specs], self.count, device
        )
        self._incoming = RaggedRows(
            [tensor_spec.receive for tensor_spec in self.tensor_specs], self.count, device
        )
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
                return [incoming.view(self.tensor_specs[0].shape)]
            results = list(map(self.empty_result, self.tensor_specs))
            self._incoming.into(results, incoming)
            return results

        return finish
