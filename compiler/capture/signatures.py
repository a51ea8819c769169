"""Everything that a trace depends on, as a key. It is made on every step, so it must be cheap."""

from __future__ import annotations

import enum
import hashlib
import types
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardfx.compiler.capture.call import Call
from shardfx.compiler.capture.trees import SCALARS, Branch, Tree, attributes
from shardfx.compiler.torch_private import MODULE_HOOKS, has_hooks, own_buffers, own_parameters, version

_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_DEPTH = 3  # how far into an attribute's lists, dicts and objects changes are seen
_WIDTH = 256  # a longer container in a module is known by its length and identity
_NAN = ("nan",)


@dataclass(frozen=True)
class _Identity:
    """An object that is compared by identity. Holding it keeps its id from being reused."""

    key: tuple[int, ...]
    text: str = field(compare=False)
    value: object = field(compare=False)

    def __repr__(self) -> str:
        return self.text


def _tensor_text(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _freeze(value: Any, depth: int, width: float, seen: dict[int, Hashable]) -> Hashable:
    kind = type(value)
    if kind in SCALARS:
        return value if value == value else _NAN  # type: ignore[no-any-return]
    # Many modules share one configuration object.
    if id(value) not in seen:
        seen[id(value)] = _freeze_object(value, depth, width, seen)
    return seen[id(value)]


def _freeze_object(value: Any, depth: int, width: float, seen: dict[int, Hashable]) -> Hashable:
    if isinstance(value, enum.Enum):
        return value
    if isinstance(value, torch.Tensor):
        return _Identity((id(value), version(value)), _tensor_text(value), value)
    if isinstance(value, types.MethodType):
        value = value.__func__
    if hasattr(type(value), "tobytes"):  # numpy's arrays and scalars
        return f"{value.dtype}{value.shape} {hashlib.blake2b(value.tobytes(), digest_size=8).hexdigest()}"
    if isinstance(value, slice | range):
        return repr(value)
    items = value if isinstance(value, dict | list | tuple | set | frozenset) else attributes(value) or None
    if items is None or not depth or len(items) > width:
        size = () if items is None else (len(items),)
        return _Identity((id(value), *size), getattr(value, "__qualname__", type(value).__name__), value)
    if isinstance(items, dict):
        pairs = ((key, _freeze(item, depth - 1, width, seen)) for key, item in items.items())
        return _Fields((type(value).__name__, *pairs))
    ordered = sorted(items, key=repr) if isinstance(items, set | frozenset) else items
    return tuple([_freeze(item, depth - 1, width, seen) for item in ordered])


class _Fields(tuple[Any, ...]):
    """A class's name, then (key, value) pairs."""


def _entries(name: str, value: Hashable) -> Iterator[tuple[str, Hashable]]:
    if isinstance(value, _Fields) and len(value) > 1:
        for key, item in value[1:]:
            yield from _entries(f"{name}.{key if type(key) in SCALARS else type(key).__name__}", item)
    else:
        yield name, value


def _outline(tree: Tree) -> str:
    if not isinstance(tree, Branch):
        return tree
    return f"{tree.kind.__name__}({', '.join(_outline(item) for _, item in tree.items or tree.attributes)})"


@dataclass(frozen=True)
class Signature:
    """Calls with equal signatures have the same trace."""

    settings: tuple[tuple[str, Hashable], ...]
    structure: tuple[Tree, ...]
    # For each module: its name, attributes, parameters, buffers and hooks.
    modules: tuple[tuple[Any, ...], ...]

    def _facts(self) -> dict[str, tuple[Hashable, str]]:
        """Each fact by name, with its text."""
        facts = {
            name: (value, str(value)) for key, item in self.settings for name, value in _entries(key, item)
        }
        facts["the arguments"] = (self.structure, ", ".join(sorted(map(_outline, self.structure))))
        for module, fields, parameters, buffers, hooks in self.modules:
            for key, item in fields:
                facts |= {name: (value, repr(value)) for name, value in _entries(module + key, item)}
            for key, trainable, dtype, hooked in parameters:
                facts[f"{module}{key}.requires_grad"] = (trainable, str(trainable))
                facts[f"{module}{key}.dtype"] = (dtype, str(dtype))
                facts[f"{module}{key}.has_hooks"] = (hooked, str(hooked))
            for key, shape, dtype in buffers:
                facts[module + key] = ((shape, dtype), f"{str(dtype).removeprefix('torch.')}{list(shape)}")
            facts[f"the hooks of {module[:-1] or 'the top module'}"] = (hooks, f"{len(hooks)} hooks")
        return facts

    def describe(self) -> dict[str, str]:
        """The facts as text, which is equal across processes that agree."""
        return {name: text for name, (_, text) in self._facts().items()}

    def changes(self, other: Signature) -> list[str]:
        """What changed from `other` to this one."""
        old, new, absent = other._facts(), self._facts(), (_NAN, "absent")
        found = []
        for name in {**old, **new}:
            (before, was), (after, now) = old.get(name, absent), new.get(name, absent)
            if before != after:
                found.append(f"{name} changed" + (f" from {was} to {now}" if was != now else ""))
        return found


def _describe_modules(
    module: nn.Module, prefix: str, found: list[tuple[Any, ...]], seen: dict[int, Hashable]
) -> None:
    seen[id(module)] = prefix
    state = vars(module)
    fields = [
        (key, value if type(value) in (int, bool) else _freeze(value, _DEPTH, _WIDTH, seen))
        for key, value in state.items()
        if key not in _BOOKKEEPING
    ]
    parameters = [
        (key, p.requires_grad, p.dtype, has_hooks(p))
        for key, p in own_parameters(module).items()
        if p is not None
    ]
    buffers = [(key, b.shape, b.dtype) for key, b in own_buffers(module).items() if b is not None]
    hooks = [handle for kind in MODULE_HOOKS for handle in state[kind]]
    found.append((prefix, tuple(fields), tuple(parameters), tuple(buffers), tuple(hooks)))
    for key, child in state["_modules"].items():
        if child is not None and type(seen.get(id(child))) is not str:
            _describe_modules(child, f"{prefix}{key}.", found, seen)


def signature(model: nn.Module, call: Call) -> Signature:
    seen: dict[int, Hashable] = {}
    settings: list[tuple[str, Hashable]] = [
        ("the mode", call.mode),
        ("the default dtype", torch.get_default_dtype()),
    ]
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            settings.append((f"autocast on {device}", torch.get_autocast_dtype(device)))
    for name, value in sorted(call.values.items()):
        if isinstance(value, torch.Tensor):
            frozen: Hashable = _tensor_text(value) + " requiring grad" * value.requires_grad
        else:
            # As text, because 1, 1.0 and True are equal but give different dtypes.
            frozen = repr(value) if type(value) in SCALARS else _freeze(value, 2 * _DEPTH, float("inf"), seen)
        settings.append((f"input {name}", frozen))
    modules: list[tuple[Any, ...]] = []
    _describe_modules(model, "", modules, seen)
    keywords = (tree for _, tree in sorted(call.keywords))
    return Signature(tuple(settings), (*call.positional, *keywords), tuple(modules))
