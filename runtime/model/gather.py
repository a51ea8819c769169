"""`full_state_dict` and `full_grads`, which gather one tensor at a time to the host."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.cluster.consistency import require_equal
from shardfx.runtime.model.gradients import local_gradients
from shardfx.runtime.model.shards import Shards

# The flags that a rank sends for the parameters that it stores. For the others it sends "-".
_GRADIENT_STATES = {"0": "None", "1": "a gradient"}


def full_state_dict(shards: Shards, rank: int | None) -> dict[str, Any]:
    world = shards.world
    with world.consistency_check(f"full_state_dict(rank={rank})") as check:
        check_rank(rank, world.size)
        shards.check_before_gathering(check)
        state = shards.model.state_dict(keep_vars=True)
    parameter_ids = set(map(id, shards.parameters.values()))
    wanted = rank in (None, world.rank)
    full_tensors: dict[int, Any] = {}  # by identity, so that tied names keep sharing one tensor
    with world.abort_on_error("full_state_dict"):
        for value in state.values():
            if id(value) in full_tensors:
                continue
            if id(value) in parameter_ids:
                full_tensors[id(value)] = value.sharding.gather_to_host(local_shard(value), rank)
            elif isinstance(value, torch.Tensor):
                # A DTensor here is one that a state-dict hook has derived from a parameter.
                full = value.full_tensor() if isinstance(value, DTensor) else value
                full_tensors[id(value)] = full.detach().to("cpu", copy=True) if wanted else None
    return {key: full_tensors.get(id(value), value) for key, value in state.items()} if wanted else {}


def full_grads(shards: Shards, rank: int | None) -> dict[str, torch.Tensor | None]:
    world = shards.world
    with world.consistency_check(f"full_grads(rank={rank})") as check:
        check_rank(rank, world.size)
        gradients = local_gradients(shards)
        check.afterwards.append(lambda: shards.settle(False))
        check.payload = "".join(
            "-" if shards.regions[name] is None else "01"[name in gradients] for name in shards.parameters
        )
    present = []
    for name, *flags in zip(shards.parameters, *check.payloads, strict=True):
        states = {holder: {name: _GRADIENT_STATES[flag]} for holder, flag in enumerate(flags) if flag != "-"}
        require_equal("have different gradients", "Call zero_grad on every rank or on none.", states)
        if "1" in flags:
            present.append(name)
    full_tensors: dict[str, torch.Tensor | None] = dict.fromkeys(shards.parameters)
    for name in present:
        full_tensors[name] = shards.parameters[name].sharding.gather_to_host(gradients.get(name), rank)
    return full_tensors if rank in (None, world.rank) else {}


def check_rank(rank: int | None, size: int) -> None:
    if rank is not None and (isinstance(rank, float) or rank not in range(size)):
        raise RunError(f"There is no rank {rank!r}. Pass one from 0 to {size - 1}, or None for every rank.")
