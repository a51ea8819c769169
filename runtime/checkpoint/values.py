"""Values that are not sharded tensors, in a form that loading can read without running any code."""

from __future__ import annotations

import io
import numbers
from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardfx.compiler.errors import RunError


def plain(value: Any, where: str) -> Any:
    """A copy of `value` made only of types that `torch.load(weights_only=True)` accepts."""
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, torch.Tensor) and not isinstance(value, DTensor):
        return value.detach().to("cpu", copy=True)
    # These include numpy's scalars, which learning-rate schedules often give.
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, list | tuple):
        items = [plain(item, f"{where}[{number}]") for number, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, Mapping):
        pairs = {plain(key, f"a key of {where}"): plain(it, f"{where}[{key!r}]") for key, it in value.items()}
        return next((kind(pairs) for kind in (Counter, OrderedDict) if isinstance(value, kind)), pairs)
    raise RunError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Use numbers, strings, None, "
        "plain tensors, and lists, tuples and dicts of them."
    )


def to_bytes(value: Any) -> memoryview:
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream.getbuffer()


def from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
