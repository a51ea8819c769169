"""Moves optimizers to the sharded parameters, and checks each one before it steps."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from shardfx.compiler.errors import RunError
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model import replaced_parameters
from shardfx.runtime.model.reads import allow_lone_saves
from shardfx.runtime.model.tensor import ShardedTensor, laid_out_like

# Each optimizer's `state` and number of parameters when it was last looked at. Loading replaces the state.
_SEEN: weakref.WeakKeyDictionary[Optimizer, tuple[object, int]] = weakref.WeakKeyDictionary()
# For each model with unaveraged gradients, by its world's number: the object whose `settle_before_step()`
# averages them.
BEFORE_NEXT_STEP: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def mark_replaced(parameters: Iterable[torch.Tensor]) -> None:
    """Record that shards have replaced these parameters, so that an optimizer which holds one raises."""
    _watch_optimizers()
    replaced_parameters.add(parameters)
    _SEEN.clear()


def move_to_shards(shards: Mapping[int, ShardedTensor]) -> None:
    """Point every optimizer at the shards, which are keyed by the id of the parameter that each replaced.

    This cannot wait for the first step, since `zero_grad` and `GradScaler.unscale_` read the groups earlier.
    torch keeps no list of optimizers, so they are found among the garbage collector's objects.
    """
    for optimizer in (obj for obj in gc.get_objects() if issubclass(type(obj), Optimizer)) if shards else ():
        # A wrapper that only forwards these has no groups of its own.
        for group in vars(optimizer).get("param_groups", ()):
            for index, old in enumerate(group["params"]):
                if id(old) in shards:
                    group["params"][index] = shards[id(old)]
                    if old in optimizer.state:
                        state = optimizer.state[shards[id(old)]] = optimizer.state.pop(old)
                        _move_state(shards[id(old)], state, group)


def _move_state(parameter: ShardedTensor, state: dict[Any, Any], group: Mapping[str, Any]) -> None:
    shard_state(parameter, state)
    step_is_on_device = group.get("fused") or group.get("capturable")
    for key, value in state.items():
        if type(value) is torch.Tensor and (key != "step" or step_is_on_device):
            state[key] = value.to(parameter.device)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if BEFORE_NEXT_STEP:
        for number in sorted({world.number for world in _worlds(optimizer)}.intersection(BEFORE_NEXT_STEP)):
            BEFORE_NEXT_STEP.pop(number).settle_before_step()
    if not torch.compiler.is_compiling() and (first := next(_worlds(optimizer), None)):
        first.reads.before_update()
    count = sum(len(group["params"]) for group in optimizer.param_groups)
    seen_state, seen_count = _SEEN.get(optimizer, (None, 0))
    if seen_state is optimizer.state and seen_count == count:
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if replaced_parameters.is_replaced(parameter):
                raise RunError(
                    "This optimizer holds a parameter that shardfx has since replaced by its shard, so it "
                    "would train nothing. Make the optimizer afterwards, from sharded.parameters()."
                )
    shard_optimizer(optimizer)
    _SEEN[optimizer] = optimizer.state, count
    allow_lone_saves(optimizer)


def _worlds(optimizer: Optimizer) -> Iterator[World]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(parameter, ShardedTensor):
                yield parameter.sharding.grid.world


def shard_optimizer(optimizer: Optimizer) -> None:
    """Keep only this rank's shards of state that holds full tensors, as from a checkpoint of DDP."""
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, ShardedTensor):
            shard_state(parameter, state)


def shard_state(parameter: ShardedTensor, state: dict[Any, Any]) -> None:
    """Shard the full tensors in one parameter's state, each of which would cost a gather at every step."""
    for key, value in state.items():
        is_full = isinstance(value, torch.Tensor) and not isinstance(value, ShardedTensor)
        if is_full and value.dim() and value.shape == parameter.shape:
            state[key] = laid_out_like(parameter, value, checked=False)
