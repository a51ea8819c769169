"""Exchanges as sends and receives between pairs of ranks.

These are used on Gloo, whose own all-gather and reduce-scatter take three times as long, and always between
pipeline stages. A large piece is sent from where it lies and received into its place in the
result. Only small ones are packed.

Sends are posted before receives. Gloo's I/O thread spins while a sender holds the link's lock, for a whole
time slice if they share a core, and no data comes to wake it before the peer has heard of a receive.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from shardfx.compiler.ir.accumulators import COMBINE
from shardfx.compiler.ir.collectives import Exchange, SplitSizes
from shardfx.runtime.transport.base import Finish, Transport, as_bytes, reducible, restored
from shardfx.runtime.transport.messages import Message, Piece, plan_messages, shaped
from shardfx.runtime.transport.pending import Group, PendingOps


class _Pairwise(Transport):
    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        super().__init__(exchange, group, device)
        # Each rank begins with a different peer, so that none is everyone's first.
        self.peers = [(self.member + step) % self.count for step in range(1, self.count)]
        # By member, then by tensor.
        self.sent = self._pieces([tensor_spec.send for tensor_spec in exchange.tensor_specs])
        self.received = self._pieces([tensor_spec.receive for tensor_spec in exchange.tensor_specs])
        self.result_messages = plan_messages(
            [math.prod(tensor_spec.shape) for tensor_spec in self.tensor_specs], self.dtypes
        )
        self.combine = COMBINE[exchange.collective.reduction]

    def messages(self, pieces: Sequence[Piece]) -> list[Message]:
        return plan_messages([piece.numel for piece in pieces], self.dtypes)

    def results_from(self, buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Return the results, given a filled buffer for each of `result_messages`."""
        received: dict[int, torch.Tensor] = {}
        for message, buffer in zip(self.result_messages, buffers, strict=True):
            if message.packed:
                # Copied, or the longest-lived of them would keep the whole buffer alive.
                received.update((index, part.clone()) for index, part in message.unpack(buffer))
            else:
                received[message.indices[0]] = buffer
        return [
            received[index].view(tensor_spec.shape) if index in received else self.empty_result(tensor_spec)
            for index, tensor_spec in enumerate(self.tensor_specs)
        ]

    def post_receives(self, pending: PendingOps, peer: int) -> list[torch.Tensor]:
        buffers = [message.empty(self.device) for message in self.result_messages]
        for buffer in buffers:
            pending.receive(buffer, peer)
        return buffers

    def _pieces(self, splits: Sequence[SplitSizes | None]) -> list[list[Piece]]:
        return [
            [Piece(split_sizes, member, self.device) for split_sizes in splits if split_sizes]
            for member in range(self.count)
        ]


class Send(_Pairwise):
    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        for message in self.result_messages:
            pending.send(as_bytes(message.pack(operands)), self.peers[0])
        return list


class Receive(_Pairwise):
    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        buffers = [message.empty(self.device) for message in self.result_messages]
        for buffer in buffers:
            pending.receive(as_bytes(buffer), self.peers[0])
        return lambda: self.results_from(buffers)


class PairAllReduce(_Pairwise):
    """Two ranks swap their tensors: as many bytes as a ring sends, in one step instead of two."""

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        # Receives first here: the ranks wait for this exchange at once, so its latency counts most.
        theirs = self.post_receives(pending, self.peers[0])
        ours = [message.pack(operands).view(-1) for message in self.result_messages]
        for buffer in ours:
            pending.send(buffer, self.peers[0])

        def finish() -> list[torch.Tensor]:
            for own, other in zip(ours, theirs, strict=True):
                # In the order of the ranks, so that both get the same bits, even of max(0.0, -0.0).
                self.combine(*((other, own) if self.member else (own, other)), out=other)
            return self.results_from(theirs)

        return finish


class RingAllReduce(_Pairwise):
    """Uses Gloo's own all-reduce, whose threads can take the ring's later steps while this rank computes."""

    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        super().__init__(exchange, group, device)
        self._options = dist.AllreduceOptions()
        self._options.reduceOp = self.reduce_op()  # type: ignore[assignment]

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        buffers = []
        for message in self.result_messages:
            buffer, first = message.pack(operands), message.indices[0]
            if buffer is operands[first] and not self.tensor_specs[first].donated:
                buffer = buffer.clone()
            buffers.append(buffer := reducible(buffer.view(-1)))
            sent_bytes = 2 * (self.count - 1) * buffer.nbytes // self.count
            pending.collective(self.group.backend.allreduce, [buffer], self._options, sent_bytes=sent_bytes)
        return lambda: self.results_from([restored(buffer, self.dtypes[0]) for buffer in buffers])


class _Scattering(_Pairwise):
    """Sends each peer its piece of every operand."""

    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        super().__init__(exchange, group, device)
        self._outgoing = [self.messages(pieces) for pieces in self.sent if pieces]

    def scatter(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Post the sends, and return this rank's own pieces."""
        full_tensors = [operand.contiguous() for operand in operands]
        for peer in self.peers:
            parts = [piece.take(full) for piece, full in zip(self.sent[peer], full_tensors, strict=True)]
            for message in self._outgoing[peer]:
                pending.send(message.pack(parts), peer)
        return [piece.take(full) for piece, full in zip(self.sent[self.member], full_tensors, strict=True)]


class ReduceScatter(_Scattering):
    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        totals = self.scatter(pending, operands)
        arrivals = [self.post_receives(pending, peer) for peer in self.peers]

        def finish() -> list[torch.Tensor]:
            for buffers in arrivals:
                for message, buffer in zip(self.result_messages, buffers, strict=True):
                    for index, values in message.unpack(buffer):
                        term = shaped(values, totals[index].shape)
                        # A result that lay in a packed message would keep all of it alive.
                        totals[index] = self.combine(
                            totals[index], term, out=None if message.packed else term
                        )
            return [
                total.view(tensor_spec.shape) if total.numel() else total.new_empty(tensor_spec.shape)
                for total, tensor_spec in zip(totals, self.tensor_specs, strict=True)
            ]

        return finish


class AllToAll(_Scattering):
    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        super().__init__(exchange, group, device)
        self.incoming = [self.messages(pieces) for pieces in self.received]
        self._concatenated = exchange.concatenated()

    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        own = self.scatter(pending, operands)
        parts, staged = {index: [own[index]] * self.count for index in self._concatenated}, []
        results = {
            index: self.empty_result(tensor_spec)
            for index, tensor_spec in enumerate(self.tensor_specs)
            if index not in parts
        }
        for peer in self.peers:
            for message in self.incoming[peer]:
                first = message.indices[0]
                if not message.packed and self.received[peer][first].in_place:
                    pending.receive(self.received[peer][first].take(results[first]), peer)
                else:
                    staged.append((peer, message, buffer := message.empty(self.device)))
                    pending.receive(buffer, peer)
        for index, result in results.items():
            self.received[self.member][index].put(result, own[index])

        def finish() -> list[torch.Tensor]:
            for peer, message, buffer in staged:
                for index, values in message.unpack(buffer):
                    if index in parts:
                        parts[index][peer] = values
                    else:
                        self.received[peer][index].put(results[index], values)
            for index, pieces in parts.items():
                results[index] = torch.cat(pieces).view(self.tensor_specs[index].shape)
            return [results[index] for index in range(len(results))]

        return finish


class AllGather(AllToAll):
    """An all-to-all in which every peer's piece is the entire operand."""

    def scatter(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        own = list(operands)
        for message in self.incoming[self.member]:
            buffer = message.pack(operands)
            for peer in self.peers:
                pending.send(buffer, peer)
            for index, values in message.unpack(buffer):
                own[index] = values
        return own
