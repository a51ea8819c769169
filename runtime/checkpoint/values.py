"""Converts nested Python values to and from a form that `torch.load(weights_only=True)` can read.

A sharded tensor or a NumPy array is stored as a placeholder: a dict with the key `PLACEHOLDER`.
"""

from __future__ import annotations

import io
import numbers
import pickle
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.model.tensor import ShardedTensor

PLACEHOLDER = "__shardfx__"
_KEPT_AS_IS = (bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_DEEPEST = 100  # containers inside each other. Python's stack holds not many more


def check_depth(value: Any, where: str, depth: int = 0) -> None:
    """Raise if a walk through the containers of `value` would overflow the stack."""
    if depth > _DEEPEST:
        raise _refusal(f"{where} contains itself, or is nested more than {_DEEPEST} deep")
    if isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            check_depth(item, where, depth + 1)


def plain(value: Any, where: str, on_sharded: Callable[[ShardedTensor], Any] | None = None) -> Any:
    """Return `value` with copied containers, or raise if it cannot be saved. Tensors are not copied.

    Args:
        where: The value's name, for errors.
        on_sharded: Returns the placeholder for a sharded tensor. Without it, such tensors are refused.
    """
    numpy: Any = sys.modules.get("numpy")
    if value is None or type(value) in _KEPT_AS_IS:
        return value
    if type(value) is ShardedTensor and (on_sharded or value.sharding.replicated):
        return on_sharded(value) if on_sharded else local_shard(value).detach()
    if isinstance(value, torch.Tensor) and is_plain(value):
        return value.detach()
    if numpy and type(value) is numpy.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative:
        return {PLACEHOLDER: "numpy", "values": torch.from_numpy(value.copy())}
    if numpy and isinstance(value, numpy.bool_):
        return bool(value)
    if isinstance(value, str):  # a subclass, such as a StrEnum
        return str.__str__(value)
    if isinstance(value, Mapping) and PLACEHOLDER in value:
        raise _refusal(f"{where} has the key {PLACEHOLDER!r}, which is reserved")
    # These include NumPy's scalars, which learning-rate schedules often return.
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and (float(value) == value or value != value):
        return float(value)
    if isinstance(value, list | tuple | set):
        items = [plain(item, f"{where}[{number}]", on_sharded) for number, item in enumerate(value)]
        return next(kind for kind in (list, tuple, set) if isinstance(value, kind))(items)
    if isinstance(value, Mapping):
        pairs = {
            plain(key, f"a key of {where}"): plain(item, f"{where}[{key!r}]", on_sharded)
            for key, item in value.items()
        }
        return next((kind(pairs) for kind in (Counter, OrderedDict) if isinstance(value, kind)), pairs)
    kind = "meta tensor" if getattr(value, "is_meta", False) is True else type(value).__name__
    raise _refusal(f"{where} is a {kind}, which a checkpoint cannot hold")


def restored(value: Any, on_sharded: Callable[[dict[str, Any]], torch.Tensor] | None = None) -> Any:
    """Replace the placeholders that `plain` made with the values that they stand for."""

    def restore(leaf: Any) -> Any:
        if not is_placeholder(leaf):
            return leaf
        if leaf[PLACEHOLDER] == "numpy":
            return leaf["values"].numpy()
        return on_sharded(leaf) if on_sharded and leaf[PLACEHOLDER] == "sharded" else leaf

    return map_leaves(value, restore, is_placeholder)


def is_placeholder(value: Any) -> bool:
    return type(value) is dict and PLACEHOLDER in value


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta


def map_leaves(
    value: Any, convert: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = lambda _: False
) -> Any:
    """Apply `convert` to everything inside the built-in lists, tuples and dicts of `value`."""
    if type(value) in (list, tuple) and not is_leaf(value):
        return type(value)(map_leaves(item, convert, is_leaf) for item in value)
    if type(value) in (dict, OrderedDict, Counter) and not is_leaf(value):
        return type(value)({key: map_leaves(item, convert, is_leaf) for key, item in value.items()})
    return convert(value)


def map_tensors(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return map_leaves(value, lambda leaf: convert(leaf) if isinstance(leaf, torch.Tensor) else leaf)


def serialize(value: Any, where: str) -> bytes:
    """Return the bytes of a result of `plain`, after checking that they load again."""
    # A copy, because `torch.save` would write all the memory behind a view.
    on_host = map_tensors(value, lambda tensor: tensor.to("cpu", copy=True))
    try:
        from_bytes(data := bytes(to_bytes(on_host)))
    except (pickle.PickleError, RuntimeError, TypeError) as error:
        raise _refusal(f"{where} has a value that would not load again") from error
    return data


def to_bytes(value: Any) -> memoryview:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getbuffer()


def from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _refusal(cause: str) -> RunError:
    return RunError(
        f"{cause}, so nothing was saved. Use numbers, strings, bytes, None, dtypes, tensors, NumPy arrays, "
        "and lists, tuples, sets and dicts of them. Otherwise pass the state_dict(), or use torch.save."
    )
