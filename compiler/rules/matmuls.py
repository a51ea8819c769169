"""Matrix products. A bias would be added once a rank, so a product with one never splits its contraction."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, argument_names
from shardfx.compiler.ir.rule import Rule
from shardfx.compiler.rules.builders import aten, compacting, dims, relate, shape_of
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


@rule(aten._trilinear.default)
def trilinear(node: fx.Node) -> Rule:
    """Each argument lists the dims, out of one common set, that an operand or the result lacks."""
    names = dims(len(shape_of(node, "i1")) + len(argument(node, "expand1")))
    *ins, result = (
        [name for dim, name in enumerate(names) if dim not in argument(node, lacking)]
        for lacking in ("expand1", "expand2", "expand3", "sumdim")
    )
    return Rule.of(node, ins, [result])


@rule(aten.linalg_solve_triangular.default)
def triangular_solve(node: fx.Node) -> Rule:
    """Each column of the right side is a system of its own or, with `left=False`, each row."""
    sides = "_ n" if argument(node, "left") else "n _"
    return Rule.parse(node, f"... _ _, ... {sides} -> ... {sides}")


@rule(aten._euclidean_dist.default, aten._cdist_forward.default)
def distances(node: fx.Node) -> Rule:
    return Rule.parse(node, "... m _, ... n _ -> ... m n")


@rule(aten._cdist_backward.default)
def distances_backward(node: fx.Node) -> Rule:
    # The first is `grad` in torch 2.13, and `grad_output` in 2.14.
    local = compacting(argument_names(node.target)[0], "x1", "x2", "cdist")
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
