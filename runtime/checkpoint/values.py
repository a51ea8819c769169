"""Values that are not sharded tensors, in a form that loading can read without running any code."""

from __future__ import annotations

import io
import numbers
import pickle
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from shardfx.compiler.errors import RunError


def plain(value: Any, where: str) -> Any:
    """A copy of `value` that is known to load again."""
    try:
        copy = _plain(value, where)
        if type(copy) not in (bool, float, str):
            from_bytes(bytes(to_bytes(copy)))
    except (pickle.PickleError, RuntimeError, TypeError) as error:
        if isinstance(error, RunError):
            raise
        raise _refusal(f"{where} has a value that would not load again") from error
    return copy


def is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta


def _plain(value: Any, where: str) -> Any:
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, torch.Tensor) and is_plain(value):
        return value.detach().to("cpu", copy=True)
    # These include numpy's scalars, which learning-rate schedules often give.
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, list | tuple):
        items = [_plain(item, f"{where}[{number}]") for number, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        pairs = {
            _plain(key, f"a key of {where}"): _plain(it, f"{where}[{key!r}]") for key, it in value.items()
        }
        return next((kind(pairs) for kind in (Counter, OrderedDict) if isinstance(value, kind)), pairs)
    kind = "meta tensor" if getattr(value, "is_meta", False) is True else type(value).__name__
    raise _refusal(f"{where} is a {kind}, which a checkpoint cannot hold")


def _refusal(cause: str) -> RunError:
    return RunError(
        f"{cause}, so nothing was saved. Use numbers, strings, None, plain tensors, and lists, tuples and "
        "dicts of them."
    )


def to_bytes(value: Any) -> memoryview:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getbuffer()


def from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
