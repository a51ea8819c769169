"""Helpers that the trainers share. Each trainer sets up its data loaders before it shards the model."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from shardfx.compiler.errors import CompileError
from shardfx.compiler.spec import Spec

SpecLike = Spec | str | os.PathLike[str]


def data_shards(spec: Spec, world_size: int) -> list[int]:
    """Return each rank's data shard, as `sharded.data_shard` will give it."""
    mesh = spec.build_mesh(world_size)
    return [mesh.index(spec.data_axes, mesh.coordinates(rank)) for rank in range(world_size)]


def needs_example(spec: Spec) -> bool:
    """Whether the spec needs a trace to decide where parameters are stored."""
    return bool(spec.pipeline or spec.tensor or spec.memory)


class _Called(BaseException):
    """Ends a step at its first call of the model. The step's own handlers do not catch it."""


def first_call(
    step: Callable[[], object], modules: Iterable[nn.Module]
) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
    """Run `step` up to its first call of one of `modules`, and return that module and the arguments."""

    def stop(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Called(module, args, kwargs)

    hooks = [module.register_forward_pre_hook(stop, prepend=True, with_kwargs=True) for module in modules]
    try:
        step()
    except _Called as called:
        module, args, kwargs = called.args
        return module, args, kwargs
    finally:
        for hook in hooks:
            hook.remove()
    raise CompileError(
        "This spec is planned from the step's first call of the model, but the step made none. Call the "
        "model as model(...), and not as model.forward(...)."
    )
