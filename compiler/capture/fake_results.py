"""Remember what ops gave on fake tensors. Layers and traces repeat their calls, and torch's cache is slow.

The key is the op, its arguments with each tensor's shape, strides, offset and dtype, the device and the
default dtype. Where sizes vary, it also has each symbol's hint and all that torch has assumed so far. A call
that assumes something new is not remembered, so no guard is lost.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.ir.graph import TensorType
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.torch_private import (
    FakeTensorMode,
    OpOverload,
    ShapeEnvironment,
    fake_maker,
    storage_id,
    without_dispatch,
    without_functions,
)

_LIMIT = 2**14  # results in one table


class _Geometry(NamedTuple):
    """A size that varies is a pair of its expression and its hint."""

    shape: tuple[Any, ...]
    stride: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype


class _Unusual(Exception):
    """A tensor that is more than its geometry."""


@functools.lru_cache(maxsize=256)
def _table(device: torch.device, assumed: Hashable) -> dict[Hashable, Any]:
    """Return the cache of calls' results, in which each tensor is stored as its `_Geometry`."""
    return {}


class FakeResults:
    """Runs ops on the fake tensors of one mode and one device."""

    def __init__(
        self, mode: FakeTensorMode, device: torch.device, environment: ShapeEnvironment | None = None
    ) -> None:
        self._wrap, self._device, self._environment = fake_maker(mode, device), device, environment
        self._assumed: Hashable = None
        self._known = _table(device, None)
        self._symints: dict[Hashable, Any] = {}

    def empty(self, kind: TensorType) -> Tensor:
        """Return a new fake tensor, which is contiguous unless `kind` has strides."""
        with without_dispatch(), without_functions():
            if kind.stride is None:
                return self._wrap(torch.empty(kind.shape, dtype=kind.dtype, device="meta"))
            return self._wrap(torch.empty_strided(kind.shape, kind.stride, dtype=kind.dtype, device="meta"))

    def call(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        effect = effect_of(op)
        if effect not in ("pure", "view"):
            return op(*args, **kwargs)
        with without_functions():
            try:
                kwargs_key = self._describe([*kwargs.items()]) if kwargs else ()
                key = op, self._describe(args), kwargs_key, torch.get_default_dtype()
            except _Unusual:
                return op(*args, **kwargs)
            base, known = args[0] if effect == "view" else None, self._current_table()
            if (remembered := known.get(key)) is not None:
                unguarded = self._environment.unguarded() if self._environment else contextlib.nullcontext()
                with without_dispatch(), unguarded:
                    return self._make(remembered, base)
            result = op(*args, **kwargs)
            with contextlib.suppress(_Unusual):
                remembered = self._remember(result)
                _check_memory(tensors_in(result), base, tensors_in((args, kwargs)))
                if self._current_table() is known:
                    if len(known) >= _LIMIT:
                        known.clear()
                    known[key] = remembered
            return result

    def _current_table(self) -> dict[Hashable, Any]:
        if self._environment and (assumed := self._environment.state()) != self._assumed:
            self._assumed, self._known = assumed, _table(self._device, assumed)
        return self._known

    def _describe(self, value: Any) -> Hashable:
        if isinstance(value, (list, tuple)):
            return tuple([item if type(item) is int else self._describe(item) for item in value])
        if isinstance(value, Tensor):
            return self._geometry(value)
        # By text, because 1, 1.0 and True are equal.
        return _size(value) if type(value) is torch.SymInt else repr(value)

    def _geometry(self, tensor: Any) -> _Geometry:
        # A fake tensor of one element may know its value, from which ops then compute theirs.
        usual = getattr(tensor, "fake_device", None) == self._device and tensor.constant is None
        if not usual or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            raise _Unusual
        shape, stride, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        if self._environment:
            shape, stride, offset = tuple(map(_size, shape)), tuple(map(_size, stride)), _size(offset)
        return _Geometry(shape, stride, offset, tensor.dtype)

    def _remember(self, result: Any) -> Any:
        if type(result) in (list, tuple):
            return type(result)(None if part is None else self._geometry(part) for part in result)
        return self._geometry(result)

    def _make(self, remembered: Any, base: Tensor | None) -> Any:
        if type(remembered) is not _Geometry:
            return type(remembered)(part and self._make(part, base) for part in remembered)
        shape, stride, offset, dtype = remembered
        if self._environment:
            shape, stride = tuple(map(self._symint, shape)), tuple(map(self._symint, stride))
            offset = self._symint(offset)
        if base is None:
            meta = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        else:
            meta = torch.empty(0, dtype=dtype, device="meta").set_(
                base.untyped_storage(), offset, shape, stride
            )
        return self._wrap(meta)

    def _symint(self, size: Any) -> Any:
        if type(size) is int:
            return size
        if size not in self._symints:
            assert self._environment
            self._symints[size] = self._environment.symint(*size)
        return self._symints[size]


def _size(size: Any) -> Hashable:
    return size if type(size) is int else (size.node.expr, size.node.hint)


def _check_memory(results: Sequence[Tensor], base: Tensor | None, operands: Sequence[Tensor]) -> None:
    """Raise `_Unusual` unless the results are all views of `base` or, without one, each has new memory."""
    storages = set(map(storage_id, results))
    if base is not None:
        fits = storages == {storage_id(base)}
    else:
        fits = len(storages.difference(map(storage_id, operands))) == len(results)
        fits = fits and all(_size(result.storage_offset()) == 0 for result in results)
    if not fits:
        raise _Unusual
