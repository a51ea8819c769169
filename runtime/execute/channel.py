"""The `start` and `wait` of one exchange, by the lowering that suits the backend."""

from __future__ import annotations

import torch

from shardfx.compiler.ir.collectives import Exchange, Kind, TensorSpec
from shardfx.compiler.ir.ragged import with_real_rows
from shardfx.compiler.torch_private import foreach_mul_
from shardfx.runtime.cluster.host_link import InFlight
from shardfx.runtime.cluster.world import Sent, World
from shardfx.runtime.transport import native, pairwise
from shardfx.runtime.transport.base import Finish, Transport
from shardfx.runtime.transport.pending import Group, PendingOps

_NATIVE: dict[Kind, type[Transport]] = {
    "all_reduce": native.AllReduce,
    "all_gather": native.AllGather,
    "reduce_scatter": native.ReduceScatter,
    "all_to_all": native.AllToAll,
    "send": pairwise.Send,
    "recv": pairwise.Receive,
}
_PAIRWISE: dict[Kind, type[Transport]] = {
    **_NATIVE,
    "all_reduce": pairwise.RingAllReduce,
    "all_gather": pairwise.AllGather,
    "reduce_scatter": pairwise.ReduceScatter,
    "all_to_all": pairwise.AllToAll,
}


class Channel:
    def __init__(self, world: World, exchange: Exchange, group: Group) -> None:
        assert group.ranks == exchange.group, f"{describe(exchange)} is not over the ranks {group.ranks}"
        kind, count = exchange.collective.kind, len(exchange.group)
        transport = (_NATIVE if world.native or count == 1 else _PAIRWISE)[kind]
        if transport is pairwise.RingAllReduce and exchange.can_swap:
            transport = pairwise.PairAllReduce
        self._transport = transport(exchange, group, world.wire_device)
        self._world = world
        self._through_host = world.wire_device != world.device
        self.exchange, self.activity = exchange, describe(exchange)

    def start(self, *operands: torch.Tensor) -> tuple[PendingOps, Finish]:
        transport = self._transport
        if transport.exchange.collective.ragged:
            exchange, operands = with_real_rows(transport.exchange, operands)
            transport = type(transport)(exchange, transport.group, transport.device)
        if transport.member and transport.exchange.collective.reduction == "first":
            operands = tuple(map(_zeros_for, operands, transport.tensor_specs))
        if self._through_host:
            operands = tuple(operand.cpu() for operand in operands)
        pending = PendingOps(transport.group, self.activity)
        finish = transport.start(pending, operands)
        if self._world.log is not None:
            self._world.log.append(Sent(transport.exchange, pending.sent_bytes))
        return pending, finish

    def wait(self, handle: tuple[PendingOps, Finish]) -> list[torch.Tensor]:
        pending, finish = handle
        pending.wait()
        results = finish()
        if (divisor := self._transport.exchange.collective.divisor) > 1:
            foreach_mul_(results, 1 / divisor)
        return [result.to(self._world.device) for result in results] if self._through_host else results


class CopyChannel:
    """The same for a copy between host and device."""

    def __init__(self, world: World, exchange: Exchange) -> None:
        self._link, self.wait = world.host_link, world.host_link.wait
        self.exchange, self.activity = exchange, describe(exchange)

    def start(self, *operands: torch.Tensor) -> InFlight:
        return self._link.start(self.exchange.collective.kind, operands)


def _zeros_for(operand: torch.Tensor, tensor_spec: TensorSpec) -> torch.Tensor:
    """Return zeros like `operand`, for a rank that receives a broadcast.

    A broadcast runs as a sum of one rank's values and zeros, so it can share buckets and buffers with sums.
    """
    return (
        operand.zero_()
        if tensor_spec.donated and operand.is_contiguous()
        else operand.new_zeros(operand.shape)
    )


def describe(exchange: Exchange) -> str:
    """Like `all_gather over dp of layers.0.weight and 2 more, for mm in layers.0 (model.py:12)`."""
    collective = exchange.collective
    text = collective.kind if exchange.is_copy else f"{collective.kind} over {', '.join(collective.axes)}"
    if collective.params:
        more = len(collective.params) - 1
        text += f" of {'the gradient of ' if collective.role == 'gradient' else ''}{collective.params[0]}"
        text += f" and {more} more" if more else ""
    return f"{text}, for {exchange.cause}"
