"""The arguments of one call, as leaves under the names that `input` statements use."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from shardfx.compiler.capture.subclasses import check_input
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.trace import WITH_LOSS, Mode
from shardfx.compiler.pytrees import Tree, flatten, unflatten

Loss = Callable[..., Any]


@dataclass(frozen=True)
class Call:
    mode: Mode
    values: dict[str, object]  # every leaf
    tensors: dict[str, torch.Tensor]  # the leaves that are tensors
    positional: tuple[Tree, ...]
    keywords: tuple[tuple[str, Tree], ...]
    # Shapes with sizes that vary, to trace with in place of the tensors' own, which have their hints.
    varying: Mapping[str, Shape] = field(default_factory=dict)
    per_rank: bool = False  # whether these are one data shard's arguments, and not the global batch

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: self.varying.get(name) or tuple(tensor.shape) for name, tensor in self.tensors.items()}

    @property
    def others(self) -> dict[str, object]:
        """The leaves that are not tensors."""
        return {name: value for name, value in self.values.items() if name not in self.tensors}

    def with_tensors(self, tensors: Mapping[str, torch.Tensor]) -> Call:
        """The same call with some of its tensors replaced."""
        return replace(self, values={**self.values, **tensors}, tensors={**self.tensors, **tensors})

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """New `args` and `kwargs` around the leaves."""
        args = tuple(unflatten(tree, self.values) for tree in self.positional)
        return args, {name: unflatten(tree, self.values) for name, tree in self.keywords}


def _formals(function: Callable[..., Any]) -> tuple[tuple[str, ...], str]:
    """The names of the positional parameters, and of the one that takes the rest."""
    try:
        formals = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in function
        return (), "args"
    names = tuple(f.name for f in formals if f.kind in (f.POSITIONAL_ONLY, f.POSITIONAL_OR_KEYWORD))
    return names, next((f.name for f in formals if f.kind is f.VAR_POSITIONAL), "args")


_cached_formals = functools.lru_cache(maxsize=64)(_formals)


def positional_names(model: nn.Module, loss: Loss | None, count: int) -> list[str]:
    function = model.forward if loss is None else loss
    skipped = int(loss is not None)
    # The cache holds plain functions only, so that it keeps no model alive.
    if inspect.ismethod(function):
        function, skipped = function.__func__, skipped + 1
    plain = inspect.isfunction(function) and not function.__closure__
    names, rest = _cached_formals(function) if plain else _formals(function)
    names = names[skipped:]
    return [*names[:count], *(f"{rest}.{index}" for index in range(count - len(names)))]


def bind(
    model: nn.Module, loss: Loss | None, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Call:
    """Name the arguments by the signature of `loss`, or of `forward` where no loss is called."""
    values: dict[str, object] = {}
    names = positional_names(model, loss if mode in WITH_LOSS else None, len(args)) if args else []
    positional = tuple(flatten(value, name, values) for name, value in zip(names, args, strict=True))
    keywords = tuple((name, flatten(value, name, values)) for name, value in kwargs.items())
    tensors = {name: value for name, value in values.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        check_input(name, tensor)
    return Call(mode, values, tensors, positional, keywords)
