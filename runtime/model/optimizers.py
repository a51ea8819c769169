"""Looks at each optimizer once before it steps, and again once its state or its parameters are new."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from shardfx.compiler.errors import RunError
from shardfx.runtime.model import replaced_parameters
from shardfx.runtime.model.tensor import ShardedTensor, laid_out_like

# Each optimizer's `state` and number of parameters when it was last looked at. Loading replaces the state.
_SEEN: weakref.WeakKeyDictionary[Optimizer, tuple[object, int]] = weakref.WeakKeyDictionary()
# Objects whose `settle()` must run before any optimizer steps, because gradients have not been averaged.
BEFORE_NEXT_STEP: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def mark_replaced(parameters: Iterable[torch.Tensor]) -> None:
    """Shards have replaced these. An optimizer that still holds one would never see a gradient."""
    _watch_optimizers()
    replaced_parameters.add(parameters)
    _SEEN.clear()


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    for key in sorted(BEFORE_NEXT_STEP):
        BEFORE_NEXT_STEP.pop(key).settle()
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
            if isinstance(parameter, ShardedTensor):
                _shard_state(parameter, optimizer.state.get(parameter, {}))
    _SEEN[optimizer] = optimizer.state, count


def _shard_state(parameter: ShardedTensor, state: dict[Any, Any]) -> None:
    """Full tensors from a file would give the right weights, but at the cost of a gather for each."""
    for key, value in state.items():
        is_full = isinstance(value, torch.Tensor) and not isinstance(value, ShardedTensor)
        if is_full and value.dim() and value.shape == parameter.shape:
            state[key] = laid_out_like(parameter, value, checked=False)
