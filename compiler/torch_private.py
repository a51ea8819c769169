"""Every private torch name that shardfx uses, so that a new torch release breaks one file at most."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._C._distributed_c10d import AllgatherOptions as AllgatherOptions
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException as DataDependentOutputException
from torch._subclasses.fake_tensor import DynamicOutputShapeException as DynamicOutputShapeException
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import UnsupportedOperatorException as UnsupportedOperatorException
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Step outside any trace, to compute on real tensors."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


@contextlib.contextmanager
def announcing_compilation() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true, at which libraries skip their data-dependent shortcuts."""
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def schema(op: OpOverload) -> Any:
    return op._schema


def storage_id(tensor: torch.Tensor) -> int:
    """Equal for tensors that share memory, fake ones too."""
    return int(tensor.untyped_storage()._cdata)


def version(tensor: torch.Tensor) -> int:
    """Grows with each write to the tensor."""
    return 0 if tensor.is_inference() else tensor._version


def has_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def next_autograd_number() -> int:
    """The sequence number that this thread's next autograd node will get."""
    return torch._C._autograd._get_sequence_nr()


def autograd_number(node: Any) -> int:
    return int(node._sequence_nr())


def running_autograd_number() -> int | None:
    """The sequence number of the autograd node that the engine is running, if it is."""
    node = torch._C._current_autograd_node()  # type: ignore[attr-defined]
    return None if node is None else autograd_number(node)


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


# The keys in a module's `__dict__` that hold its hooks.
MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

# torch's own functions that read a tensor's value only to find a shortcut, so that False is always right.
SHORTCUT_PROBES = frozenset({torch.nn.modules.transformer._detect_is_causal_mask.__code__})


def decomposition(op: Any) -> Any:
    """torch's own meaning of an op in smaller ops, or None."""
    return torch._decomp.decomposition_table.get(op)


def overloads_of(op: object) -> list[OpOverload]:
    """The overloads that an op stands for, however it was got. Anything that is not an op has none."""
    if isinstance(op, torch.library.CustomOpDef):
        return [op._opoverload]
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def tensor_arguments(op: Any) -> list[str]:
    """The names of an op's arguments that take one tensor, or may."""
    optional_tensor = torch._C.OptionalType.ofTensor()
    return [formal.name for formal in schema(op).arguments if formal.type.isSubtypeOf(optional_tensor)]


def replaying_views() -> contextlib.AbstractContextManager[Any]:
    """Make autograd differentiate a write to a view with the view's own ops, instead of `as_strided`."""
    return torch.autograd.grad_mode._force_original_view_tracking(True)


def bare_call(target: Callable[..., Any]) -> Callable[..., Any]:
    """An op without the Python frame that calling it goes through. Any other function is given back."""
    return target._op if type(target) is OpOverload else target


def profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


def local_shard(dtensor: Any) -> torch.Tensor:
    """A DTensor's own shard, in a hundredth of the time that `to_local` takes."""
    shard: torch.Tensor = dtensor._local_tensor
    return shard


def dtensor_like(model: Any, shard: torch.Tensor, kind: Any) -> torch.Tensor:
    """A DTensor of the class `kind` that is laid out like `model`, much faster than `from_local` makes one."""
    made: torch.Tensor = kind(shard, model._spec, requires_grad=False)
    return made


def without_torch_function() -> Any:
    """A context in which tensor subclasses' `__torch_function__` is not called."""
    return torch._C.DisableTorchFunctionSubclass()


def share_members(wrapper: nn.Module, module: nn.Module) -> None:
    """Give `wrapper` the very parameters, buffers and children of `module`, under the same names."""
    for members in ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules"):
        vars(wrapper)[members] = vars(module)[members]


foreach_add_ = torch._foreach_add_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
