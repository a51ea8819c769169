"""Ops that reduce, scan or sort along dims, and softmax."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, argument_names, result_types, tensor_type
from shardfx.compiler.ir.layout import Reduction
from shardfx.compiler.ir.rule import Name, Rule
from shardfx.compiler.rules.builders import (
    alike,
    aten,
    dims,
    is_lossless,
    relate,
    result_type,
    shape_of,
    widened,
)
from shardfx.compiler.rules.table import expansion, rule

Dims = int | Sequence[int] | None

_SUMS = (aten.sum.default, aten.sum.dim_IntList)
_COMBINED_BY: dict[Any, Reduction] = {
    **dict.fromkeys((*_SUMS, aten.nansum.default), "sum"),
    **dict.fromkeys((aten.count_nonzero.default, aten.count_nonzero.dim_IntList), "sum"),
    **dict.fromkeys((aten.amax.default, aten.max.default), "max"),
    **dict.fromkeys((aten.any.default, aten.any.dim, aten.any.dims), "max"),
    **dict.fromkeys((aten.amin.default, aten.min.default), "min"),
    **dict.fromkeys((aten.all.default, aten.all.dim, aten.all.dims), "min"),
}


def _listed(dim: Dims, count: int) -> list[int]:
    """The dims that a reduction's argument picks. None and an empty list pick them all."""
    picked = [dim] if isinstance(dim, int) else dim or range(count)
    return [index % count for index in picked] if count else []


def _reduced_names(node: fx.Node) -> tuple[list[Name], list[Name]]:
    """Names for the operand with its reduced dims unsplit, and for the result."""
    count = len(shape_of(node))
    kept = len(result_type(node).shape) == count
    dim = argument(node, "dim") if "dim" in argument_names(node.target) else None
    # Alone among reductions, these two take an empty list to mean no dims.
    nothing = node.target in (aten.any.dims, aten.all.dims) and dim is not None and not dim
    names = dims(count, unsplit=() if nothing else _listed(dim, count))
    return names, [name for name in names if name or kept]


def _is_half_total(node: fx.Node) -> bool:
    """Whether the node sums to an fp16 scalar.

    Kernels add in float32, so one shard's partial sum could overflow fp16 where the full sum does not.
    """
    return node.target in _SUMS and result_type(node).dtype == torch.float16 and not result_type(node).shape


@expansion(*_SUMS, when=_is_half_total)
def _half_total(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return x.half().sum(dtype=torch.float32).half()


@rule(*_COMBINED_BY)
def combining(node: fx.Node) -> Rule:
    """A reduction that each rank can do on its shard, which leaves a partial result."""
    source, dtype = tensor_type(argument(node, "self")), result_type(node).dtype
    reduction = _COMBINED_BY[node.target]
    if reduction == "sum" and dtype == torch.bool:
        reduction = "max"
    linear = node.target in _SUMS and reduction == "sum" and is_lossless(source.dtype, dtype)
    if _is_half_total(node):
        return relate(node, {})
    _, result = _reduced_names(node)
    ins = {"self": dims(len(source.shape))}
    return relate(node, ins, result, reduction=reduction, linear=["self"] * linear)


@rule(
    aten.aminmax.default,
    aten.argmax.default,
    aten.argmin.default,
    aten.kthvalue.default,
    aten.linalg_vector_norm.default,
    aten.logsumexp.default,
    aten.max.dim,
    aten.mean.default,
    aten.mean.dim,
    aten.median.dim,
    aten.min.dim,
    aten.mode.default,
    aten.nanmedian.dim,
    aten.prod.default,
    aten.prod.dim_int,
    aten.std.correction,
    aten.std_mean.correction,
    aten.var.correction,
    aten.var_mean.correction,
)
def reducing(node: fx.Node) -> Rule:
    """A reduction that needs its dims unsplit. Most have an expansion into those that do not."""
    names, result = _reduced_names(node)
    linear = ["self"] * (node.target in (aten.mean.default, aten.mean.dim))
    return relate(node, {"self": names}, *[result] * len(result_types(node)), linear=linear)


@rule(
    aten._log_softmax.default,
    aten._log_softmax_backward_data.default,
    aten._safe_softmax.default,
    aten._softmax.default,
    aten._softmax_backward_data.default,
    aten.cummax.default,
    aten.cummin.default,
    aten.cumprod.default,
    aten.cumsum.default,
    aten.linalg_cross.default,
    aten.logcumsumexp.default,
    aten.sort.default,
    aten.sort.stable,
    aten.topk.default,
)
def along(node: fx.Node) -> Rule:
    return alike(node, dims(len(result_type(node).shape), unsplit=[argument(node, "dim")]))


def _count(x: torch.Tensor, dim: Dims) -> int:
    return math.prod(x.shape[index] for index in _listed(dim, x.ndim))


@rule(aten.histc.default)
def histogram(node: fx.Node) -> Rule:
    count = len(shape_of(node))
    # Equal bounds stand for the smallest and largest element.
    bounded = argument(node, "min") != argument(node, "max")
    return relate(node, {"self": dims(count, unsplit=() if bounded else range(count))})


@rule(aten._fft_c2c.default, aten._fft_c2r.default, aten._fft_r2c.default)
def fourier(node: fx.Node) -> Rule:
    return alike(node, dims(len(result_type(node).shape), unsplit=argument(node, "dim")))


@expansion(aten.mean.default, aten.mean.dim)
def _mean(
    x: torch.Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> torch.Tensor:
    x = x.to(dtype or x.dtype)
    total = x.sum(_listed(dim, x.ndim), keepdim, dtype=torch.promote_types(x.dtype, torch.float32))
    return (total / _count(x, dim)).to(x.dtype)


def _variance_or_std(
    x: torch.Tensor,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    root: bool,
    with_mean: bool,
) -> Any:
    """Variance in two passes, since the mean of squares less the squared mean cancels badly."""
    if x.is_complex():
        return NotImplemented
    over, wide = _listed(dim, x.ndim), widened(x)
    mean = wide.sum(over, keepdim=True) / _count(x, dim)
    deviation = wide - mean
    freedom = max(0, _count(x, dim) - (1 if correction is None else correction))
    variance = (deviation * deviation).sum(over, keepdim) / freedom
    spread = (variance.sqrt() if root else variance).to(x.dtype)
    return (spread, mean.reshape(spread.shape).to(x.dtype)) if with_mean else spread


expansion(aten.var.correction)(functools.partial(_variance_or_std, root=False, with_mean=False))
expansion(aten.std.correction)(functools.partial(_variance_or_std, root=True, with_mean=False))
expansion(aten.var_mean.correction)(functools.partial(_variance_or_std, root=False, with_mean=True))
expansion(aten.std_mean.correction)(functools.partial(_variance_or_std, root=True, with_mean=True))


@expansion(aten.linalg_vector_norm.default)
def _vector_norm(
    x: torch.Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    size, over = x.to(dtype or x.dtype).abs(), _listed(dim, x.ndim)
    if math.isinf(ord):
        return size.amax(over, keepdim) if ord > 0 else size.amin(over, keepdim)
    if ord == 0:
        return (size != 0).sum(over, keepdim).to(size.dtype)
    return widened(size).pow(ord).sum(over, keepdim).pow(1 / ord).to(size.dtype)


@expansion(aten.logsumexp.default)
def _logsumexp(x: torch.Tensor, dim: Dims, keepdim: bool = False) -> torch.Tensor:
    over, wide = _listed(dim, x.ndim), widened(x)
    peak = wide.amax(over, keepdim=True)
    peak = peak.masked_fill(peak.isinf(), 0)
    total = (wide - peak).exp().sum(over, keepdim)
    return (total.log() + peak.reshape(total.shape)).to(x.dtype if x.is_floating_point() else wide.dtype)


@expansion(aten.aminmax.default)
def _aminmax(x: torch.Tensor, *, dim: Dims = None, keepdim: bool = False) -> tuple[torch.Tensor, ...]:
    return x.amin(_listed(dim, x.ndim), keepdim), x.amax(_listed(dim, x.ndim), keepdim)


def _extreme(
    x: torch.Tensor, dim: int | None = None, keepdim: bool = False, *, pick: Any, with_value: bool
) -> Any:
    """The first place of the largest or smallest element, where NaN counts as either."""
    if dim is None or not x.ndim:
        return NotImplemented
    size = x.shape[dim]
    value = pick(x, dim, keepdim=True)
    places = torch.arange(size, device=x.device).reshape(size, *[1] * (x.ndim - 1 - dim % x.ndim))
    first = torch.where((x == value) | (x != x), places, size).amin(dim, keepdim)
    return (value.reshape(first.shape), first) if with_value else first


expansion(aten.argmax.default)(functools.partial(_extreme, pick=torch.amax, with_value=False))
expansion(aten.argmin.default)(functools.partial(_extreme, pick=torch.amin, with_value=False))
expansion(aten.max.dim)(functools.partial(_extreme, pick=torch.amax, with_value=True))
expansion(aten.min.dim)(functools.partial(_extreme, pick=torch.amin, with_value=True))


def _shifted(x: torch.Tensor, dim: int) -> torch.Tensor:
    wide = widened(x)
    return wide - wide.amax(dim, keepdim=True) if x.numel() else wide


@expansion(aten._softmax.default)
def _softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    weights = _shifted(x, dim).exp()
    return (weights / weights.sum(dim, keepdim=True)).to(weights.dtype if half_to_float else x.dtype)


@expansion(aten._safe_softmax.default)
def _safe_softmax(x: torch.Tensor, dim: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    return x.softmax(dim, dtype).masked_fill((x == -math.inf).all(dim, keepdim=True), 0)


@expansion(aten._log_softmax.default)
def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    shifted = _shifted(x, dim)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


@expansion(aten._softmax_backward_data.default)
def _softmax_backward(grad: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype) -> torch.Tensor:
    grad, output = widened(grad), widened(output)
    return (output * (grad - (grad * output).sum(dim, keepdim=True))).to(dtype)


@expansion(aten._log_softmax_backward_data.default)
def _log_softmax_backward(
    grad: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype
) -> torch.Tensor:
    grad = widened(grad)
    return (grad - widened(output).exp() * grad.sum(dim, keepdim=True)).to(dtype)


@expansion(aten._is_all_true.default)
def is_all_true(condition: torch.Tensor) -> torch.Tensor:
    return condition.all()
