"""An optimizer's state and settings, under the names of its parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.checkpoint.job import Job
from shardfx.runtime.checkpoint.parts import Part, part_beside, part_of
from shardfx.runtime.checkpoint.values import is_plain, map_tensors, plain
from shardfx.runtime.optimizer.state import is_owned

# These choose an implementation that suits the machine, so the loading optimizer keeps its own.
_OWN_SETTINGS = ("foreach", "fused", "capturable", "differentiable", "param_names")


def names_by_group(job: Job, optimizer: Optimizer) -> list[list[str]]:
    names = {id(parameter): name for name, parameter in reversed(job.parameters.items())}
    groups = [group["params"] for group in optimizer.param_groups]
    if any(id(parameter) not in names for group in groups for parameter in group):
        raise RunError(
            "The optimizer holds a tensor that is not one of this model's sharded parameters. Create the "
            "optimizer after shardfx.compile, from sharded.parameters(). If it trains several models, pass "
            "all of them in a list."
        )
    return [[names[id(parameter)] for parameter in group] for group in groups]


def settings_of(job: Job, optimizer: Optimizer) -> Any:
    groups = zip(names_by_group(job, optimizer), optimizer.param_groups, strict=True)
    return plain([{**group, "params": names} for names, group in groups], "param_groups")


def state_of(job: Job, optimizer: Optimizer) -> dict[tuple[str, str], Any]:
    """Return the state by parameter name and key: a `Part` for a tensor, and otherwise the plain value."""
    state = {}
    for name in (name for names in names_by_group(job, optimizer) for name in names):
        parameter = job.parameters[name]
        region = job.entries[job.parameter_keys[name]].part.region
        for key, value in optimizer.state.get(parameter, {}).items():
            # Under `distribute_optimizer`, the state's owner need not store any of the parameter.
            owned = next(filter(is_owned, tensors_in(value)), None)
            if (region if owned is None else part_of(owned, job.world).region) is None:
                continue
            where = f"The optimizer's {key!r} for {name}"
            if not isinstance(key, str):
                raise RunError(f"{where} cannot be saved. The keys of its state must be strings.")
            if isinstance(value, torch.Tensor):
                state[name, key] = _part(job, parameter, value, where)
            else:
                state[name, key] = plain(value, where, None if owned is None else local_shard)
    return state


def global_state_of(optimizer: Optimizer) -> Any:
    """Return the state that belongs to no parameter, such as the step count `k` of MADGRAD."""
    return plain(
        {key: value for key, value in optimizer.state.items() if isinstance(key, str)}, "optimizer.state"
    )


def differences(job: Job, optimizer: Optimizer, kind: str, groups: list[dict[str, Any]]) -> list[str]:
    """List how the optimizer differs from the saved one, which had the class `kind` and these groups."""
    current = {name: number for number, names in enumerate(names_by_group(job, optimizer)) for name in names}
    saved = {name: number for number, group in enumerate(groups) for name in group["params"]}
    if kind != type(optimizer).__name__:
        return [f"the optimizer was {kind}, and is now {type(optimizer).__name__}"]
    if len(groups) != len(optimizer.param_groups):
        return [
            f"the optimizer had {len(groups)} parameter groups, and now has {len(optimizer.param_groups)}"
        ]

    def place(number: int | None) -> str:
        return "outside the optimizer" if number is None else f"in the optimizer's group {number}"

    return [
        f"{name} was {place(saved.get(name))}, and is now {place(current.get(name))}"
        for name in current | saved
        if current.get(name) != saved.get(name)
    ]


def restore(
    job: Job,
    optimizer: Optimizer,
    groups: list[dict[str, Any]],
    state: Mapping[str, dict[str, Any]],
    global_state: Mapping[str, Any],
) -> None:
    """Replace all state and settings through `load_state_dict`, which optimizers may override or hook."""
    merged = []
    group_names = names_by_group(job, optimizer)
    for saved, current, names in zip(groups, optimizer.param_groups, group_names, strict=True):
        kept = {key: current[key] for key in _OWN_SETTINGS if key in current}
        on_device = {
            key: torch.as_tensor(saved[key], dtype=value.dtype, device=value.device)
            for key, value in current.items()
            if isinstance(value, torch.Tensor) and key in saved
        }
        merged.append({**current, **saved, **kept, **on_device, "params": names})
    optimizer.load_state_dict({"state": {name: dict(state[name]) for name in state}, "param_groups": merged})
    for name, values in state.items():
        parameter = job.parameters[name]
        loaded = optimizer.state[parameter]
        for key, value in values.items():
            # torch casts state to its parameter's dtype, which would round fp32 state beside bf16 weights.
            if isinstance(value, torch.Tensor):
                if key != "step" and loaded[key].dtype != value.dtype:
                    loaded[key] = value if isinstance(value, DTensor) else value.to(loaded[key].device)
            else:
                # torch does the same inside lists and dicts, and also garbles strings.
                loaded[key] = map_tensors(value, lambda tensor, device=parameter.device: tensor.to(device))  # type: ignore[misc]
    optimizer.state.update(global_state)  # type: ignore[arg-type]


def _part(job: Job, parameter: torch.Tensor, tensor: torch.Tensor, where: str) -> Part:
    if is_plain(tensor):
        return part_beside(parameter, tensor, job.world)
    if is_owned(tensor):
        return replace(part_of(tensor, job.world), sharded=tensor.shape == parameter.shape)
    if isinstance(tensor, DTensor):
        if isinstance(parameter, DTensor) and (tensor.shape, tensor.placements) == (
            parameter.shape,
            parameter.placements,
        ):
            return replace(part_of(parameter, job.world), local=local_shard(tensor))
        if all(placement.is_replicate() for placement in tensor.placements):
            return part_beside(parameter, local_shard(tensor), job.world)
    raise RunError(
        f"{where} is a {type(tensor).__name__} that is neither a plain tensor nor sharded like that "
        "parameter, so it cannot be saved. Leave the optimizer out, or use one of torch's."
    )
