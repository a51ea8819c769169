"""Add calls to a graph, by default at its insertion point, and change or replace the calls that it has."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import Info, TensorType, argument_names, call, info, tensor_type
from shardfx.compiler.torch_private import set_arguments

aten = torch.ops.aten


def call_beside(near: fx.Node, kind: Any, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
    """Add a call of type `kind` that has the origin, layer, stage and phase of `near`."""
    return call(near.graph, target, args, info(near).beside(kind), kwargs)


def insert_before(user: fx.Node, kind: Any, target: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
    """Like `call_beside`, just before `user`."""
    with user.graph.inserting_before(user):
        return call_beside(user, kind, target, *args, **kwargs)


def copy_call(
    graph: fx.Graph, node: fx.Node, new_operand: Callable[[fx.Node], fx.Node], node_info: Info
) -> fx.Node:
    """Add a copy of `node` that takes `new_operand(operand)` in place of each operand."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), new_operand)
    return call(graph, node.target, args, node_info, kwargs)  # type: ignore[arg-type]


def cast(value: fx.Node, dtype: torch.dtype, node_info: Info) -> fx.Node:
    """Return `value` in `dtype`. If that takes a new call, the call gets `node_info` with its own type."""
    kind = tensor_type(value)
    if kind.dtype == dtype:
        return value
    node_info = node_info.but(type=replace(kind, dtype=dtype))
    return call(value.graph, aten._to_copy.default, (value,), node_info, {"dtype": dtype})


def full(graph: fx.Graph, fill_value: Any, device: torch.device, node_info: Info) -> fx.Node:
    """Add a `torch.full` with the shape and dtype in `node_info`."""
    kind = node_info.type
    assert isinstance(kind, TensorType)
    options = {"dtype": kind.dtype, "device": device}
    return call(graph, aten.full.default, (list(kind.shape), fill_value), node_info, options)


def set_argument(node: fx.Node, name: str, value: Any) -> None:
    """Change a positional argument, by its name in the schema."""
    node.update_arg(argument_names(node.target).index(name), value)


def set_operands(node: fx.Node, values: Iterable[fx.Node]) -> None:
    """Replace all operands, in the order of `operands(node)`."""
    remaining = iter(values)
    set_arguments(node, *fx.map_arg((node.args, node.kwargs), lambda _: next(remaining)))


def replace_node(node: fx.Node, value: fx.Node) -> None:
    node.replace_all_uses_with(value)
    node.graph.erase_node(node)


def replace_results(node: fx.Node, values: Mapping[int, fx.Node] | Sequence[fx.Node]) -> None:
    """Replace each `getitem` of an op with several results by its entry in `values`."""
    for result in list(node.users):
        replace_node(result, values[result.args[1]])  # type: ignore[index]
