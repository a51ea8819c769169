"""The CTC loss. Each row's loss depends on that row alone."""

from __future__ import annotations

from torch import fx

from shardfx.compiler.ir.rule import Rule
from shardfx.compiler.ops.ctc import CTC
from shardfx.compiler.rules.table import rule


@rule(CTC)
def ctc(node: fx.Node) -> Rule:
    return Rule.parse(node, "_ row _, row _, row, row -> row, _ row _")
