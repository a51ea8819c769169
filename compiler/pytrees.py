"""Take nested values apart into named leaves, and put them together again.

torch's pytrees know only registered classes. Batches and outputs also come as dataclasses, mappings and
plain objects such as caches, and a tensor hidden in one of those must not be mistaken for a constant.
"""

from __future__ import annotations

import dataclasses
import enum
import types
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device})
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TRACED = (torch.Tensor, *SYMBOLIC)  # what a trace has in place of values that differ from call to call
_OPAQUE = (*_TRACED, nn.Module, type, enum.Enum, types.ModuleType, types.FunctionType, types.MethodType)


class Branch(NamedTuple):
    kind: type
    items: tuple[tuple[Hashable, Tree], ...]
    attributes: tuple[tuple[Hashable, Tree], ...]


# A leaf is its name.
Tree = Branch | str


def attributes(value: object) -> dict[str, Any]:
    """The fields of a plain object."""
    if isinstance(value, _OPAQUE):
        return {}
    if dataclasses.is_dataclass(value) and not hasattr(value, "__dict__"):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return getattr(value, "__dict__", {})


def _items(value: object) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict | types.MappingProxyType):
        return value.items()
    if isinstance(value, list | tuple):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    return ()


def _holds_tensor(value: object, seen: set[int]) -> bool:
    if type(value) in SCALARS or id(value) in seen:
        return False
    seen.add(id(value))
    children = (child for _, child in (*_items(value), *attributes(value).items()))
    return isinstance(value, _TRACED) or any(_holds_tensor(child, seen) for child in children)


def flatten(value: object, name: str, leaves: dict[str, object], above: tuple[int, ...] = ()) -> Tree:
    """Add the leaves of `value` to `leaves`, named `name.key.key`, and give its structure."""
    is_container = isinstance(value, list | tuple | Mapping)
    is_leaf = not is_container and (isinstance(value, _TRACED) or not _holds_tensor(value, set()))
    if is_leaf or id(value) in above:
        # Keys like 0 and "0" print alike.
        while leaves.setdefault(name, value) is not value:
            name += "_"
        return name

    def child(key: object, item: object) -> Tree:
        # A mapping that wraps a dict names its items as the dict would.
        wrapped = isinstance(value, Mapping) and isinstance(item, dict) and not isinstance(value, dict)
        return flatten(item, name if wrapped else f"{name}.{key}", leaves, (*above, id(value)))

    items = tuple((key, child(key, item)) for key, item in _items(value))
    if isinstance(value, defaultdict):
        fields = {"default_factory": value.default_factory, **attributes(value)}
    else:
        fields = attributes(value)
    return Branch(type(value), items, tuple((key, child(key, item)) for key, item in fields.items()))


def first_tensor(leaves: Mapping[str, object]) -> torch.Tensor | None:
    """Of a module's output, the one that an `output` statement is about."""
    return next((leaf for leaf in leaves.values() if isinstance(leaf, torch.Tensor)), None)


def unflatten(tree: Tree, leaves: Mapping[str, object]) -> Any:
    """Rebuild without running constructors, whose arguments are unknown."""
    if isinstance(tree, str):
        return leaves[tree]
    kind: Any = tree.kind
    items = {key: unflatten(item, leaves) for key, item in tree.items}
    if kind is types.MappingProxyType:
        return kind(items)
    if issubclass(kind, tuple):
        value = kind(*items.values()) if hasattr(kind, "_fields") else kind(items.values())
    else:
        value = kind.__new__(kind)
    if isinstance(value, list):
        list.extend(value, items.values())
    elif isinstance(value, dict):
        base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
        for key, item in items.items():
            base.__setitem__(value, key, item)
    for key, item in tree.attributes:
        object.__setattr__(value, str(key), unflatten(item, leaves))
    return value
