"""Convolutions, and the ops that pool, pad or resample images."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, argument_names, shape
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.rule import Local, Name, Rule
from shardfx.compiler.rules.builders import (
    alike,
    aten,
    compacting,
    dims,
    product,
    relate,
    resized,
    result_type,
    shape_of,
)
from shardfx.compiler.rules.table import expansion, rule


class _Convolution(NamedTuple):
    input: list[Name]
    weight: list[Name]
    output: list[Name]

    @staticmethod
    def of(node: fx.Node, output: Shape, has_bias: bool) -> _Convolution:
        sizes, kernel = shape_of(node, "input"), shape_of(node, "weight")[2:]
        groups, transposed = argument(node, "groups"), argument(node, "transposed")
        # A bias and its gradient lack the input channels, yet are no sums over them.
        fan_in = None if has_bias else "in"
        ins = product(("group", groups), (fan_in, sizes[1] // groups))
        outs = product(("group", groups), ("out", output[1] // groups))
        weight: list[Name] = [ins, "out"] if transposed else [outs, fan_in]
        names = _Convolution(["n", ins], [*weight, *[None] * len(kernel)], ["n", outs])
        for dim, width in enumerate(kernel):
            stride, padding, dilation = (
                (argument(node, name) * len(kernel))[dim] for name in ("stride", "padding", "dilation")
            )
            # Windows that tile a dim, as in a patch embedding, need nothing from their neighbours.
            tiles = (stride, padding, dilation) == (width, 0, 1) and sizes[2 + dim] == output[2 + dim] * width
            name = f"window{dim}" if tiles and not transposed else None
            names.input.append(product((name, output[2 + dim]), (None, width)))
            names.output.append(name)
        return names


def _local_groups(local: Local, output: Shape) -> int:
    wide = output if local.arg("transposed") else shape(local.arg("input"))
    return wide[1] // max(shape(local.arg("weight"))[1], 1)


@rule(aten.convolution.default)
def convolution(node: fx.Node) -> Rule:
    names = _Convolution.of(node, shape(node), argument(node, "bias") is not None)

    def shard(local: Local) -> fx.Node:
        return local.same(groups=_local_groups(local, local.result_shape()))

    ins = {"input": names.input, "weight": names.weight, "bias": [names.output[1]]}
    return relate(node, ins, names.output, local=shard)


def _wants_bias_gradient(node: fx.Node) -> bool:
    return bool(argument(node, "output_mask")[2])


@rule(aten.convolution_backward.default)
def convolution_backward(node: fx.Node) -> Rule:
    names = _Convolution.of(node, shape_of(node, "grad_output"), _wants_bias_gradient(node))

    def shard(local: Local) -> fx.Node:
        output = local.operand_shape(0)
        return local.same(groups=_local_groups(local, output), bias_sizes=[output[1]])

    ins = {"grad_output": names.output, "input": names.input, "weight": names.weight}
    return relate(node, ins, names.input, names.weight, [names.output[1]], local=shard)


@expansion(aten.convolution.default, when=lambda node: argument(node, "bias") is not None)
def _convolve_then_add(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *geometry: Any) -> Any:
    return aten.convolution.default(x, weight, None, *geometry) + bias.reshape(-1, *[1] * (x.ndim - 2))


@expansion(aten.convolution_backward.default, when=_wants_bias_gradient)
def _bias_gradient_apart(grad: torch.Tensor, *args: Any) -> tuple[Any, ...]:
    *rest, wanted = args
    gradients = aten.convolution_backward.default(grad, *rest, [*wanted[:2], False])
    return *gradients[:2], grad.sum([0, *range(2, grad.ndim)])


def _spatial(count: int, node: fx.Node) -> Rule:
    """An op that works on each channel of each image alone, in the last `count` dims."""
    names = dims(len(result_type(node).shape), unsplit=range(-count, 0))
    if node.target is aten.adaptive_max_pool3d_backward.default:
        return alike(node, names, local=compacting("grad_output", "self", "indices"))
    sized = "input_size" in argument_names(node.target)
    return alike(node, names, local=resized("input_size") if sized else None)


# Each has a backward op too, under the same name.
_SPATIAL = {
    1: "reflection_pad1d replication_pad1d upsample_linear1d upsample_nearest1d _upsample_nearest_exact1d",
    2: "avg_pool2d _adaptive_avg_pool2d max_pool2d_with_indices adaptive_max_pool2d reflection_pad2d "
    "replication_pad2d upsample_bicubic2d upsample_bilinear2d upsample_nearest2d _upsample_nearest_exact2d "
    "_upsample_bicubic2d_aa _upsample_bilinear2d_aa",
    3: "avg_pool3d _adaptive_avg_pool3d max_pool3d_with_indices adaptive_max_pool3d reflection_pad3d "
    "replication_pad3d upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact3d",
}
for _count, _names in _SPATIAL.items():
    for _name in _names.split():
        _ops = (getattr(aten, _name).default, getattr(aten, f"{_name}_backward").default)
        rule(*_ops)(functools.partial(_spatial, _count))
rule(aten.max_unpool2d.default)(functools.partial(_spatial, 2))
rule(aten.max_unpool3d.default, aten.pixel_shuffle.default, aten.pixel_unshuffle.default)(
    functools.partial(_spatial, 3)
)


@rule(aten.im2col.default)
def image_to_columns(node: fx.Node) -> Rule:
    return Rule.parse(node, "... _ _ _ -> ... _ _")


@rule(aten.col2im.default)
def columns_to_image(node: fx.Node) -> Rule:
    return Rule.parse(node, "... _ _ -> ... _ _ _")


@rule(aten.grid_sampler_2d.default)
def grid_sample(node: fx.Node) -> Rule:
    return Rule.parse(node, "n c _ _, n h w _ -> n c h w")


@rule(aten.grid_sampler_2d_backward.default)
def grid_sample_backward(node: fx.Node) -> Rule:
    return Rule.parse(node, "n c h w, n c _ _, n h w _ -> n c _ _, n h w _")
