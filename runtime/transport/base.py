"""The base class of transports, which carry out exchanges, and helpers that they share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from shardfx.compiler.ir.collectives import Exchange, TensorSpec
from shardfx.runtime.transport.pending import Group, PendingOps

Finish = Callable[[], list[torch.Tensor]]

# Not every backend reduces these dtypes, so they are sent as other dtypes.
_REDUCED_AS = {torch.bool: torch.uint8, torch.int16: torch.int32}


class Transport(ABC):
    """One exchange as operations of a process group. What is the same at every call is computed once.

    Each result is contiguous and has memory of its own, or that of a donated operand.
    """

    def __init__(self, exchange: Exchange, group: Group, device: torch.device) -> None:
        self.exchange = exchange
        self.tensor_specs = exchange.tensor_specs
        self.dtypes = [tensor_spec.dtype for tensor_spec in exchange.tensor_specs]
        self.group = group
        self.device = device
        self.count, self.member = len(exchange.group), exchange.member

    @abstractmethod
    def start(self, pending: PendingOps, operands: Sequence[torch.Tensor]) -> Finish:
        """Post the operations. Return a function that builds the results, to call after waiting for them."""

    def empty_result(self, tensor_spec: TensorSpec) -> torch.Tensor:
        return torch.empty(tensor_spec.shape, dtype=tensor_spec.dtype, device=self.device)

    def reduce_op(self) -> dist.ReduceOp.RedOpType:
        reduction = self.exchange.collective.reduction
        if reduction == "min":
            return dist.ReduceOp.MIN
        return dist.ReduceOp.MAX if reduction == "max" or self.dtypes[0] == torch.bool else dist.ReduceOp.SUM


def reducible(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` in a dtype that every backend can reduce. `restored` converts it back."""
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return tensor.to(_REDUCED_AS[tensor.dtype]) if tensor.dtype in _REDUCED_AS else tensor


def restored(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype == dtype:
        return tensor
    return torch.view_as_complex(tensor.view(-1, 2)) if dtype.is_complex else tensor.to(dtype)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """View a contiguous tensor as bytes, which every backend can send."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def broadcast(group: Group, activity: str, tensor: torch.Tensor, root: int) -> None:
    if tensor.numel() and group.others:
        options = torch.distributed.BroadcastOptions()
        options.rootRank = root
        if not group.on_gpu:  # the group may have been made for another model
            options.timeout = timedelta(seconds=group.timeout)
        pending = PendingOps(group, activity)
        pending.collective(group.backend.broadcast, [as_bytes(tensor)], options, sent_bytes=tensor.nbytes)
        pending.wait()
