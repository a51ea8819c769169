"""Ops, their schemas and their kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload as OpOverload


def schema(op: OpOverload) -> Any:
    return op._schema


@functools.cache
def composite_kernel(op: OpOverload, device: str) -> Callable[..., Any] | None:
    """The implementation of an op that, on the type of `device`, is nothing but calls of other ops."""
    keys = torch._C.DispatchKey
    own = (
        keys.CUDA if device == "cuda" else keys.CPU,
        keys.CompositeExplicitAutograd,
        keys.CompositeExplicitAutogradNonFunctional,
    )
    if not torch._C._dispatch_has_kernel(op.name()):
        return None
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if has(keys.CompositeImplicitAutograd) and not any(map(has, own)):
        return functools.partial(op._op_dk, keys.CompositeImplicitAutograd)
    return None


def backend_kernel(op: OpOverload, device: str) -> Callable[..., Any]:
    """Return an op's code for the type of `device`. Dispatch modes see the ops inside it, and not `op`."""
    key = torch._C.DispatchKey.CUDA if device == "cuda" else torch._C.DispatchKey.CPU
    return functools.partial(op.redispatch, torch._C.DispatchKeySet(key))


def decomposition(op: Any) -> Any:
    """torch's own meaning of an op in smaller ops, or None."""
    return torch._decomp.decomposition_table.get(op)


def overloads_of(op: object) -> list[OpOverload]:
    """The overloads that an op stands for, however it was got. Anything that is not an op has none."""
    if isinstance(op, torch._library.custom_ops.CustomOpDef):
        return [op._opoverload]
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op] if isinstance(op, OpOverload) else []


def tensor_arguments(op: Any) -> list[str]:
    """The names of an op's arguments that take one tensor, or may."""
    optional_tensor = torch._C.OptionalType.ofTensor()
    return [formal.name for formal in schema(op).arguments if formal.type.isSubtypeOf(optional_tensor)]


def bare_call(target: Callable[..., Any]) -> Callable[..., Any]:
    """An op without the Python frame that calling it goes through. Any other function is given back."""
    return target._op if type(target) is OpOverload else target


def profiling() -> bool:
    return torch._C._autograd._profiler_enabled()


foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


_NO_KWARGS: Any = torch.fx.immutable_collections.immutable_dict()


def set_arguments(node: torch.fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Like assigning both, without filing the node anew in its graph's index."""
    node._update_args_kwargs(args, kwargs)
    if not kwargs:  # one object fewer for the garbage collector to walk
        object.__setattr__(node, "_kwargs", _NO_KWARGS)
