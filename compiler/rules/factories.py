"""Ops that make a tensor from no tensor's values."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, shape, tensor_type
from shardfx.compiler.ir.rule import Rule
from shardfx.compiler.rules.builders import aten, by_name, dims, relate, resized
from shardfx.compiler.rules.table import expansion, rule

# What each op that borrows a tensor's shape or dtype fills its result with, unless an argument says.
# Empty tensors get zeros, so that ranks which should hold the same values do.
FILLS: dict[Any, int | str] = {
    aten.empty_like.default: 0,
    aten.zeros_like.default: 0,
    aten.zero.default: 0,
    aten.ones_like.default: 1,
    aten.full_like.default: "fill_value",
    aten.fill.Scalar: "value",
    aten.new_empty.default: 0,
    aten.new_empty_strided.default: 0,
    aten.new_zeros.default: 0,
    aten.new_ones.default: 1,
    aten.new_full.default: "fill_value",
    aten.empty.memory_format: 0,
    aten.empty_strided.default: 0,
    aten.empty_permuted.default: 0,
}


@rule(aten.full.default, aten.zeros.default, aten.ones.default)
def filled(node: fx.Node) -> Rule:
    return relate(node, {}, dims(len(shape(node))), local=resized("size"))


@rule(
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
    aten.eye.default,
    aten.eye.m,
    aten.linspace.default,
    aten.logspace.default,
    aten.scalar_tensor.default,
    aten.tril_indices.default,
    aten.triu_indices.default,
)
def computed_replicated(node: fx.Node) -> Rule:
    return relate(node, {})


def fill_value(op: Any, args: Any, kwargs: Any) -> Any:
    fill = FILLS[op]
    return by_name(op, args, kwargs)[fill] if isinstance(fill, str) else fill


def _as_full(op: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Rewrite a factory op as `torch.full`, so that its template tensor is neither awaited nor gathered."""
    given = by_name(op, args, kwargs)
    model = given.get("self")
    return torch.full(
        given["size"] if "size" in given else given["self"].shape,
        fill_value(op, args, kwargs),
        dtype=given.get("dtype") or (torch.get_default_dtype() if model is None else model.dtype),
        device=given.get("device") or (None if model is None else model.device),
    )


for _op in FILLS:
    expansion(_op)(functools.partial(_as_full, _op))


@expansion(aten.copy.default, aten.fill.Tensor)
def _overwrite(x: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return source.to(x.dtype).expand(x.shape)


def is_zeros(node: fx.Node) -> bool:
    if node.target is aten.full.default:
        return bool(argument(node, "fill_value") == 0)
    if node.target is aten.scalar_tensor.default:
        return bool(argument(node, "s") == 0)
    return node.target in (aten.zeros.default, aten.new_zeros.default, aten.zeros_like.default)


def is_count(node: fx.Node) -> bool:
    """Whether the node's elements are 0, 1, 2 and so on, in order."""
    target = node.target
    if target in (aten.reshape.default, aten.view.default, aten.unsqueeze.default, aten.alias.default):
        return is_count(argument(node, "self"))
    if target is aten.add.Tensor:
        return argument(node, "other") == 0 and is_count(argument(node, "self"))
    if target not in (aten.arange.default, aten.arange.start, aten.arange.start_step):
        return False
    given = by_name(target, node.args, node.kwargs)
    return tensor_type(node).dtype == torch.int64 and (given.get("start", 0), given.get("step", 1)) == (0, 1)
