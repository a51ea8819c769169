"""Rules for other libraries' ops. They go by name, because a library may be imported later, or never."""

from __future__ import annotations

from torch import fx

from shardfx.compiler.ir.rule import Rule
from shardfx.compiler.rules.builders import dims, relate, shape_of
from shardfx.compiler.rules.table import RuleMaker


def _packed_matmul(node: fx.Node) -> Rule:
    """Only rows can be split: the weight is one flat column, whose shape is an argument."""
    rows = dims(len(shape_of(node, "A")), unsplit=[-1])
    return relate(node, {"A": rows}, rows)


RULES_BY_NAME: dict[str, RuleMaker] = {"bitsandbytes.gemm_4bit.default": _packed_matmul}
