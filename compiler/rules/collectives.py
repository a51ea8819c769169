"""Collectives between data shards. Within a shard, each element is exchanged on its own."""

from __future__ import annotations

from torch import fx

from shardfx.compiler.ir.graph import shape
from shardfx.compiler.ir.rule import Rule
from shardfx.compiler.ops.collectives import ALL_GATHER, ALL_REDUCE
from shardfx.compiler.rules.builders import alike, dims
from shardfx.compiler.rules.table import rule


@rule(ALL_REDUCE, ALL_GATHER)
def collective(node: fx.Node) -> Rule:
    return alike(node, dims(len(shape(node.all_input_nodes[0]))))
