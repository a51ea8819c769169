"""Finds the tensors among an op's arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shardfx.compiler.torch_private import OpOverload, schema

# Most arguments are these, and `isinstance(value, Tensor)` is slow to say no.
_PLAIN = frozenset({int, float, bool, type(None)})


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value if type(item) not in _PLAIN for tensor in tensors_in(item)]
    if isinstance(value, dict):
        return tensors_in(list(value.values())) if value else []
    return [value] if isinstance(value, Tensor) else []


def map_tensors(value: Any, function: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, (list, tuple)):
        items = [item if type(item) in _PLAIN else map_tensors(item, function) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: map_tensors(item, function) for key, item in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def written_by(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    return tensors_in(
        [
            args[at] if at < len(args) else kwargs.get(formal.name)
            for at, formal in enumerate(schema(op).arguments)
            if formal.alias_info is not None and formal.alias_info.is_write
        ]
    )
