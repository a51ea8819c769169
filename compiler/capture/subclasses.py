"""Give a fake tensor the attributes and class of the real one, or refuse a class that it cannot have."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.tensor_classes import class_of
from shardfx.compiler.torch_private import FakeTensor, without_torch_function


def _overrides(kind: type, method: str) -> bool:
    owner = next(base for base in kind.__mro__ if method in vars(base))
    return owner.__module__.partition(".")[0] not in ("torch", "shardfx")


def check_storage(name: str, tensor: Tensor) -> None:
    kind = class_of(tensor)
    if kind and _overrides(kind, "__torch_dispatch__"):
        raise CompileError(
            f"{name} is a {kind.__name__}, whose __torch_dispatch__ decides what its values are, so it "
            "cannot be split. Keep its parts in plain tensors, and combine them in forward."
        )


def check_input(name: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise CompileError(
            f"The input {name} is a sparse or nested tensor, which cannot be traced. Pass a dense one, or "
            "its indices and values as two inputs."
        )
    kind = class_of(tensor)
    if kind and (_overrides(kind, "__torch_function__") or _overrides(kind, "__torch_dispatch__")):
        raise CompileError(
            f"The input {name} is a {kind.__name__}, which changes what torch's functions do, and the step "
            f"takes only its values. If those are all that matters, pass {name}.as_subclass(torch.Tensor)."
        )


def copy_attributes(substitute: Tensor, real: Tensor) -> None:
    """Make `substitute`, which is fake or a plain parameter, behave as `real` does."""
    vars(substitute).update(vars(real) | vars(substitute))
    if kind := class_of(real):
        if isinstance(substitute, FakeTensor):
            # torch's default handler only gives results the class, which a fake tensor cannot be given.
            own = _overrides(kind, "__torch_function__")
            members = {} if own else {"__torch_function__": nn.Parameter.__torch_function__}
            kind = type(kind.__name__, (kind, FakeTensor), members)
        substitute.__class__ = kind


def plain(tensor: Tensor) -> Tensor:
    """Return a buffer, input or constant as a plain, detached tensor, which is what a program takes."""
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    if type(tensor) is not Tensor:
        with without_torch_function():
            tensor = tensor.as_subclass(Tensor)
    return tensor.detach().resolve_conj().resolve_neg()
