"""What a loss function reads from outside itself, so that changing it compiles again.

This runs on every step, so it follows only names that the code spells. A trainer's `self.beta` counts where
the loss mentions it, and its `self.step` does not.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from shardfx.compiler.capture.guards.code import is_users
from shardfx.compiler.capture.pytrees import SCALARS, attributes

_DEPTH = 8  # of calls, objects and containers
_WIDTH = 256  # only so many items of a list are watched


@functools.lru_cache(maxsize=1024)
def _spelled(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that `code` loads, and every word in it that may be an attribute or a key."""
    loaded = [it.argval for it in dis.get_instructions(code) if it.opname == "LOAD_GLOBAL"]
    words = [*code.co_names, *(it for it in code.co_consts if isinstance(it, str))]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            loaded += _spelled(inner)[0]
            words += _spelled(inner)[1]
    return tuple(dict.fromkeys(loaded)), tuple(dict.fromkeys(words))


def is_users_code(value: Any) -> bool:
    return is_users(value.__module__)


def _words(function: Any) -> tuple[str, ...]:
    return _spelled(function.__code__)[1] if isinstance(function, types.FunctionType) else ()


def _outer_variables(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    scope = function.__globals__
    yield from ((name, scope[name]) for name in _spelled(function.__code__)[0] if name in scope)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the cell is empty
            yield name, cell.cell_contents


def _parts(value: Any, path: str, words: tuple[str, ...]) -> Iterator[tuple[Any, str, tuple[str, ...]]]:
    """What code that spells `words` can reach through `value`, each with the words to go on by."""
    if isinstance(value, types.FunctionType):
        if "__wrapped__" in vars(value):
            yield vars(value)["__wrapped__"], path, words
        elif is_users_code(value):
            for name, item in _outer_variables(value):
                yield item, f"{name} (of {value.__qualname__})", _words(value)
    elif isinstance(value, types.MethodType):
        yield value.__func__, path, words
        yield value.__self__, f"self (of {value.__func__.__qualname__})", _words(value.__func__)
    elif isinstance(value, functools.partial):
        yield value.func, path, words
        for key, item in (*enumerate(value.args), *value.keywords.items()):
            yield item, f"{path}.{key}", _words(value.func)
    elif isinstance(value, list | tuple):
        yield from ((item, f"{path}.{at}", words) for at, item in enumerate(value[:_WIDTH]))
    elif isinstance(value, dict):
        yield from ((value[word], f"{path}.{word}", words) for word in words if word in value)
    elif not isinstance(value, types.ModuleType):
        fields = {} if isinstance(value, type) else attributes(value)
        yield from ((fields[word], f"{path}.{word}", words) for word in words if word in fields)
        for kind in filter(is_users_code, (value if isinstance(value, type) else type(value)).__mro__):
            for word in filter(vars(kind).__contains__, (*words, "__call__")):
                member = vars(kind)[word]
                member = member.fget if isinstance(member, property) else member
                if isinstance(member, types.FunctionType):
                    member = types.MethodType(member, value)
                yield member, f"{kind.__name__}.{word}", words


def variables(loss: Any) -> dict[str, Any]:
    """The scalars, tensors and modules that `loss` reads, other than through its arguments."""
    found: dict[str, Any] = {}
    seen: dict[tuple[int, tuple[str, ...]], object] = {}  # holding each object keeps its id from being reused

    def walk(value: Any, path: str, words: tuple[str, ...], depth: int) -> None:
        if type(value).__module__.startswith("shardfx."):
            return  # a sharded model, whose counters change at every step
        if type(value) in SCALARS or isinstance(value, float | int | Tensor | nn.Module):
            found[path] = value
        elif depth and (id(value), words) not in seen:
            seen[id(value), words] = value
            for part in _parts(value, path, words):
                walk(*part, depth - 1)

    walk(loss, "loss", (), _DEPTH)
    return found
