"""Pickles any object without its tensors, so that `shardfx.save` can store those, sharded or not."""

from __future__ import annotations

import contextvars
import io
import pickle
import types
from collections.abc import Sequence
from typing import Any

import torch

from shardfx.runtime.model.tensor import ShardedTensor

_TENSORS: contextvars.ContextVar[Sequence[torch.Tensor]] = contextvars.ContextVar("tensors")


def dumps(value: object) -> tuple[bytes, list[torch.Tensor]]:
    """Return the pickle, and the tensors that it refers to by number."""
    tensors: list[torch.Tensor] = []

    class Pickler(pickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if type(obj) not in (torch.Tensor, ShardedTensor) or obj.is_meta:
                return NotImplemented
            tensors.append(obj)
            return saved_tensor, (len(tensors) - 1,)

    stream = io.BytesIO()
    torch.save(value, stream, types.SimpleNamespace(__name__="pickle", Pickler=Pickler))
    return stream.getvalue(), tensors


def loads(data: bytes, tensors: Sequence[torch.Tensor], weights_only: bool) -> Any:
    token = _TENSORS.set(tensors)
    try:
        with torch.serialization.safe_globals([saved_tensor]):
            return torch.load(io.BytesIO(data), "cpu", weights_only=weights_only)
    finally:
        _TENSORS.reset(token)


def saved_tensor(number: int) -> torch.Tensor:
    """Checkpoints refer to this function by its module and name, so neither may change."""
    return _TENSORS.get()[number]
