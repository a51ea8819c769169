"""Layer, group, batch and weight norms. Over a split dim, torch's decompositions turn them into sums."""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, argument_names, result_types
from shardfx.compiler.ir.rule import Local, Name, Rule
from shardfx.compiler.rules.builders import (
    alike,
    aten,
    compacting,
    contiguous,
    dim_of,
    dims,
    product,
    relate,
    result_type,
    shape_of,
    widened,
)
from shardfx.compiler.rules.table import expansion, rule
from shardfx.compiler.torch_private import decomposition


def _rows(node: fx.Node) -> list[Name]:
    count, normalized = len(shape_of(node, "input")), len(argument(node, "normalized_shape"))
    return dims(count, unsplit=range(count - normalized, count))


@rule(aten.native_layer_norm.default)
def layer_norm(node: fx.Node) -> Rule:
    return alike(node, _rows(node))


@rule(aten.native_layer_norm_backward.default)
def layer_norm_backward(node: fx.Node) -> Rule:
    return alike(node, _rows(node), local=compacting("mean", "rstd"))


def _grouped(node: fx.Node) -> tuple[list[Name], list[Name]]:
    """Names for a group norm's input, and for a tensor with one element a channel."""
    groups = argument(node, "group")
    channels = product(("group", groups), (None, argument(node, "C") // groups))
    return ["n", channels, *[None] * (len(shape_of(node, "input")) - 2)], [channels]


def _group_norm_shard(local: Local) -> fx.Node:
    node = local.node
    rows, channels = local.operand_shape(0)[:2]
    groups = channels * argument(node, "group") // max(argument(node, "C"), 1)
    tensors = [name for name in ("grad_out", "input", "mean", "rstd") if name in argument_names(node.target)]
    return local.same(N=rows, C=channels, group=groups, **contiguous(local, *tensors))


@rule(aten.native_group_norm.default)
def group_norm(node: fx.Node) -> Rule:
    x, channel = _grouped(node)
    ins = {"input": x, "weight": channel, "bias": channel}
    return relate(node, ins, x, ["n", "group"], ["n", "group"], local=_group_norm_shard)


@rule(aten.native_group_norm_backward.default)
def group_norm_backward(node: fx.Node) -> Rule:
    x, channel = _grouped(node)
    statistics: list[Name] = ["n", "group"]
    ins = {"grad_out": x, "input": x, "mean": statistics, "rstd": statistics, "weight": channel}
    return relate(node, ins, x, channel, channel, local=_group_norm_shard)


@expansion(aten.native_group_norm.default)
def _group_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    rows: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> tuple[torch.Tensor, ...]:
    grouped = widened(x).reshape(rows, groups, channels // groups * places)
    variance, mean = torch.var_mean(grouped, 2, correction=0)
    rstd = (variance + eps).rsqrt()
    result = ((grouped - mean[..., None]) * rstd[..., None]).reshape(x.shape)
    spread = (channels, *[1] * (x.ndim - 2))
    result = result if weight is None else result * weight.reshape(spread)
    result = result if bias is None else result + bias.reshape(spread)
    dtype = x.dtype if weight is None else weight.dtype
    return result.to(x.dtype), mean.to(dtype), rstd.to(dtype)


def _channels(node: fx.Node, training: bool) -> dict[str, list[Name]]:
    """Names for a batch norm's arguments. Training takes statistics over every dim but the channels."""
    count = len(shape_of(node, "input"))
    x = [None] * count if training else dims(count)
    names: list[Name] = [x[0], "c", *x[2:]]
    return {key: names if key in ("input", "grad_out") else ["c"] for key in argument_names(node.target)}


@rule(
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten.native_batch_norm.default,
)
def batch_norm(node: fx.Node) -> Rule:
    # Running statistics among the results are no sums over the batch, even where they stay as they were.
    tracks = node.target is aten._native_batch_norm_legit_functional.default
    ins = _channels(
        node, tracks or ("training" in argument_names(node.target) and argument(node, "training"))
    )
    return relate(node, ins, ins["input"], *[["c"]] * (len(result_types(node)) - 1))


@expansion(aten._native_batch_norm_legit_functional.default)
def _batch_norm(x: torch.Tensor, *args: Any) -> tuple[torch.Tensor, ...]:
    """torch's decomposition would narrow the batch's statistics, and widen the running ones."""
    op = aten._native_batch_norm_legit_functional.default
    out, mean, rstd, *running = decomposition(op)(widened(x), *args)
    batch = [statistic.to(args[2].dtype) if x.is_cpu else statistic for statistic in (mean, rstd)]
    return out.to(x.dtype), *batch, *(statistic.to(args[2].dtype) for statistic in running)


@rule(aten.native_batch_norm_backward.default)
def batch_norm_backward(node: fx.Node) -> Rule:
    ins = _channels(node, argument(node, "train"))
    return relate(node, ins, ins["input"], ["c"], ["c"])


@rule(aten._weight_norm_interface.default, aten._weight_norm_interface_backward.default)
def weight_norm(node: fx.Node) -> Rule:
    count = len(result_type(node).shape)
    names: list[Name] = ["kept" if dim == dim_of(node, count) else None for dim in range(count)]
    return alike(node, names, local=compacting(*argument_names(node.target)[:-1]))


_DECOMPOSED: tuple[Any, ...] = (
    aten._native_batch_norm_legit.no_stats,
    aten.native_batch_norm_backward.default,
    aten.native_group_norm_backward.default,
    aten.native_layer_norm.default,
    aten.native_layer_norm_backward.default,
)
for _op in _DECOMPOSED:
    expansion(_op)(decomposition(_op))
