"""The rule of each op, in a file for each kind of op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from shardfx.compiler.ir.graph import result_types
from shardfx.compiler.rules import (  # noqa: F401  (importing these fills the table)
    attention,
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
from shardfx.compiler.rules.custom import register_rule
from shardfx.compiler.rules.pointwise import is_tagged_pointwise, pointwise
from shardfx.compiler.rules.rule import Rule
from shardfx.compiler.rules.strided import STRIDED_OPS
from shardfx.compiler.rules.table import EXPANSIONS, RULES
from shardfx.compiler.rules.torch_decompositions import decomposed, is_known

__all__ = ["STRIDED_OPS", "expansion_for", "register_rule", "rule_for"]


def rule_for(node: fx.Node) -> Rule | None:
    """How a call may be split, or None if nothing is known and it must run on whole tensors."""
    maker = RULES.get(node.target)
    if maker is None and is_tagged_pointwise(node.target):
        maker = pointwise
    return maker(node) if maker else None


def expansion_for(node: fx.Node) -> Callable[..., Any] | None:
    """A function that does what a call does in smaller ops, or returns `NotImplemented`."""
    found = EXPANSIONS.get(node.target)
    if found:
        return found.function if found.covers(node) else None
    return None if is_known(node.target) else decomposed(node.target, result_types(node))
