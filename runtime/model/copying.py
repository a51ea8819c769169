"""`copy.deepcopy`, `pickle` and `torch.save` of sharded tensors."""

from __future__ import annotations

import copy
import threading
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
    is_local,
)


class _Saving(threading.local):
    """The `torch.save` that this thread is in, and the full tensors that it has yet to pickle, by id."""

    def __init__(self) -> None:
        self.frame: FrameType | None = None
        self.wholes: dict[int, Tensor] = {}


_saving = _Saving()


def deep_copy(tensor: ShardedTensor, memo: dict[int, Any]) -> Tensor:
    """Copy the shard. If only this rank copies a parameter, return a full, plain one instead."""
    is_parameter = isinstance(tensor, nn.Parameter)
    world, read = tensor.sharding.grid.world, TensorRead([tensor])
    if is_parameter and read.tensors and world.is_script_thread() and not torch.compiler.is_compiling():
        with world.consistency_check("copying a parameter", read):
            pass
    if read.is_alone:
        made: Tensor = nn.Parameter(read.full(tensor), tensor.requires_grad)
    else:
        made = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    vars(made).update(copy.deepcopy(attributes_of(tensor), memo))  # among them, that it is a parameter
    if tensor.is_leaf and not is_parameter:
        made.grad = copy.deepcopy(tensor.grad, memo)
    return made


def reduce_for_pickle(tensor: ShardedTensor, protocol: Any) -> Any:
    """Pickle the full values as a plain tensor. Those of a sharded tensor are gathered to the host."""
    if is_local(tensor):
        saved = local_shard(tensor)
    elif (frame := enclosing_torch_save()) or tensor.sharding.grid.world.is_script_thread():
        is_view = isinstance(tensor, ShardedView)
        saved = tensor.replay(_whole(tensor.base, frame)).clone() if is_view else _whole(tensor, frame)  # type: ignore[attr-defined]
    else:
        saved = as_dtensor(tensor)  # for torch's asynchronous checkpoints, which send shards to a process
    saved = saved.detach().requires_grad_(tensor.requires_grad)
    return (as_parameter(saved, tensor) if isinstance(tensor, nn.Parameter) else saved).__reduce_ex__(
        protocol
    )


def _whole(tensor: ShardedTensor, frame: FrameType | None) -> Tensor:
    """Return the full values of `tensor`.

    The first call inside a `torch.save` gathers all of its tensors, so that they come from one step.
    """
    if frame is not _saving.frame:
        given = sharded_among(_tensors_to_save(frame.f_locals["obj"])) if frame else ()
        _saving.frame, _saving.wholes = frame, gather_all("torch.save", given, on_host=True)
    whole = _saving.wholes.pop(id(tensor), None)
    if not _saving.wholes:
        _saving.frame = None  # which holds all that was saved
    return gather_all("torch.save", [tensor], on_host=True)[id(tensor)] if whole is None else whole


def _tensors_to_save(value: Any) -> list[Tensor]:
    items = value.values() if isinstance(value, dict) else [value]
    return [
        tensor
        for item in items
        for tensor in (item.parameters() if isinstance(item, nn.Module) else tensors_in(item))
    ]


ShardedTensor.__deepcopy__ = deep_copy  # type: ignore[method-assign,assignment]
ShardedTensor.__reduce_ex__ = reduce_for_pickle  # type: ignore[method-assign,assignment]
