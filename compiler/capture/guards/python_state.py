"""The Python state that a model's code can reach, so that capture can see changes to it and undo them."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import logging
import numbers
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from shardfx.compiler.capture.call import Call
from shardfx.compiler.capture.pytrees import SCALARS, attributes

_DEPTH = 4  # of containers and objects below a module
_WIDTH = 1000  # only the length of a longer container is watched
_TABLES = ("_parameters", "_buffers")  # their entries read as attributes of the module
_LIBRARIES = frozenset({"torch", "shardfx", *sys.stdlib_module_names})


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


def is_users_code(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] not in _LIBRARIES


def _names(code: types.CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return [*code.co_names, *(name for constant in inner for name in _names(constant))]


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
    """The globals and closure cells that a function names, each with a way to set it."""
    scope = function.__globals__
    for name in filter(scope.__contains__, _names(function.__code__)):
        yield name, scope[name], functools.partial(scope.__setitem__, name)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            yield name, cell.cell_contents, functools.partial(setattr, cell, "cell_contents")


def _clear_if_filled(cached: Any, misses: int) -> None:
    """A `functools` cache cannot be read or put back, but it must not keep fake tensors."""
    if cached.cache_info().misses != misses:
        cached.cache_clear()


def _refill(container: Any, contents: Any) -> None:
    now, before = ([*x, *x.values()] if isinstance(x, dict) else list(x) for x in (container, contents))
    if len(now) != len(before) or any(map(operator.is_not, now, before)):
        container.clear()
        (container.update if isinstance(container, dict | set) else container.extend)(contents)


class State:
    """A snapshot of the modules, the loss and the inputs, and of the variables that their code names."""

    def __init__(self, model: nn.Module, loss: Any, call: Call) -> None:
        self.scalars: dict[str, object] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.generators: dict[str, object] = {}
        self._undo: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        modules = dict(model.named_modules())
        self._seen: dict[int, object] = {id(module): module for module in modules.values()}
        kinds = dict.fromkeys(base for module in modules.values() for base in type(module).__mro__)
        self._classes = list(filter(is_users_code, kinds))
        self._names: set[str] = set()
        for name, generator in _generators().items():
            self._walk(generator, name, 1)
        for name, module in modules.items():
            self._walk(vars(module), name or "self", _DEPTH + 1)
        self._walk_class_attributes(["forward"])
        self._walk(loss, "loss", _DEPTH)
        for name, value in call.values.items():
            self._walk(value, f"the input {name}", _DEPTH)

    def _walk_class_attributes(self, names: list[str]) -> None:
        new = [name for name in dict.fromkeys(names) if name not in self._names]
        self._names.update(new)
        for kind, name in itertools.product(self._classes, new):
            if name in vars(kind):
                self._undo.append((_set_class_attribute, (kind, name, vars(kind)[name])))
                self._walk(vars(kind)[name], f"{kind.__name__}.{name}", _DEPTH)

    def _walk_function(self, function: types.FunctionType) -> None:
        """Follow the names in its code, and so the functions and methods that it may call."""
        if "__wrapped__" in vars(function):
            self._walk(vars(function)["__wrapped__"], function.__name__, _DEPTH)
        elif is_users_code(function):
            for name, value, assign in _variables(function):
                self._undo.append((assign, (value,)))
                self._walk(value, f"{name} (of {function.__qualname__})", _DEPTH)
            self._walk_class_attributes(_names(function.__code__))

    def _walk(self, value: Any, path: str, depth: int) -> None:
        if type(value) in SCALARS or isinstance(value, enum.Enum | numbers.Number | itertools.count):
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
                    is_table = isinstance(key, str) and key in _TABLES
                    self._walk(item, path if is_table else f"{path}.{key}", depth - 1)
        elif isinstance(value, types.FunctionType):
            self._walk_function(value)
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            self._walk(value.__func__, path, depth)
            self._walk(getattr(value, "__self__", None), path, depth)
        elif isinstance(value, functools.partial):
            self._walk((value.func, value.args, value.keywords), path, depth)
        elif hasattr(type(value), "__array_interface__") and getattr(value, "size", None) in range(_WIDTH):
            self.scalars[path] = value.tobytes()
            if value.flags.writeable:
                self._undo.append((value.__setitem__, (..., value.copy())))
        elif hasattr(type(value), "cache_info"):
            self._undo.append((_clear_if_filled, (value, value.cache_info().misses)))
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
