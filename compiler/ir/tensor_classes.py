"""A tensor's class and attributes, which outlive it when a shard or a fake tensor takes its place."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardfx.compiler.torch_private import FakeTensor

_ORIGINAL_CLASS, _PACKED = "_shardfx_class", "_shardfx_packed"


def class_of(tensor: Tensor) -> type | None:
    """The user's subclass, also once a shard has replaced the parameter."""
    kind: type = vars(tensor).get(_ORIGINAL_CLASS, type(tensor))
    return None if kind in (Tensor, nn.Parameter) or issubclass(kind, DTensor | FakeTensor) else kind


def marks_of(tensor: Tensor) -> dict[str, Any]:
    """Return the attributes to copy to a tensor that replaces `tensor`."""
    kind = class_of(tensor)
    return vars(tensor) | ({_ORIGINAL_CLASS: kind} if kind else {})


def is_wrapper(kind: type) -> bool:
    """Whether this is a library's subclass that consists of other tensors."""
    return hasattr(kind, "__tensor_flatten__") and kind.__module__.partition(".")[0] not in (
        "torch",
        "shardfx",
    )


def mark_packed(tensor: Tensor) -> Tensor:
    vars(tensor)[_PACKED] = True
    return tensor


def is_packed(tensor: Tensor) -> bool:
    """Whether this is a part of a quantized weight, whose dtype is part of the format."""
    return _PACKED in vars(tensor)
