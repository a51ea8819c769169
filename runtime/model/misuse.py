"""Errors for habits from plain PyTorch that would train wrongly in silence."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import foreach_norm, local_shard, without_torch_function

_DATA: Any = torch.Tensor.data
# Those on which shardfx stores parameters. Other DTensors behave as torch made them.
MESHES: weakref.WeakSet[DeviceMesh] = weakref.WeakSet()


class _ReplacedParameter(nn.Parameter):
    """A parameter that a shard has replaced. An optimizer that still holds it would never see a gradient."""

    @property
    def grad(self) -> NoReturn:
        raise RunError(
            "This parameter was replaced by its shard in shardfx.compile, so an optimizer that was made "
            "before that call would train nothing. Make the optimizer afterwards, from sharded.parameters()."
        )

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        self.grad  # noqa: B018


def retire(parameter: nn.Parameter) -> None:
    parameter.grad = None
    parameter.__class__ = _ReplacedParameter


class StageGradient(DTensor):
    """A gradient under a pipeline, where no rank has all gradients and so none knows their norm."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is foreach_norm or func is torch.linalg.vector_norm:
            raise RunError(
                "Under a pipeline, torch.nn.utils.clip_grad_norm_ would clip each stage by its own norm. "
                "Call sharded.clip_grad_norm_(max_norm) instead. For the norm of one gradient, use "
                "grad.norm()."
            )
        with without_torch_function():
            return func(*args, **(kwargs or {}))


def refuse_new_data(mesh: DeviceMesh) -> None:
    """Make `tensor.data = value` an error on `mesh`. A DTensor would keep its old shard, and say nothing."""
    MESHES.add(mesh)
    # On the class, because an instance cannot override it and optimizers look for exactly this type.
    DTensor.data = property(_DATA.__get__, _set_data)  # type: ignore[assignment]


def _set_data(tensor: DTensor, value: torch.Tensor) -> None:
    if tensor.device_mesh not in MESHES:
        _DATA.__set__(tensor, value)
    # `tensor.data -= step` writes in place, and then assigns the same memory.
    elif not (isinstance(value, DTensor) and _same_memory(local_shard(tensor), local_shard(value))):
        raise RunError(
            "Assigning to .data would not change a sharded parameter or gradient. Write in place instead: "
            "tensor.data.copy_(value)."
        )


def _same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.numel() == other.numel() == 0 or one.is_set_to(other)


def refuse_backward(result: torch.Tensor) -> torch.Tensor:
    """Make `result.backward()` name the right call. It stays a plain tensor, and is saved as one."""
    vars(result).update(backward=_no_backward, __getstate__=dict)
    return result


def _no_backward(*args: object, **kwargs: object) -> NoReturn:
    raise RunError(
        "A value that a sharded model returns has no autograd graph, so do not call .backward() on it. "
        "sharded.forward_backward(...) runs the backward pass itself and adds to .grad. To scale the loss or "
        "train on another one, pass a function as shardfx.compile(..., loss=function)."
    )
