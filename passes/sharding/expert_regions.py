"""Find the ops that work on one layer's sorted rows, forward and backward."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from torch import fx

from shardfx.compiler.ir.graph import body, is_getitem
from shardfx.compiler.ops.grouped import GROUPED_OUTER
from shardfx.compiler.ops.routing import COMBINE, EXPERT_SUMS, SORT_ROUTES

EXITS = (COMBINE, GROUPED_OUTER, EXPERT_SUMS)


@dataclass(frozen=True)
class ExpertRegion:
    ops: tuple[fx.Node, ...]  # in order, from `sort_routes` to the last exit
    values: frozenset[fx.Node]  # those that only mean something beside the rank's own sort

    def calls(self, target: object) -> list[fx.Node]:
        return [node for node in self.ops if node.target is target]


def find_regions(graph: fx.Graph) -> list[ExpertRegion]:
    """A sort that backward computes again is in the first one's region if their rows meet."""
    if not graph.find_nodes(op="call_function", target=SORT_ROUTES):
        return []
    sorts: dict[fx.Node, fx.Node] = {}  # for each node, a sort that it follows from
    merged: dict[fx.Node, fx.Node] = {}

    def first(sort: fx.Node) -> fx.Node:
        return first(merged[sort]) if sort in merged else sort

    for node in body(graph):
        behind = {
            first(sorts[operand])
            for operand in node.all_input_nodes
            if operand in sorts and operand.target not in EXITS
        }
        if node.target is SORT_ROUTES:
            sorts[node] = node
        elif behind:
            sorts[node] = min(behind)
            merged.update(dict.fromkeys(behind - {sorts[node]}, sorts[node]))
    members = defaultdict(list)
    for node, sort in sorts.items():
        members[first(sort)].append(node)
    return [
        ExpertRegion(
            tuple(node for node in nodes if not is_getitem(node)),
            frozenset(node for node in nodes if node.target not in EXITS),
        )
        for nodes in members.values()
    ]
