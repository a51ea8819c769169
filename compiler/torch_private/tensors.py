"""The memory of tensors, and the insides of DTensor."""

from __future__ import annotations

import operator
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that is equal for tensors that share memory, even fake ones."""
    return int(tensor.untyped_storage()._cdata)


def base_memory(tensor: torch.Tensor) -> int:
    """Like `storage_id`, but also equal for a real tensor and a view that a trace has taken of it."""
    base = tensor if tensor._base is None else tensor._base
    return storage_id(base) if base.layout == torch.strided else id(base)


def version(tensor: torch.Tensor) -> int:
    """Return a counter that grows with each write to the tensor."""
    return 0 if tensor.is_inference() else tensor._version


# A DTensor's own shard, in a hundredth of the time that `to_local` takes.
local_shard: Callable[[Any], torch.Tensor] = operator.attrgetter("_local_tensor")


def empty_wrapper(kind: type[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """A tensor of a class with a `__torch_dispatch__`, with the shape and type of `like` and no memory."""
    return torch.Tensor._make_wrapper_subclass(kind, like.shape, dtype=like.dtype, device=like.device)


def dtensor_spec(
    mesh: Any, placements: Any, shape: torch.Size, stride: tuple[int, ...], dtype: torch.dtype
) -> Any:
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    return DTensorSpec(mesh, placements, tensor_meta=TensorMeta(shape, stride, dtype))


def dtensor_of(kind: Any, shard: torch.Tensor, spec: Any) -> Any:
    """A DTensor of the class `kind`, made much faster than by `from_local`."""
    # `__init__` does nothing, slowly.
    return kind.__new__(kind, shard, spec, requires_grad=False)


def dtensor_become(dtensor: Any, other: Any) -> None:
    """Give a DTensor the shape, shard, class and attributes of another."""
    torch._C.TensorBase.data.__set__(dtensor, other)  # type: ignore[attr-defined]
    dtensor.__class__, dtensor._spec = type(other), other._spec
    if not isinstance(type(other)._local_tensor, property):
        dtensor._local_tensor = other._local_tensor
    vars(dtensor).update(vars(other))


def compute_local_shard(kind: Any, compute: Callable[[Any], torch.Tensor]) -> None:
    """Have a subclass of DTensor compute its local tensor for whoever reads it."""
    kind._local_tensor = property(compute, lambda dtensor, shard: None)


def adopt_dtensor_subclass(kind: Any) -> None:
    """Have torch call a class's `__torch_dispatch__`, and choose `foreach` for it as for its own types."""
    from torch.optim.optimizer import _foreach_supported_types as for_optimizers
    from torch.utils._foreach_utils import _foreach_supported_types as for_clipping

    for_optimizers.append(kind)
    for_clipping.append(kind)
    if torch.__version__ < "2.13":  # which takes any subclass for a plain DTensor, unless the op has a rule
        for name in torch._C._dispatch_get_all_op_names():
            rules = torch._library.simple_registry.singleton.find(name).torch_dispatch_rules
            rules.register(kind, kind.__torch_dispatch__.__func__)


def enclosing_torch_save() -> FrameType | None:
    """Return the frame of the `torch.save` that is further up this thread's stack, if there is one."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((frame for frame in frames if frame.f_code is torch.save.__code__), None)


def has_views(tensor: torch.Tensor) -> bool:
    """Whether another tensor shares this one's memory."""
    # The storage object that is asked holds one reference itself.
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)) > 2


def checkpoint_place_type() -> Any:
    """What torch's own reader wants for the file, offset and length of a value in a checkpoint."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo
