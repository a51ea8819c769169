"""The rule of each op, in a file for each kind of op."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import info, result_types, tensor_type
from shardfx.compiler.ir.rule import Rule
from shardfx.compiler.ops.kernels import KERNELS
from shardfx.compiler.rules import (  # noqa: F401  (importing these fills the table)
    attention,
    collectives,
    convolutions,
    ctc,
    experts,
    factories,
    fused_cuda,
    head,
    lookups,
    losses,
    matmuls,
    norms,
    reductions,
    scatters,
    slices,
    views,
)
from shardfx.compiler.rules.custom import kernel_rule, register_rule
from shardfx.compiler.rules.pointwise import cast, is_tagged_pointwise, pointwise
from shardfx.compiler.rules.strided import STRIDED_OPS
from shardfx.compiler.rules.table import EXPANSIONS, RULES, RuleMaker
from shardfx.compiler.rules.third_party import RULES_BY_NAME
from shardfx.compiler.rules.torch_decompositions import decomposed, is_known

__all__ = ["STRIDED_OPS", "expansion_for", "register_rule", "rule_for", "rule_key"]

# These read nothing but a call's types and plain arguments. Others may look at a node's neighbours.
_BY_TYPES = {
    *(pointwise, cast, views.reshape, views.permute, views.expand, slices.window, slices.cat),
    *(reductions.combining, reductions.reducing, RULES[torch.ops.aten.mm.default]),
}


def rule_for(node: fx.Node) -> Rule | None:
    """How a call may be split, or None if nothing is known and it must run on full tensors."""
    maker = _maker(node.target)
    return maker(node) if maker else None


def rule_key(node: fx.Node) -> Hashable:
    """Return a key that is equal for calls in one graph that can share a rule, as repeated layers do."""
    if _maker(node.target) not in _BY_TYPES:
        return node
    return node.target, info(node).type, fx.map_arg((node.args, node.kwargs), tensor_type)  # type: ignore[arg-type, return-value]


def _maker(op: Any) -> RuleMaker | None:
    if maker := RULES.get(op):
        return maker
    if is_tagged_pointwise(op):
        return pointwise
    return kernel_rule if op in KERNELS else RULES_BY_NAME.get(str(op))


def expansion_for(node: fx.Node) -> Callable[..., Any] | None:
    """A function that does what a call does in smaller ops, or returns `NotImplemented`."""
    expansion = EXPANSIONS.get(node.target)
    if expansion:
        return expansion.function if expansion.covers(node) else None
    return None if is_known(node.target) else decomposed(node.target, result_types(node))
