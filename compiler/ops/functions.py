"""Runs a `torch.autograd.Function` on real tensors, outside autograd, and keeps what its backward needs."""

from __future__ import annotations

import contextlib
import copy
import enum
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.inplace import with_strides
from shardfx.compiler.pytrees import SCALARS, Tree, attributes, flatten, unflatten
from shardfx.compiler.torch_private import above_autograd, storage_id

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_TYPES = ("output_types", "input_types", "needs_input_grad")  # attributes of a context that hold no tensor


class UnsuitableCall(CompileError):
    """A call takes or returns something that an op of a graph cannot."""


def _key(value: Any) -> Any:
    """Describe an argument that is the same at every step. It must not lead to the model's tensors."""
    if type(value) in SCALARS or isinstance(value, enum.Enum | slice | torch.layout | torch.memory_format):
        return repr(value)
    if isinstance(value, type | types.FunctionType) and not getattr(value, "__closure__", None):
        return value
    if isinstance(value, list | tuple):
        return type(value), tuple(map(_key, value))
    if isinstance(value, dict):
        return _key(list(value.items()))
    if attributes(value) and not callable(value):
        return type(value), _key(attributes(value))
    raise UnsuitableCall(
        f"this passes a {type(value).__name__} to a kernel, which runs outside the trace. "
        "Pass it only tensors, numbers, strings and containers of those."
    )


@dataclass(frozen=True)
class Invocation:
    """A call of a Function or an op, without its tensors and numbers."""

    target: Any
    tree: Tree  # of `(args, kwargs)`
    slots: tuple[tuple[str, int], ...]  # the leaves that are passed in, by their index in tensors + numbers
    settings: Mapping[str, Any] = field(compare=False)  # the other leaves
    settings_key: Hashable
    requires_grad: tuple[bool, ...]
    autocast: torch.dtype | None
    optional_tensors: tuple[bool, ...]  # for each leaf that is a tensor or None, whether it is a tensor

    @staticmethod
    def of(target: Any, args: Any, kwargs: Any, device: str) -> tuple[Invocation, list[Tensor], list[Any]]:
        """Return the invocation, its tensors and its numbers."""
        leaves: dict[str, Any] = {}
        tree = flatten((tuple(args), kwargs), "", leaves)
        tensors = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)}
        numbers = {name: leaf for name, leaf in leaves.items() if type(leaf) in _NUMBERS}
        settings = {name: leaf for name, leaf in leaves.items() if name not in tensors | numbers}
        invocation = Invocation(
            target,
            tree,
            tuple((name, at) for at, name in enumerate(tensors | numbers)),
            settings_key=_key(settings),
            settings=copy.deepcopy(settings),
            requires_grad=tuple(tensor.requires_grad for tensor in tensors.values()),
            autocast=torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None,
            optional_tensors=tuple(
                name in tensors for name, leaf in leaves.items() if name in tensors or leaf is None
            ),
        )
        return invocation, list(tensors.values()), list(numbers.values())

    def arguments(self, values: Sequence[Any]) -> Any:
        """Return `(args, kwargs)` around `values`, which are the tensors and then the numbers."""
        return unflatten(self.tree, {**self.settings, **{name: values[at] for name, at in self.slots}})


class Context:
    """Stands in for the `ctx` of a Function."""

    saved_tensors: tuple[Any, ...] = ()
    needs_input_grad: tuple[bool, ...] = ()
    dirty_tensors: tuple[Tensor, ...] = ()
    non_differentiable: tuple[Tensor, ...] = ()
    materialize_grads = True
    # For each output: its shape and dtype, or None.
    output_types: list[tuple[torch.Size, torch.dtype] | None]
    # For each tensor argument: its position among the positional ones, if it is one, and its shape and dtype.
    input_types: list[tuple[int | None, torch.Size, torch.dtype]]

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        """Only `jvp` would read these."""

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materialize_grads = value


def has_setup_context(function: Any) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def backward_name(function: Any) -> str:
    return "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"


def outputs_of(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


@contextlib.contextmanager
def _as_autograd_calls(device: torch.device, autocast: torch.dtype | None) -> Iterator[None]:
    with above_autograd(), torch.no_grad(), torch.autocast(device.type, autocast, autocast is not None):
        yield


def run_forward(
    invocation: Invocation, operands: Sequence[Tensor], numbers: Sequence[Any]
) -> tuple[Any, Context]:
    function, context = invocation.target, Context()
    with _as_autograd_calls(operands[0].device, invocation.autocast):
        flagged = zip(operands, invocation.requires_grad, strict=True)
        tensors = [tensor.detach().requires_grad_(flag) for tensor, flag in flagged]
        args, kwargs = invocation.arguments([*tensors, *numbers])
        context.needs_input_grad = tuple(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
        if has_setup_context(function):
            returned = function.forward(*args, **kwargs)
            function.setup_context(context, args, returned)
        else:
            returned = function.forward(context, *args, **kwargs)
    positions = {id(arg): at for at, arg in enumerate(args)}
    context.input_types = [(positions.get(id(tensor)), tensor.shape, tensor.dtype) for tensor in tensors]
    context.output_types = [
        (output.shape, output.dtype) if isinstance(output, Tensor) else None
        for output in outputs_of(returned)
    ]
    return returned, context


def run_backward(
    function: Any, context: Context, grads: Mapping[int, Tensor], device: torch.device
) -> dict[int, Tensor]:
    """Take gradients by the position of the output, and return them by the index of the tensor argument."""
    with _as_autograd_calls(device, None):
        given = [
            torch.zeros(kind[0], dtype=kind[1], device=device)
            if kind and at not in grads and context.materialize_grads
            else grads.get(at)
            for at, kind in enumerate(context.output_types)
        ]
        returned = outputs_of(getattr(function, backward_name(function))(context, *given))
        return {
            at: returned[position].detach().sum_to_size(shape).to(dtype)
            for at, (position, shape, dtype) in enumerate(context.input_types)
            if position is not None and context.needs_input_grad[position] and returned[position] is not None
        }


def dim_order(shape: Sequence[int], stride: Sequence[int]) -> tuple[int, ...] | None:
    """Return a tensor's dims from the outermost in memory, or None if it has gaps or repeats elements."""
    dims = range(len(shape))
    for order in (dims, sorted(dims, key=lambda dim: -stride[dim])):
        dense = dense_strides(shape, order)
        if all(size == 1 or one == other for size, one, other in zip(shape, stride, dense, strict=True)):
            return tuple(order)
    return None


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or dim_order(tensor.shape, tensor.stride()) is not None


def is_same(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors are the same elements in the same arrangement."""
    return _geometry(one) == _geometry(other)


def _geometry(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def find_base(tensor: Tensor, values: Mapping[int, Tensor]) -> int | None:
    """Return the key of the value that `tensor` is, or is a reshaped or permuted view of."""
    for key, value in values.items() if tensor.numel() else ():
        alike = tensor.data_ptr() == value.data_ptr() and tensor.dtype == value.dtype
        rearranged = alike and tensor.numel() == value.numel() and is_dense(tensor) and is_dense(value)
        if rearranged or (alike and is_same(tensor, value)):
            return key
    return None


class _View(NamedTuple):
    base: int
    base_stride: tuple[int, ...]
    shape: torch.Size
    stride: tuple[int, ...]
    requires_grad: bool


class StoredContext:
    """A context between forward and backward. It holds no value of the graph, which hands those to backward.

    So a gathered weight is freed after forward, and the passes see every reader of an activation.
    """

    def __init__(self, context: Context, handed: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        """Backward will be given `handed`. The graph may overwrite `others` by then."""
        self._tree, self._leaves = saved_leaves(context)
        self._types = {key: vars(context)[key] for key in _TYPES}
        bases, shared = dict(enumerate(handed)), set(map(storage_id, (*handed, *others)))
        for name, leaf in self._leaves.items():
            if isinstance(leaf, Tensor) and (base := find_base(leaf, bases)) is not None:
                self._leaves[name] = _View(
                    base, handed[base].stride(), leaf.shape, leaf.stride(), leaf.requires_grad
                )
            elif isinstance(leaf, Tensor) and storage_id(leaf) in shared:
                self._leaves[name] = leaf.detach().clone()

    def restore(self, handed: Sequence[Tensor]) -> Context:
        def restored(leaf: Any) -> Any:
            if not isinstance(leaf, _View):
                return leaf
            value = handed[leaf.base]
            if 0 not in leaf.base_stride:
                value = with_strides(value, leaf.base_stride).as_strided(leaf.shape, leaf.stride)
            return value.detach().requires_grad_(leaf.requires_grad)

        context, leaves = Context(), {name: restored(leaf) for name, leaf in self._leaves.items()}
        vars(context).update(unflatten(self._tree, leaves), **self._types)
        return context


def saved_leaves(context: Context) -> tuple[Tree, dict[str, Any]]:
    """Take apart what backward may read from a context."""
    unread = ("dirty_tensors", "non_differentiable", *_TYPES)
    leaves: dict[str, Any] = {}
    tree = flatten({key: value for key, value in vars(context).items() if key not in unread}, "", leaves)
    return tree, leaves
