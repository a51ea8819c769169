"""The Python state that a model's code can reach, so that capture can see changes to it and undo them."""

from __future__ import annotations

import inspect
import logging
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardfx.compiler.capture.trees import SCALARS, attributes
from shardfx.compiler.torch_private import MODULE_HOOKS

_DEPTH = 4  # of containers and objects below a module
_WIDTH = 1000  # only the length of a longer container is watched
_LIBRARIES = ("torch", "shardfx")


def _generators() -> dict[str, Any]:
    """The global random generators, as objects with `getstate` or `get_state`."""
    found: dict[str, Any] = {"Python's random": random}
    if "numpy" in sys.modules:
        found["numpy's random"] = sys.modules["numpy"].random
    return found


def _generator_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], None]] | None:
    if value is random or (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)):
        return value.getstate, value.setstate
    numpy = sys.modules.get("numpy.random")
    if numpy and (value is numpy or isinstance(value, numpy.RandomState)):
        return value.get_state, value.set_state
    if numpy and isinstance(value, numpy.Generator):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    return None


def _comparable(state: Any) -> Any:
    if isinstance(state, dict | tuple):
        return [_comparable(part) for part in (state.values() if isinstance(state, dict) else state)]
    return state.tobytes() if hasattr(state, "tobytes") else state


def _variables(function: Any) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
    """The globals and closure cells that a function names, each with a way to set it."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(function) or str(function.__module__).partition(".")[0] in _LIBRARIES:
        return
    scope = function.__globals__
    for name in filter(scope.__contains__, function.__code__.co_names):
        yield name, scope[name], lambda value, name=name: scope.__setitem__(name, value)  # type: ignore[misc]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if cell != types.CellType():
            yield name, cell.cell_contents, lambda value, cell=cell: setattr(cell, "cell_contents", value)  # type: ignore[misc]


def _refill(container: Any, contents: Any) -> None:
    now, before = (list(x.items() if isinstance(x, dict) else zip(x)) for x in (container, contents))
    same = len(now) == len(before) and all(a[0] is b[0] and a[-1] is b[-1] for a, b in zip(now, before))  # noqa: B905
    if not same:
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


class State:
    """A snapshot of the modules' attributes, their classes', and the variables that their code names."""

    def __init__(self, model: nn.Module, loss: Any) -> None:
        self.scalars: dict[str, object] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.generators: dict[str, object] = {}
        self._undo: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        modules = dict(model.named_modules())
        self._seen = {id(module): module for module in modules.values()}
        for name, generator in _generators().items():
            self._walk(generator, name, 1)
        for name, module in modules.items():
            self._walk(vars(module), name or "self", _DEPTH + 1)
        for kind in dict.fromkeys(base for module in modules.values() for base in type(module).__mro__):
            if kind.__module__.partition(".")[0] not in (*_LIBRARIES, "builtins"):
                self._walk_class(kind)
        hooks = [hook for m in modules.values() for kind in MODULE_HOOKS for hook in vars(m)[kind].values()]
        for function in (loss, *hooks):
            self._walk(getattr(function, "__self__", function), "the loss or a hook", _DEPTH)
            self._walk_function(function)

    def _walk_class(self, kind: type) -> None:
        for name, value in vars(kind).items():
            if name == "forward":
                self._walk_function(value)
            elif type(value) in (bool, int, float, list, dict, type(None)) and not name.startswith("__"):
                self._undo.append((_set_class_attribute, (kind, name, value)))
                self._walk(value, f"{kind.__name__}.{name}", 1)

    def _walk_function(self, function: Any) -> None:
        for name, value, assign in _variables(function):
            self._undo.append((assign, (value,)))
            self._walk(value, f"{name} (used by {getattr(function, '__qualname__', 'the loss')})", 2)

    def _walk(self, value: Any, path: str, depth: int) -> None:
        if type(value) in SCALARS:
            self.scalars[path] = repr(value)
            return
        if isinstance(value, torch.Tensor):
            self.tensors[path] = value
            return
        if not depth or id(value) in self._seen or isinstance(value, logging.Logger):
            return
        self._seen[id(value)] = value
        if isinstance(value, dict | list | set | deque):
            self._undo.append((_refill, (value, dict(value) if isinstance(value, dict) else list(value))))
        if isinstance(value, dict | list | set | deque | tuple):
            if not isinstance(value, dict) or len(value) > _WIDTH:
                self.scalars[f"the length of {path}"] = len(value)
            if len(value) <= _WIDTH and not isinstance(value, set):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    self._walk(item, f"{path}.{key}", depth - 1)
        elif access := _generator_access(value):
            self._undo.append((access[1], (access[0](),)))
            self.generators[path] = _comparable(access[0]())
        elif not type(value).__module__.startswith("shardfx.") and (fields := attributes(value)):
            self._walk(fields, path, depth)

    def restore(self) -> None:
        for undo, args in self._undo:
            undo(*args)

    def drawn_from(self, before: State) -> list[str]:
        return [path for path, state in before.generators.items() if self.generators.get(path) != state]

    def changes(self, before: State) -> list[str]:
        """What differs from `before`, other than a tensor that another has replaced."""
        old, new = ({**dict.fromkeys(state.tensors, "a tensor"), **state.scalars} for state in (before, self))
        return [path for path in old | new if old.get(path) != new.get(path)]

    def replaced(self, before: State) -> list[str]:
        return [path for path, tensor in self.tensors.items() if before.tensors.get(path) is not tensor]


def _set_class_attribute(kind: type, name: str, value: object) -> None:
    if vars(kind).get(name) is not value:
        setattr(kind, name, value)
