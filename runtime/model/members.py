"""Finds a model's parameters and buffers, with every place that holds each."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.dtypes import dtype_text
from shardfx.compiler.torch_private import own_buffers, own_parameters


@dataclass(frozen=True)
class Member:
    """A parameter or a buffer. A tied one has several names, the first being that of `named_parameters()`."""

    names: tuple[str, ...]
    slots: tuple[tuple[dict[str, Any], str], ...]  # for each name, its module's table and its key there

    def get(self) -> Any:
        table, key = self.slots[0]
        return table.get(key)

    def set(self, tensor: torch.Tensor) -> None:
        for table, key in self.slots:
            table[key] = tensor


def parameters_of(model: nn.Module) -> dict[str, Member]:
    return _members(model, own_parameters)


def buffers_of(model: nn.Module) -> dict[str, Member]:
    return _members(model, own_buffers)


@contextlib.contextmanager
def substituted(substitutes: Sequence[tuple[Member, torch.Tensor]]) -> Iterator[None]:
    """Put other tensors in the place of these members, for the duration of the block."""
    originals = [(member, member.get()) for member, _ in substitutes]
    try:
        for member, tensor in substitutes:
            member.set(tensor)
        yield
    finally:
        for member, tensor in originals:
            member.set(tensor)


def copies_of_buffers(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Give the model copies of its buffers, and afterwards its own again."""
    return substituted([(member, member.get().clone()) for member in buffers_of(model).values()])


def describe_members(model: nn.Module) -> dict[str, str]:
    """Describe each parameter and buffer, in text that is equal on ranks that built the same model."""
    descriptions = {}
    for noun, members in (("parameter", parameters_of(model)), ("buffer", buffers_of(model))):
        for name, member in members.items():
            tensor = member.get()
            text = f"{dtype_text(tensor.dtype)}{list(tensor.shape)}"
            text += ", frozen" if noun == "parameter" and not tensor.requires_grad else ""
            descriptions[f"{noun} {name}"] = text + "".join(
                f", tied to {alias}" for alias in member.names[1:]
            )
    return descriptions


def check_shardable(model: nn.Module) -> None:
    """Refuse a model that would lose something when its parameters are replaced."""
    addresses: dict[tuple[torch.device, int], str] = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, DTensor):
            raise CompileError(
                f"{name} is sharded already, and a model can be compiled only once. To change the spec, "
                "build the model again and move the weights with shardfx.save and shardfx.load."
            )
        if nn.parameter.is_lazy(tensor):
            raise CompileError(f"{name} has no shape yet. Call the model once before shardfx.compile.")
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise CompileError(f"{name} is a sparse or quantized tensor. shardfx needs a plain dense one.")
    for name, parameter in model.named_parameters():
        address = (parameter.device, parameter.data_ptr())
        if parameter.numel() and not parameter.is_meta and addresses.setdefault(address, name) != name:
            raise CompileError(
                f"{name} and {addresses[address]} are different parameters that share memory, and their "
                "shards would not. To tie them, assign one Parameter to both places; otherwise clone one of "
                "them."
            )


def _members(model: nn.Module, table_of: Callable[[nn.Module], dict[str, Any]]) -> dict[str, Member]:
    places: dict[int, dict[str, tuple[dict[str, Any], str]]] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        table = table_of(module)
        for key, tensor in table.items():
            if tensor is not None:
                places.setdefault(id(tensor), {})[f"{prefix}.{key}" if prefix else key] = (table, key)
    return {next(iter(slots)): Member(tuple(slots), tuple(slots.values())) for slots in places.values()}
