"""What a trace can learn from a value, in a form that is quick to compare and keeps no tensor alive."""

from __future__ import annotations

import array
import ctypes
import enum
import mmap
import numbers
import zlib
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.pytrees import SCALARS, SYMBOLIC
from shardfx.compiler.torch_private import has_hooks

LARGEST_ARRAY_BYTES = 1 << 20
_BUFFERS: tuple[Any, ...] = (
    array.array,
    bytearray,
    memoryview,
    mmap.mmap,
    ctypes.Array,
    ctypes.Structure,
    ctypes.c_int.__base__,
)


class _Absent(enum.Enum):
    ABSENT = 0

    def __repr__(self) -> str:
        return "absent"


ABSENT = _Absent.ABSENT


def is_scalar(value: object) -> bool:
    """Whether `value` can be compared by its `repr`, which tells 1 from 1.0 and equates NaNs."""
    kind = type(value)
    return kind in SCALARS or issubclass(kind, (enum.Enum, numbers.Number, str, slice, range, *SYMBOLIC))


def is_cache(value: object) -> bool:
    """Whether it is a function under `functools.cache`."""
    return hasattr(type(value), "cache_info")


class Substitute:
    """The base of what a trace has in place of a value that is not a tensor."""

    __slots__ = ()


@dataclass(frozen=True)
class Identity:
    """An object that is not looked into. Holding it keeps its id from being reused."""

    address: int
    value: object = field(compare=False)

    def __str__(self) -> str:
        return str(getattr(self.value, "__qualname__", type(self.value).__name__))


class Outline(NamedTuple):
    """An object whose parts have summaries of their own."""

    name: str
    details: object

    def __str__(self) -> str:
        return self.name


class TensorSummary(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    has_hooks: bool
    details: Hashable

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def tensor_summary(tensor: Tensor) -> TensorSummary:
    """Summarize all of a tensor but its values. Call this with subclasses' `__torch_function__` off."""
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested:
        return TensorSummary(torch.Size(), tensor.dtype, False, False, type(tensor))
    stride = tensor.stride() if tensor.layout is torch.strided else None
    details = type(tensor), stride, len(vars(tensor))
    return TensorSummary(tensor.shape, tensor.dtype, tensor.requires_grad, has_hooks(tensor), details)


def is_array(value: object) -> bool:
    return hasattr(type(value), "__array_interface__") and hasattr(type(value), "nbytes")


def has_buffer(value: object) -> bool:
    """Whether it keeps its values in plain memory, like the number inside a `multiprocessing.Value`."""
    return issubclass(type(value), _BUFFERS) and not getattr(value, "closed", False)


def array_summary(array: Any) -> str:
    """Describe an array by its checksum or, if it is large, by its identity.

    The values of a large array are watched only where the trace reads them.
    """
    small = array.nbytes <= LARGEST_ARRAY_BYTES
    values = f"with checksum {zlib.crc32(array.tobytes()):08x}" if small else f"at {id(array):#x}"
    return f"{array.dtype}{list(array.shape)} {values}"


def keys_summary(keys: Collection[Any]) -> tuple[Hashable, ...]:
    """Return the keys in a form that `==` can compare, which it cannot do for tensors."""
    if SCALARS.issuperset(map(type, keys)):
        return tuple(keys)
    return tuple(repr(key) if is_scalar(key) or isinstance(key, tuple) else id(key) for key in keys)


def describe_change(path: str, old: Hashable, new: Hashable) -> str:
    if isinstance(old, TensorSummary) and isinstance(new, TensorSummary) and str(old) == str(new):
        for flag in ("requires_grad", "has_hooks"):
            if getattr(old, flag) != getattr(new, flag):
                return describe_change(f"{path}.{flag}", getattr(old, flag), getattr(new, flag))
    was, now = ("absent" if summary is None else str(summary) for summary in (old, new))
    return f"{path} changed" + (f" from {was} to {now}" if was != now else "")
