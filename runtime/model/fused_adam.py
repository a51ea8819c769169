"""Lets torch's fused Adam and AdamW go straight to this rank's shards.

DTensor's dispatch describes the tensors of the call anew at each step, which costs 30 microseconds a
parameter. The update is elementwise, so there is nothing to work out if a parameter's tensors are laid out
alike. Any other call goes the usual way.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardfx.compiler.torch_private import OpOverload, dtensor_handlers, dtensor_spec, local_shard
from shardfx.runtime.model.misuse import MESHES

aten = torch.ops.aten


def update_shards_directly() -> None:
    for packet in (aten._fused_adam_, aten._fused_adamw_):
        for op in (packet.default, packet.tensor_lr):
            dtensor_handlers().setdefault(op, _update)


def _update(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    *lists, steps = args  # parameters, gradients and moments; then the counts of steps
    if _laid_out_alike(lists) and not any(isinstance(it, DTensor) for it in (*steps, *kwargs.values())):
        op(*([local_shard(tensor) for tensor in tensors] for tensors in lists), steps, **kwargs)
        return
    handler = dtensor_handlers().pop(op)
    try:
        op(*args, **kwargs)
    finally:
        dtensor_handlers()[op] = handler


def _laid_out_alike(lists: Sequence[Sequence[torch.Tensor]]) -> bool:
    if not all(isinstance(tensor, DTensor) for tensors in lists for tensor in tensors):
        return False
    first, *others = ([dtensor_spec(tensor) for tensor in tensors] for tensors in lists if tensors)
    meshes = {id(spec.mesh): spec.mesh for spec in first}.values()
    return all(mesh in MESHES for mesh in meshes) and all(
        spec is own or (spec.mesh, spec.placements) == (own.mesh, own.placements)
        for specs in others
        for spec, own in zip(specs, first, strict=True)
    )
