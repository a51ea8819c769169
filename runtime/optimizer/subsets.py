"""Runs an optimizer's own step on some of its parameters, and tests whether that gives the same updates."""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import TorchDispatchMode, unobserved
from shardfx.runtime.model.tensor import as_parameter
from shardfx.runtime.optimizer.state import split

_TRIAL_STEPS, _TRIAL_SIZE, _TRIAL_LEAST_LR = 4, 8, 1e-3


def step_subset(
    cls: type[Optimizer],
    optimizer: Optimizer,
    substitutes: Mapping[Tensor, Tensor],
    states: dict[Tensor, Any],
) -> None:
    """Run `cls.step` as if the optimizer held only the values of `substitutes`, each in the place of its key.

    `states` has their state under the same keys, and is updated.
    """
    groups, state = optimizer.param_groups, optimizer.state
    lists: list[dict[str, Any]] = [
        {key: group[key] for key in ("params", "param_names") if key in group} for group in groups
    ]
    for group, full in zip(groups, lists, strict=True):
        kept = [index for index, parameter in enumerate(full["params"]) if parameter in substitutes]
        group.update({key: [values[index] for index in kept] for key, values in full.items()})
        group["params"] = [substitutes[parameter] for parameter in group["params"]]
    optimizer.state = defaultdict(dict, _global_state(state) | {substitutes[p]: states[p] for p in states})
    try:
        # torch wraps a class's step to run the hooks, which the caller's step has done already.
        step: Any = cls.step
        (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer)
        states |= {p: optimizer.state[full] for p, full in substitutes.items() if full in optimizer.state}
        state.update(_global_state(optimizer.state))
    finally:
        optimizer.state = state
        for group, full in zip(groups, lists, strict=True):
            group.update(full)


def describe_settings(optimizer: Optimizer) -> dict[str, str]:
    """Return the groups' numbers and flags as text. Those on a GPU are left out, to avoid a wait."""

    def text(value: Any) -> str:
        if isinstance(value, list | tuple):
            return f"({', '.join(map(text, value))})"
        if type(value) is Tensor and value.is_cpu and value.numel() == 1:
            return repr(value.item())
        return str(value) if isinstance(value, int | float | str | None) else type(value).__name__

    return {
        f"{key} of group {number}": text(value)
        for number, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key not in ("params", "param_names")
    }


def why_inseparable(cls: type[Optimizer], params: Sequence[Any], options: Mapping[str, Any]) -> str | None:
    """Return why `cls` cannot update each parameter on another rank, or None if it can.

    It is tried on two tiny tensors for each group: with both, with only the second, and with neither.
    """
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        return "its step evaluates the model itself"
    try:
        # Eagerly, so that a compiled step is not specialized to the tiny shapes.
        with unobserved(), torch.compiler.set_stance("force_eager"), _NoCollectives():  # type: ignore[no-untyped-call]
            trials = [_trial(cls, params, options, kept) for kept in (None, slice(1, 2), slice(0))]
    except _CollectiveCalled:
        raise RunError(
            f"{cls.__name__} calls torch.distributed, so it would divide the work a second time. Give "
            "distribute_optimizer a class that is written for one process, such as torch.optim.Muon."
        ) from None
    except Exception as error:
        return f"it failed in a trial on a subset of small tensors ({type(error).__name__}: {error})"
    (expected, settings), (alone, settings_alone), (_, settings_idle) = trials
    if settings == settings_alone == settings_idle and all(map(torch.equal, expected, alone)):
        return None
    return "one parameter's update depends on the others, as through a global norm or shared random draws"


class _CollectiveCalled(Exception):
    pass


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in getattr(func, "namespace", ""):
            raise _CollectiveCalled
        return func(*args, **kwargs or {})


def _trial(
    cls: type[Optimizer], params: Sequence[Any], options: Mapping[str, Any], kept: slice | None
) -> tuple[list[Tensor], dict[str, str]]:
    """Return each group's second tensor after a few steps, and the settings."""
    generator, pairs = torch.Generator().manual_seed(0), list[list[Tensor]]()

    def random(shape: Sequence[int], device: torch.device) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device)

    def tiny(members: Sequence[Any]) -> list[Any]:
        if not members:
            return []
        name, like = members[0] if isinstance(members[0], tuple) else (None, members[0])
        device = torch.device("cpu") if like.is_meta else like.device
        shapes = ([min(size, _TRIAL_SIZE) + extra for size in like.shape] for extra in (1, 0))
        pairs.append([as_parameter(random(shape, device), like) for shape in shapes])
        return [tensor if name is None else (name, tensor) for tensor in pairs[-1]]

    if isinstance(params[0], dict):
        groups = [
            copy.deepcopy(group | {"params": None}) | {"params": tiny(group["params"])} for group in params
        ]
    else:
        groups = tiny(params)
    optimizer = cls(groups, **copy.deepcopy(dict(options)))
    for group in optimizer.param_groups:
        # A warm-up may start from 0, where all updates would look alike.
        if isinstance(lr := group.get("lr"), int | float | Tensor) and lr < _TRIAL_LEAST_LR:
            group["lr"] = lr + _TRIAL_LEAST_LR
    device = pairs[0][0].device
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for step in range(_TRIAL_STEPS):
            for first, second in pairs:
                # Of very different sizes, which change: a constant factor would cancel in most updates.
                first.grad = random(first.shape, first.device) * 10.0 ** (step + 1)
                second.grad = random(second.shape, second.device) + 1
            if kept is None:
                optimizer.step()
                continue
            substitutes = {p: as_parameter(p.detach().clone(), p) for pair in pairs for p in pair[kept]}
            for tensor, substitute in substitutes.items():
                substitute.grad = tensor.grad
            states = {tensor: optimizer.state[tensor] for tensor in substitutes if tensor in optimizer.state}
            step_subset(cls, optimizer, substitutes, states)
            optimizer.state.update(states)
            split(list(states.values()))  # which fails if the state cannot be sent to the other ranks
            for tensor, substitute in substitutes.items():
                tensor.detach().copy_(substitute.detach())
    return [second.detach().cpu() for _, second in pairs], describe_settings(optimizer)


def _global_state(state: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in state.items() if not isinstance(key, Tensor)}
