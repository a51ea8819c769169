"""Everything that a trace depends on, as a key. It is made on every step, so it must be cheap."""

from __future__ import annotations

import enum
import functools
import hashlib
import operator
import types
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from shardfx.compiler.capture.call import Call, Loss
from shardfx.compiler.capture.guards.loss_variables import variables
from shardfx.compiler.capture.pytrees import SCALARS, Branch, Tree, attributes
from shardfx.compiler.ir.trace import WITH_LOSS
from shardfx.compiler.torch_private import has_hooks, module_hooks, module_tables, version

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
        return value if value == value else _NAN
    # Many modules share one configuration object.
    if id(value) not in seen:
        seen[id(value)] = _freeze_object(value, depth, width, seen)
    return seen[id(value)]


def _freeze_object(value: Any, depth: int, width: float, seen: dict[int, Hashable]) -> Hashable:
    if isinstance(value, enum.Enum):
        return value
    if isinstance(value, torch.Tensor):
        # A parameter's values are read on every call, and any other tensor's when tracing.
        writes = 0 if isinstance(value, nn.Parameter) else version(value)
        return _Identity((id(value), writes), _tensor_text(value), value)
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
    # For each module and the loss: its name, attributes' names and values, parameters, buffers and hooks.
    modules: tuple[tuple[Any, ...], ...]

    def _facts(self) -> dict[str, tuple[Hashable, str]]:
        """Each fact by name, with its text."""
        facts = {
            name: (value, str(value)) for key, item in self.settings for name, value in _entries(key, item)
        }
        facts["the arguments"] = (self.structure, ", ".join(sorted(map(_outline, self.structure))))
        for module, names, values, parameters, buffers, hooks in self.modules:
            for key, item in zip(names, values, strict=True):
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
        # Private attributes hold things like `hash()` values, which differ by process. If one that differs
        # reaches the graph, the plans' fingerprints show it.
        facts = self._facts().items()
        return {name: text for name, (_, text) in facts if not name.rpartition(".")[2].startswith("_")}

    def changes(self, other: Signature) -> list[str]:
        """What changed from `other` to this one."""
        old, new, absent = other._facts(), self._facts(), (_NAN, "absent")
        found = []
        for name in {**old, **new}:
            (before, was), (after, now) = old.get(name, absent), new.get(name, absent)
            if before != after:
                found.append(f"{name} changed" + (f" from {was} to {now}" if was != now else ""))
        return found


@functools.lru_cache(maxsize=1024)
def _field_reader(keys: tuple[str, ...]) -> tuple[tuple[str, ...], Callable[[Any], tuple[Any, ...]]]:
    """Which of a module's attributes are its own, and a quick way to read them."""
    names = tuple(key for key in keys if key not in _BOOKKEEPING)
    # `itemgetter` gives a tuple only for two names or more.
    names += names[:1]
    return names, operator.itemgetter(*names)


def _describe_modules(
    module: nn.Module, prefix: str, found: list[tuple[Any, ...]], seen: dict[int, Hashable]
) -> None:
    seen[id(module)] = prefix
    state = module.__dict__
    names, read = _field_reader(tuple(state))
    values = read(state)
    if not SCALARS.issuperset(map(type, values)):
        values = tuple([_freeze(value, _DEPTH, _WIDTH, seen) for value in values])
    parameters, buffers, children = module_tables(state)
    hooks = module_hooks(state)
    facts = (
        parameters
        and [(key, p.requires_grad, p.dtype, has_hooks(p)) for key, p in parameters.items() if p is not None],
        buffers and [(key, b.shape, b.dtype) for key, b in buffers.items() if b is not None],
        [handle for table in hooks for handle in table] if any(hooks) else (),
    )
    found.append((prefix, names, values, *map(tuple, facts)))
    for key, child in children.items():
        if child is not None and type(seen.get(id(child))) is not str:
            _describe_modules(child, f"{prefix}{key}.", found, seen)


def _describe_loss(loss: Loss, found: list[tuple[Any, ...]], seen: dict[int, Hashable]) -> None:
    values: dict[str, Hashable] = {}
    for path, value in variables(loss).items():
        if isinstance(value, nn.Module):
            if type(seen.get(id(value))) is not str:
                _describe_modules(value, f"loss.{path}.", found, seen)
        else:
            values[path] = _freeze(value, _DEPTH, _WIDTH, seen)
    found.append(("loss.", tuple(values), tuple(values.values()), (), (), ()))


def signature(model: nn.Module, call: Call, loss: Loss | None = None) -> Signature:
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
    if loss is not None and call.mode in WITH_LOSS:
        _describe_loss(loss, modules, seen)
    keywords = (tree for _, tree in sorted(call.keywords))
    return Signature(tuple(settings), (*call.positional, *keywords), tuple(modules))
