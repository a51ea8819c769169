"""Puts sharded tensors together again on the host, one at a time."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardfx.compiler.errors import RunError
from shardfx.runtime.cluster.consistency import require_equal
from shardfx.runtime.model.gradients import local_gradient, with_gradients
from shardfx.runtime.model.shards import Shards
from shardfx.runtime.transport.base import broadcast
from shardfx.runtime.transport.pending import PendingOps


def full_state_dict(shards: Shards, rank: int | None) -> dict[str, Any]:
    world = shards.world
    with world.consistency_check(f"full_state_dict(rank={rank})") as check:
        check_rank(rank, world.size)
        shards.check_before_saving(check)
        state = shards.model.state_dict(keep_vars=True)
    names = {id(parameter): name for name, parameter in shards.parameters.items()}
    wanted = rank in (None, world.rank)
    full_tensors: dict[int, Any] = {}  # by identity, so that tied names keep sharing one tensor
    with world.abort_on_error("full_state_dict"):
        for value in state.values():
            if id(value) in full_tensors:
                continue
            if name := names.get(id(value)):
                full_tensors[id(value)] = assemble(shards, name, shards.local(name), rank)
            elif isinstance(value, torch.Tensor):
                # A DTensor here is one that a state-dict hook has derived from a parameter.
                full = value.full_tensor() if isinstance(value, DTensor) else value
                full_tensors[id(value)] = full.detach().to("cpu", copy=True) if wanted else None
    return {key: full_tensors.get(id(value), value) for key, value in state.items()} if wanted else {}


def full_grads(shards: Shards, rank: int | None) -> dict[str, torch.Tensor | None]:
    world = shards.world
    with world.consistency_check(f"full_grads(rank={rank})") as check:
        check_rank(rank, world.size)
        own = {name: local_gradient(shards, name) for name in with_gradients(shards)}
        check.afterwards.append(lambda: shards.settle(False))
        check.payload = "".join(
            "-" if shards.regions[name] is None else "1" if name in own else "0" for name in shards.parameters
        )
    present = {}
    for index, name in enumerate(shards.parameters):
        flags = {
            holder: payload[index] == "1"
            for holder, payload in enumerate(check.payloads)
            if payload[index] != "-"
        }
        states = {holder: {name: "a gradient" if flag else "None"} for holder, flag in flags.items()}
        require_equal("have different gradients", "Call zero_grad on every rank or on none.", states)
        present[name] = any(flags.values())
    with world.abort_on_error("full_grads"):
        full_tensors = {
            name: assemble(shards, name, own.get(name), rank) if present[name] else None for name in present
        }
    return full_tensors if rank in (None, world.rank) else {}


def check_rank(rank: int | None, size: int) -> None:
    if rank is not None and (isinstance(rank, float) or rank not in range(size)):
        raise RunError(f"There is no rank {rank!r}. Pass one from 0 to {size - 1}, or None for every rank.")


def assemble(shards: Shards, name: str, shard: torch.Tensor | None, rank: int | None) -> torch.Tensor | None:
    """Gather the shards on one rank, which broadcasts the full tensor if all ranks want it."""
    world, storage = shards.world, shards.storage[name]
    group, root, activity = world.everyone(on_host=True), rank or 0, f"gathering {name}"
    empty = functools.partial(torch.empty, dtype=storage.dtype, device="cpu")
    full = empty(storage.shape) if rank in (None, world.rank) else None
    pending, arrivals = PendingOps(group, activity), []
    for holder, region in shards.parameters[name].sharding.parts.items():
        if holder == world.rank:
            assert shard is not None
            part = shard.detach().cpu()
            if holder != root:
                pending.send(part.contiguous(), root)
            else:
                arrivals.append((region, part))
        elif world.rank == root:
            part = empty([run.stop - run.start for run in region])
            pending.receive(part, holder)
            arrivals.append((region, part))
    pending.wait()
    if full is not None:
        for region, part in arrivals:
            full[region] = part
        if rank is None:
            broadcast(group, activity, full, root)
    return full
