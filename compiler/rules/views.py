"""Ops that rearrange or repeat a tensor's elements."""

from __future__ import annotations

import itertools
import operator

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, shape
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.rule import Local, Place, Rule
from shardfx.compiler.ir.sizes import gcd, lcm
from shardfx.compiler.rules.builders import (
    alike,
    aten,
    compacting,
    dims,
    product,
    relate,
    resized,
    shape_of,
)
from shardfx.compiler.rules.table import expansion, rule

RESHAPES = {
    aten.reshape.default,
    aten.view.default,
    aten._unsafe_view.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
}
PERMUTES = {aten.permute.default, aten.t.default, aten.transpose.int}


def _spans(sizes: Shape) -> list[tuple[int, int, int]]:
    """(dim, its stride, the stride above it) in a contiguous tensor, for the dims longer than 1."""
    strides = list(itertools.accumulate(reversed(sizes), operator.mul, initial=1))[::-1]
    return [(dim, strides[dim + 1], strides[dim]) for dim, size in enumerate(sizes) if size > 1]


@rule(*RESHAPES)
def reshape(node: fx.Node) -> Rule:
    """Two dims share a factor where they hold the same digit of the flat index."""
    sizes: dict[str, int] = {}
    before: dict[str, Place] = {}
    after: dict[str, Place] = {}
    pairs = itertools.product(_spans(shape_of(node)), _spans(shape(node))) if all(shape(node)) else ()
    for (source, source_low, source_high), (target, target_low, target_high) in pairs:
        low, high = lcm(source_low, target_low), gcd(source_high, target_high)
        if gcd(high, low) == low and high > low:
            name = f"d{source}.{target}"
            sizes[name] = high // low
            before[name] = Place(source, low // source_low)
            after[name] = Place(target, low // target_low)
    return Rule(sizes, (before,), (after,), linear=((0,),), local=_reshape_shard)


def _reshape_shard(local: Local) -> fx.Node:
    return local.call(aten.reshape.default, local.arg("self"), list(local.result_shape()))


def permutation(node: fx.Node) -> list[int]:
    """Return the operand's dim for each dim of the result, for an op in `PERMUTES`."""
    order = list(range(len(shape(node))))
    if node.target is aten.permute.default:
        return [order[dim] for dim in argument(node, "dims")]
    if len(order) > 1:
        first, second = (0, 1) if node.target is aten.t.default else (argument(node, f"dim{i}") for i in "01")
        order[first], order[second] = order[second], order[first]
    return order


@rule(*PERMUTES)
def permute(node: fx.Node) -> Rule:
    names = dims(len(shape(node)))
    return relate(node, {"self": names}, [names[dim] for dim in permutation(node)], linear=["self"])


@rule(aten.expand.default)
def expand(node: fx.Node) -> Rule:
    return alike(node, dims(len(shape(node))), linear=["self"], local=resized("size"))


@rule(aten.repeat.default)
def repeat(node: fx.Node) -> Rule:
    repeats = argument(node, "repeats")
    names = dims(len(repeats))
    sizes = (1,) * (len(repeats) - len(shape_of(node))) + shape_of(node)
    tiled = [
        product((f"copy{dim}", count), (f"d{dim}", size))
        for dim, (count, size) in enumerate(zip(repeats, sizes, strict=True))
    ]

    def shard(local: Local) -> fx.Node:
        held = (1,) * (len(repeats) - len(local.operand_shape(0))) + local.operand_shape(0)
        lengths = zip(local.result_shape(), held, strict=True)
        return local.same(repeats=[total // max(size, 1) for total, size in lengths])

    if not all(shape(node)):
        return relate(node, {})
    return relate(node, {"self": names}, tiled, linear=["self"], local=shard)


@rule(aten.flip.default, aten.roll.default)
def reorder(node: fx.Node) -> Rule:
    count = len(shape(node))
    return alike(node, dims(count, unsplit=argument(node, "dims") or range(count)), linear=["self"])


@rule(aten.tril.default, aten.triu.default)
def triangle(node: fx.Node) -> Rule:
    return alike(node, dims(len(shape(node)), unsplit=(-2, -1)), linear=["self"])


def _diagonal_numbers(x: torch.Tensor) -> torch.Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    return columns - rows[:, None]


@expansion(aten.tril.default)
def _tril(x: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    return x.masked_fill(_diagonal_numbers(x) > diagonal, 0)


@expansion(aten.triu.default)
def _triu(x: torch.Tensor, diagonal: int = 0) -> torch.Tensor:
    return x.masked_fill(_diagonal_numbers(x) < diagonal, 0)


@rule(aten.diagonal.default, aten.diagonal_backward.default, aten.diag_embed.default)
def diagonal(node: fx.Node) -> Rule:
    reads = node.target is aten.diagonal.default
    count = len(shape_of(node) if reads else shape(node))
    matrices = dims(count, unsplit=(argument(node, "dim1"), argument(node, "dim2")))
    vectors = [*filter(None, matrices), None]
    if reads:
        return relate(node, {"self": matrices}, vectors, linear=["self"])
    if node.target is aten.diag_embed.default:
        return relate(node, {"self": vectors}, matrices, linear=["self"])
    local = resized("input_sizes")
    return relate(node, {"grad_output": vectors}, matrices, linear=["grad_output"], local=local)


@rule(aten.diagonal_scatter.default)
def diagonal_scatter(node: fx.Node) -> Rule:
    matrices = dims(len(shape(node)), unsplit=(argument(node, "dim1"), argument(node, "dim2")))
    vectors = [*filter(None, matrices), None]
    return relate(node, {"self": matrices, "src": vectors}, matrices, linear=["self src"])


@rule(aten.unfold.default)
def unfold(node: fx.Node) -> Rule:
    names = dims(len(shape_of(node)), unsplit=[argument(node, "dimension")])
    return relate(node, {"self": names}, [*names, None], linear=["self"])


@rule(aten.unfold_backward.default)
def unfold_backward(node: fx.Node) -> Rule:
    names = dims(len(shape(node)), unsplit=[argument(node, "dim")])
    return relate(node, {"grad_in": [*names, None]}, names, linear=["grad_in"], local=resized("input_sizes"))


@rule(aten.view_as_real.default)
def view_as_real(node: fx.Node) -> Rule:
    return Rule.parse(node, "... -> ... _")


@rule(aten.view_as_complex.default)
def view_as_complex(node: fx.Node) -> Rule:
    return Rule.parse(node, "... _ -> ...", local=compacting("self"))
