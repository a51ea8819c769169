"""Ops that cut a tensor up along a dim, or put one together.

Cuts at multiples of `g` never part a run of `g` indices, so the dim keeps a minor factor of that size that
may be split. That is how a fused qkv dim comes to be `3 x (heads on tp) x 64`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, operands, result_types, shape
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.rule import Factor, Local, Name, Rule
from shardfx.compiler.ir.sizes import gcd, slice_bounds
from shardfx.compiler.rules.builders import alike, aten, dim_of, dims, relate, resized, shape_of
from shardfx.compiler.rules.table import expansion, rule


def _cut(sizes: Shape, dim: int, offsets: Sequence[int]) -> list[Name]:
    """Names for a tensor that is cut at `offsets` of `dim`."""
    names = dims(len(sizes))
    names[dim] = (Factor(f"run{dim}", gcd(sizes[dim], *offsets)),)
    return names


def _scaled(offsets: Sequence[int], size: int, held: int) -> list[int]:
    """Scale `offsets` in a dim of `size` to a shard that holds `held` of its indices."""
    return [offset * held // max(size, 1) for offset in offsets]


# Each with the arguments that it is linear in.
_WINDOWS = {
    aten.slice.Tensor: "self",
    aten.slice_backward.default: "grad_output",
    aten.slice_scatter.default: "self src",
}


@rule(*_WINDOWS)
def window(node: fx.Node) -> Rule:
    reads = node.target is aten.slice.Tensor
    sizes = shape_of(node) if reads else shape(node)
    dim = dim_of(node, len(sizes))
    bounds = slice_bounds(argument(node, "start"), argument(node, "end"), sizes[dim])
    step = argument(node, "step")
    if step != 1 and bounds[0] < step and bounds[1] == sizes[dim] and sizes[dim] % step == 0:
        return _one_of_each_group(node, sizes, dim, bounds[0], step)
    is_run = bounds[0] < bounds[1] and step == 1
    names = _cut(sizes, dim, bounds) if is_run else dims(len(sizes), unsplit=[dim])

    def shard(local: Local) -> fx.Node:
        held = local.operand_shape(0) if reads else local.result_shape()
        start, end = _scaled(bounds, sizes[dim], held[dim])
        if node.target is aten.slice_backward.default:
            return local.same(start=start, end=end, input_sizes=list(held))
        return local.same(start=start, end=end)

    return alike(node, names, linear=[_WINDOWS[node.target]], local=shard)


def _one_of_each_group(node: fx.Node, sizes: Shape, dim: int, start: int, step: int) -> Rule:
    """Return the rule for `x[start::step]`, such as the gate of an interleaved gate and up projection.

    A split keeps each group of `step` elements on one rank.
    """
    picked, grouped = dims(len(sizes)), dims(len(sizes))
    grouped[dim] = (Factor(f"d{dim}", sizes[dim] // step, step),)

    def shard(local: Local) -> fx.Node:
        if node.target is aten.slice_backward.default:
            return local.same(start=start, end=sizes[dim], input_sizes=list(local.result_shape()))
        return local.same(start=start, end=sizes[dim])

    ins = {"self": grouped, "src": picked, "grad_output": picked}
    result = picked if node.target is aten.slice.Tensor else grouped
    return relate(node, ins, result, linear=[_WINDOWS[node.target]], local=shard)


@rule(
    aten.split.Tensor,
    aten.split_with_sizes.default,
    aten.unsafe_split.Tensor,
    aten.unsafe_split_with_sizes.default,
)
def split(node: fx.Node) -> Rule:
    sizes = shape_of(node)
    dim = dim_of(node, len(sizes))
    lengths = [kind.shape[dim] for kind in result_types(node) if kind]

    def shard(local: Local) -> fx.Node:
        held = _scaled(lengths, sizes[dim], local.operand_shape(0)[dim])
        return local.call(aten.split_with_sizes.default, local.arg("self"), held, dim)

    names = _cut(sizes, dim, lengths) if all(lengths) else dims(len(sizes), unsplit=[dim])
    return alike(node, names, linear=["self"], local=shard)


@rule(aten.cat.default)
def cat(node: fx.Node) -> Rule:
    sizes = shape(node)
    dim = dim_of(node, len(sizes))
    # A tensor of shape [0] may be joined to tensors of any shape.
    parts = {number: shape(part) for number, part in enumerate(operands(node)) if shape(part) != (0,)}
    names = _cut(sizes, dim, [part[dim] for part in parts.values()])
    cat_rule = relate(node, {"tensors": dict.fromkeys(parts, names)}, names)
    return dataclasses.replace(cat_rule, linear=(tuple(parts),) if parts else ())


@rule(aten.constant_pad_nd.default)
def pad(node: fx.Node) -> Rule:
    sizes, amounts = shape_of(node), argument(node, "pad")
    margins = {len(sizes) - 1 - index // 2: amounts[index : index + 2] for index in range(0, len(amounts), 2)}
    names = [
        _cut(sizes, dim, margins.get(dim, ()))[dim] if size and shape(node)[dim] else None
        for dim, size in enumerate(sizes)
    ]

    def shard(local: Local) -> fx.Node:
        held = local.operand_shape(0)
        pairs = (
            _scaled(pair, sizes[dim], held[dim]) if names[dim] else pair for dim, pair in margins.items()
        )
        return local.same(pad=[amount for pair in pairs for amount in pair])

    return alike(node, names, linear=["self"] * (argument(node, "value") == 0), local=shard)


def _around(node: fx.Node, count: int) -> tuple[list[Name], list[Name]]:
    """Names for a tensor of `count` dims whose `dim` is unsplit, and for one without that dim."""
    names = dims(count, unsplit=[argument(node, "dim")])
    return names, [name for name in names if name]


@rule(aten.select.int, aten.unbind.int)
def select(node: fx.Node) -> Rule:
    names, rest = _around(node, len(shape_of(node)))
    return relate(node, {"self": names}, *[rest] * len(result_types(node)), linear=["self"])


@rule(aten.select_backward.default)
def select_backward(node: fx.Node) -> Rule:
    names, rest = _around(node, len(shape(node)))
    return relate(node, {"grad_output": rest}, names, linear=["grad_output"], local=resized("input_sizes"))


@rule(aten.select_scatter.default)
def select_scatter(node: fx.Node) -> Rule:
    names, rest = _around(node, len(shape(node)))
    return relate(node, {"self": names, "src": rest}, names, linear=["self src"])


@rule(aten.stack.default)
def stack(node: fx.Node) -> Rule:
    names, rest = _around(node, len(shape(node)))
    return relate(node, {"tensors": rest}, names, linear=["tensors"])


@expansion(aten.glu.default)
def _glu(x: torch.Tensor, dim: int = -1) -> torch.Tensor:
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@expansion(aten.glu_backward.default)
def _glu_backward(grad: torch.Tensor, x: torch.Tensor, dim: int) -> torch.Tensor:
    value, gate = x.chunk(2, dim)
    gate = gate.sigmoid()
    return torch.cat([grad * gate, aten.sigmoid_backward(grad * value, gate)], dim)
