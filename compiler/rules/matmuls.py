"""Matrix products. A bias would be added once a rank, so a product with one keeps its contraction whole."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import fx

from shardfx.compiler.ir.effects import declare
from shardfx.compiler.ir.graph import argument, tensor_type
from shardfx.compiler.rules.builders import aten, compacting, dims, product, relate, shape_of
from shardfx.compiler.rules.rule import Local, Rule
from shardfx.compiler.rules.table import expansion, rule


@rule(aten.mm.default)
def matmul(node: fx.Node) -> Rule:
    return Rule.parse(node, "m k, k n -> m n")


@rule(aten.bmm.default)
def batched_matmul(node: fx.Node) -> Rule:
    return Rule.parse(node, "b m k, b k n -> b m n")


@rule(aten.mv.default)
def matrix_vector(node: fx.Node) -> Rule:
    return Rule.parse(node, "m k, k -> m")


@rule(aten.dot.default, aten.vdot.default)
def dot(node: fx.Node) -> Rule:
    return Rule.parse(node, "k, k ->")


@rule(aten.addmm.default)
def biased_matmul(node: fx.Node) -> Rule:
    return relate(node, {"self": ["m", "n"], "mat1": ["m", None], "mat2": [None, "n"]}, ["m", "n"])


@rule(aten.baddbmm.default)
def biased_batched_matmul(node: fx.Node) -> Rule:
    result = ["b", "m", "n"]
    return relate(node, {"self": result, "batch1": ["b", "m", None], "batch2": ["b", None, "n"]}, result)


@declare("view")
def packed(x: torch.Tensor, by_column: bool | None) -> torch.Tensor:
    """Matrices stored densely by rows or by columns, or with None, whichever they are nearer to."""
    by_column = x.stride(-2) == 1 if by_column is None else by_column
    return x.mT.contiguous().mT if by_column else x.contiguous()


@rule(aten._grouped_mm.default)
def grouped_matmul(node: fx.Node) -> Rule | None:
    """A product for each expert. The dim that offsets cut into groups is whole: rows, or in backward, `k`."""
    left, right = shape_of(node), shape_of(node, "mat2")
    if len(left) != 2 or argument(node, "bias") is not None:
        return None
    stacked = len(right) == 3
    # Kernels need every row or column to start on a multiple of 16 bytes.
    grain = 16 // tensor_type(argument(node, "self")).dtype.itemsize
    sizes = {"k": left[1], "n": right[-1]} if stacked else {"m": left[0], "n": right[-1]}
    if any(size % grain for size in sizes.values()):
        return None
    names = {name: product((name, size // grain), (None, grain)) for name, size in sizes.items()}
    m, k, n = map(names.get, "mkn")

    def shard(local: Local) -> fx.Node:
        orders = {"self": False, "mat2": None} if stacked else {"self": True, "mat2": False}
        given = {name: (local.arg(name), by_column) for name, by_column in orders.items()}
        return local.same(
            **{name: local.prepare(tensor_type(at[0]), packed, *at) for name, at in given.items()}
        )

    return relate(node, {"self": [m, k], "mat2": [k, n]}, [m, n], local=shard)


@rule(aten._trilinear.default)
def trilinear(node: fx.Node) -> Rule:
    """Each argument lists the dims, out of one common set, that an operand or the result lacks."""
    names = dims(len(shape_of(node, "i1")) + len(argument(node, "expand1")))
    *ins, result = (
        [name for dim, name in enumerate(names) if dim not in argument(node, lacking)]
        for lacking in ("expand1", "expand2", "expand3", "sumdim")
    )
    return Rule.of(node, ins, [result])


@rule(aten._euclidean_dist.default, aten._cdist_forward.default)
def distances(node: fx.Node) -> Rule:
    return Rule.parse(node, "... m _, ... n _ -> ... m n")


@rule(aten._cdist_backward.default)
def distances_backward(node: fx.Node) -> Rule:
    local = compacting("grad", "x1", "x2", "cdist")
    return Rule.parse(node, "... m n, ... m _, ... n _, ... m n -> ... m _", local=local)


def _add_bias(
    multiply: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
    bias: torch.Tensor,
    left: torch.Tensor,
    right: torch.Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> torch.Tensor:
    result = multiply(left, right)
    result = result if alpha == 1 else result * alpha
    # With a beta of 0 the bias is not read: it may hold NaN.
    return result if beta == 0 else torch.add(result, bias, alpha=beta)


expansion(aten.addmm.default)(functools.partial(_add_bias, torch.mm))
expansion(aten.baddbmm.default)(functools.partial(_add_bias, torch.bmm))
expansion(aten.addmv.default)(functools.partial(_add_bias, torch.mv))
expansion(aten.addr.default)(functools.partial(_add_bias, torch.outer))
expansion(aten.addbmm.default)(functools.partial(_add_bias, lambda left, right: left.bmm(right).sum(0)))
