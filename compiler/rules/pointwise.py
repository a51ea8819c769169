"""Ops in which each element of the result comes from the same element of each operand."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, result_types, tensor_type
from shardfx.compiler.ir.rule import Rule
from shardfx.compiler.rules.builders import alike, aten, dims, is_lossless, result_type
from shardfx.compiler.rules.factories import is_zeros
from shardfx.compiler.rules.table import expansion, rule

_LINEAR: dict[Any, tuple[str, ...]] = {
    aten.add.Tensor: ("self other",),
    aten.sub.Tensor: ("self other",),
    aten.rsub.Tensor: ("self other",),
    aten.mul.Tensor: ("self", "other"),
    aten.mul.Scalar: ("self",),
    aten.div.Tensor: ("self",),
    aten.div.Scalar: ("self",),
    aten.neg.default: ("self",),
    aten.clone.default: ("self",),
    aten.alias.default: ("self",),
    aten.detach.default: ("self",),
    aten.lift_fresh.default: ("self",),
    aten.lift_fresh_copy.default: ("self",),
}


@functools.cache
def is_tagged_pointwise(op: Any) -> bool:
    tags = getattr(op, "tags", ())
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


@rule(
    *_LINEAR,
    aten._conj.default,
    aten._prelu_kernel.default,
    aten._prelu_kernel_backward.default,
    aten.complex.default,
    aten.elu_backward.default,
    aten.floor_divide.default,
    aten.floor_divide.Scalar,
    aten.hardshrink_backward.default,
    aten.hardsigmoid_backward.default,
    aten.hardswish.default,
    aten.hardswish_backward.default,
    aten.hardtanh_backward.default,
    aten.isin.Tensor_Scalar,
    aten.leaky_relu_backward.default,
    aten.mish_backward.default,
    aten.polar.default,
    aten.softplus_backward.default,
    aten.softshrink_backward.default,
)
def pointwise(node: fx.Node) -> Rule | None:
    if not any(result_types(node)):
        return None
    return alike(node, dims(len(result_type(node).shape)), linear=_LINEAR.get(node.target, ()))


@rule(aten._to_copy.default)
def cast(node: fx.Node) -> Rule:
    source, target = tensor_type(argument(node, "self")), tensor_type(node)
    # A rank's part of a loss may be beyond fp16 where the full loss is not.
    overflows = source.dtype != target.dtype == torch.float16 and not target.shape
    linear = is_lossless(source.dtype, target.dtype) and not overflows
    return alike(node, dims(len(target.shape)), linear=["self"] * linear)


@rule(aten.where.self)
def where(node: fx.Node) -> Rule:
    terms = " ".join(name for name in ("self", "other") if not is_zeros(argument(node, name)))
    return alike(node, dims(len(result_type(node).shape)), linear=[terms] if terms else [])


@rule(aten.masked_fill.Scalar)
def masked_fill(node: fx.Node) -> Rule:
    return alike(node, dims(len(result_type(node).shape)), linear=["self"] * (argument(node, "value") == 0))


@expansion(aten.masked_fill.Tensor)
def _masked_fill(x: torch.Tensor, mask: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Rewrite `masked_fill` as `where`, because its kernel reads `value` on the host, which forces a sync."""
    return torch.where(mask, value.to(x.dtype), x)


@rule(aten.view.dtype)
def reinterpret(node: fx.Node) -> Rule | None:
    same_width = tensor_type(argument(node, "self")).dtype.itemsize == tensor_type(node).dtype.itemsize
    return pointwise(node) if same_width else None


# These two have no rule, because the shape of the buffer between them depends on the device.
@expansion(aten.log_sigmoid_forward.default)
def _log_sigmoid(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    buffer = (-x.abs()).exp()
    return x.clamp(max=0) - buffer.log1p(), buffer


@expansion(aten.log_sigmoid_backward.default)
def _log_sigmoid_backward(grad: torch.Tensor, x: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
    return grad * (-x).sigmoid()
