"""Remember what ops gave on fake tensors. Layers repeat their calls, and torch's own cache is slow to ask."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.torch_private import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    storage_id,
    without_dispatch,
)


class _Geometry(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype


class _Unusual(Exception):
    """A tensor that is more than its geometry."""


class FakeResults:
    """For fake tensors of fixed sizes on one device."""

    def __init__(self, mode: FakeTensorMode, device: torch.device) -> None:
        self._mode, self._device = mode, device
        self._known: dict[Hashable, _Geometry | None] = {}

    def call(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        effect = effect_of(op)
        if effect not in ("pure", "view"):
            return op(*args, **kwargs)
        try:
            key = op, self._describe(args), self._describe(list(kwargs.items())), torch.get_default_dtype()
        except _Unusual:
            return op(*args, **kwargs)
        base = args[0] if effect == "view" else None
        if known := self._known.get(key):
            return self._make(known, base)
        result = op(*args, **kwargs)
        if key not in self._known:
            self._known[key] = self._remembered(result, base)
        return result

    def _make(self, geometry: _Geometry, base: Tensor | None) -> Tensor:
        shape, stride, offset, dtype = geometry
        with without_dispatch():
            made = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
            if base is not None:
                made.set_(base.untyped_storage(), offset, shape, stride)
            return FakeTensor(self._mode, made, self._device)

    def _remembered(self, result: Any, base: Tensor | None) -> _Geometry | None:
        if not isinstance(result, Tensor) or not self._is_plain(result):
            return None
        geometry = _geometry(result)
        fits = geometry.offset == 0 if base is None else storage_id(base) == storage_id(result)
        return geometry if fits else None

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, list | tuple):
            return tuple([self._describe(item) for item in value])
        if not isinstance(value, Tensor):
            # By text, because 1, 1.0 and True are equal.
            return value if type(value) is int else repr(value)
        if not self._is_plain(value):
            raise _Unusual
        return _geometry(value)

    def _is_plain(self, tensor: Any) -> bool:
        """A fake tensor of one element may know its value, from which ops then compute theirs."""
        usual = getattr(tensor, "fake_device", None) == self._device and tensor.constant is None
        return usual and tensor.layout == torch.strided and not (tensor.is_conj() or tensor.is_neg())


def _geometry(tensor: Tensor) -> _Geometry:
    return _Geometry(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype)
