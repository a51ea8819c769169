"""Matrix products. A bias would be added once a rank, so a product with one keeps its contraction whole."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import fx

from shardfx.compiler.rule import Rule
from shardfx.compiler.rules.naming import aten, relate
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


@rule(aten._euclidean_dist.default)
def distances(node: fx.Node) -> Rule:
    return Rule.parse(node, "... m _, ... n _ -> ... m n")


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
