"""An optimizer's state and settings, under the names of its parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.checkpoint.parts import Part, sharded_like, whole_beside
from shardfx.runtime.checkpoint.values import is_plain, plain
from shardfx.runtime.model.shards import Shards

# These say how an update is computed and not what it is. They suit the machine, so a checkpoint leaves them.
_OWN_SETTINGS = ("foreach", "fused", "capturable", "differentiable", "param_names")


def slot_of(number: int) -> str:
    """The key under which a checkpoint has that optimizer of a list."""
    return f"optimizer_{number}" if number else "optimizer"


def by_slot(optimizers: Sequence[Optimizer]) -> dict[str, Optimizer]:
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise RunError(
                f"optimizer must be a torch.optim.Optimizer or a list, not a {type(optimizer).__name__}."
            )
    return {slot_of(number): optimizer for number, optimizer in enumerate(optimizers)}


def names_by_group(shards: Shards, optimizer: Optimizer) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in shards.parameters.items()}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(id(parameter) not in names for group in groups for parameter in group):
        raise RunError(
            "The optimizer holds a tensor that is not one of this model's sharded parameters. Make it after "
            "shardfx.compile, from sharded.parameters()."
        )
    return [[names[id(parameter)] for parameter in group] for group in groups]


def settings_of(shards: Shards, optimizer: Optimizer) -> list[dict[str, Any]]:
    groups = zip(names_by_group(shards, optimizer), optimizer.param_groups, strict=True)
    settings: list[dict[str, Any]] = plain(
        [{**group, "params": names} for names, group in groups], "param_groups"
    )
    return settings


def state_of(shards: Shards, optimizer: Optimizer) -> dict[tuple[str, str], Any]:
    """By parameter and key: a `Part` for a tensor, and else the value. Frozen parameters have theirs too."""
    found = {}
    for name, parameter in shards.parameters.items():
        if shards.regions[name] is not None:
            for key, value in optimizer.state.get(parameter, {}).items():
                where = f"The optimizer's {key!r} for {name}"
                if not isinstance(key, str):
                    raise RunError(f"{where} cannot be saved. The keys of its state must be strings.")
                is_tensor = isinstance(value, torch.Tensor)
                found[name, key] = _part(shards, name, value, where) if is_tensor else plain(value, where)
    return found


def differences(shards: Shards, optimizer: Optimizer, kind: str, groups: list[dict[str, Any]]) -> list[str]:
    """How the optimizer differs from the one that was saved."""
    own = {name: at for at, names in enumerate(names_by_group(shards, optimizer)) for name in names}
    saved = {name: at for at, group in enumerate(groups) for name in group["params"]}
    if kind != type(optimizer).__name__:
        return [f"the optimizer was {kind}, and is now {type(optimizer).__name__}"]
    if len(groups) != len(optimizer.param_groups):
        return [
            f"the optimizer had {len(groups)} parameter groups, and now has {len(optimizer.param_groups)}"
        ]

    def place(at: int | None) -> str:
        return "outside the optimizer" if at is None else f"in the optimizer's group {at}"

    return [
        f"{name} was {place(saved.get(name))}, and is now {place(own.get(name))}"
        for name in own | saved
        if own.get(name) != saved.get(name)
    ]


def restore(
    shards: Shards, optimizer: Optimizer, groups: list[dict[str, Any]], state: Mapping[str, dict[str, Any]]
) -> None:
    """Replace all state and settings. It goes through `load_state_dict`, which optimizers hook into."""
    merged = []
    for saved, own, names in zip(
        groups, optimizer.param_groups, names_by_group(shards, optimizer), strict=True
    ):
        kept = {key: own[key] for key in _OWN_SETTINGS if key in own}
        on_device = {
            key: torch.as_tensor(saved[key], dtype=value.dtype, device=value.device)
            for key, value in own.items()
            if isinstance(value, torch.Tensor) and key in saved
        }
        merged.append({**own, **saved, **kept, **on_device, "params": names})
    optimizer.load_state_dict({"state": {name: dict(state[name]) for name in state}, "param_groups": merged})
    for name, values in state.items():
        loaded = optimizer.state[shards.parameters[name]]
        for key, value in values.items():
            # torch casts state to its parameter's dtype, which would round fp32 state beside bf16 weights.
            if isinstance(value, torch.Tensor) and key != "step" and loaded[key].dtype != value.dtype:
                loaded[key] = value if isinstance(value, DTensor) else value.to(loaded[key].device)


def _part(shards: Shards, name: str, tensor: torch.Tensor, where: str) -> Part:
    if is_plain(tensor):
        return whole_beside(shards, name, tensor)
    if isinstance(tensor, DTensor):
        parameter = shards.parameters[name]
        if (tensor.shape, tensor.placements) == (parameter.shape, parameter.placements):
            return sharded_like(shards, name, local_shard(tensor))
        if all(placement.is_replicate() for placement in tensor.placements):
            return whole_beside(shards, name, local_shard(tensor))
    raise RunError(
        f"{where} is a {type(tensor).__name__} that is neither a plain tensor nor sharded like that "
        "parameter, so it cannot be saved. Leave the optimizer out, or use one of torch's."
    )
