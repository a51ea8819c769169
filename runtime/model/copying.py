"""`copy.deepcopy`, `pickle` and `torch.save` of sharded tensors."""

from __future__ import annotations

import copy
import sys
import threading
import traceback
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.torch_private import enclosing_torch_save, local_shard
from shardfx.runtime.model.reads import TensorRead, gather_all, sharded_among
from shardfx.runtime.model.tensor import (
    ShardedTensor,
    ShardedView,
    as_dtensor,
    as_parameter,
    attributes_of,
    is_replicated,
)


class _Saving(threading.local):
    """The `torch.save` that this thread is in, and the full tensors that it has yet to pickle, by id."""

    def __init__(self) -> None:
        self.frame: FrameType | None = None
        self.full_tensors: dict[int, Tensor] = {}


_saving = _Saving()


def deep_copy(tensor: ShardedTensor, memo: dict[int, Any]) -> Tensor:
    """Copy the shard. If only this rank copies a parameter, return a full, plain parameter instead."""
    is_parameter = isinstance(tensor, nn.Parameter)
    world, read = tensor.sharding.grid.world, TensorRead([tensor])
    if is_parameter and read.tensors and world.is_script_thread() and not torch.compiler.is_compiling():
        with world.consistency_check("copying a parameter", read):
            pass
    if read.is_alone:
        copied: Tensor = nn.Parameter(read.full(tensor), tensor.requires_grad)
    else:
        copied = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    vars(copied).update(copy.deepcopy(attributes_of(tensor), memo))  # among them, that it is a parameter
    if tensor.is_leaf and not is_parameter:
        copied.grad = copy.deepcopy(tensor.grad, memo)
    return copied


def reduce_for_pickle(tensor: ShardedTensor, protocol: Any) -> Any:
    """Pickle the full values as a plain tensor. A sharded tensor is gathered to the host."""
    if is_replicated(tensor):
        saved = local_shard(tensor)
    elif not tensor.sharding.grid.world.is_script_thread() and _is_inside_torch_checkpoint():
        saved = as_dtensor(tensor)  # its asynchronous saves send shards to a process
    elif isinstance(tensor, ShardedView):
        saved = tensor.replay(_full_values(tensor.base)).clone()
    else:
        saved = _full_values(tensor)
    saved = saved.detach().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, nn.Parameter):
        saved = as_parameter(saved, tensor)
    return saved.__reduce_ex__(protocol)


def _is_inside_torch_checkpoint() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(module.startswith("torch.distributed.checkpoint.") for module in modules)


def _full_values(tensor: ShardedTensor) -> Tensor:
    """Return the full values of `tensor`.

    The first call inside a `torch.save` gathers all of its tensors, so that they come from one step.
    """
    if (frame := enclosing_torch_save()) is not _saving.frame:
        tensors = sharded_among(_tensors_to_save(frame.f_locals["obj"])) if frame else ()
        _saving.frame, _saving.full_tensors = frame, gather_all("torch.save", tensors, on_host=True)
    full = _saving.full_tensors.pop(id(tensor), None)
    if not _saving.full_tensors:
        _saving.frame = None  # the frame would keep everything that was saved alive
    return gather_all("torch.save", [tensor], on_host=True)[id(tensor)] if full is None else full


def _tensors_to_save(value: Any) -> list[Tensor]:
    items = value.values() if isinstance(value, dict) else [value]
    return [
        tensor
        for item in items
        for tensor in (item.parameters() if isinstance(item, nn.Module) else tensors_in(item))
    ]


ShardedTensor.__deepcopy__ = deep_copy  # type: ignore[method-assign,assignment]
ShardedTensor.__reduce_ex__ = reduce_for_pickle  # type: ignore[method-assign,assignment]
