"""Run the ops around collectives of activations in two halves, so that `interleave` can overlap them.

Needs a lowered graph. The half is one more mesh axis, like the microbatch, but each half gets nodes of its
own. Weights are not cut, so both halves share their gathers, and gradients are added before they are reduced.

    all_reduce(mm(x, w))   =>   join(all_reduce(mm(shard(x), w)), all_reduce(mm(shard(x), w)))
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.build import copy_call
from shardfx.compiler.ir.graph import Info, call, info, is_getitem, set_info, tensor_type
from shardfx.compiler.ir.layout import DimSplit, Layout
from shardfx.compiler.ir.mesh import HALF
from shardfx.compiler.ir.rule import Assignment, FactorSplit
from shardfx.passes.communication.plan_halves import Halved, Halving
from shardfx.passes.sharding.expert_regions import find_regions

_Pair = tuple[fx.Node, ...]


def halve(graph: fx.Graph, halved: Halved) -> fx.Graph:
    """Return a new graph, because rules go on reading the nodes that they were made for."""
    return _Halver(graph).run(graph, halved)


class _Halver:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = fx.Graph()
        # Each half sorts its own routes. Such values are not partial sums, even those without rows.
        self._sorted = {value for region in find_regions(graph) for value in region.values}
        # These three are keyed by the old graph's values.
        self._uncut: dict[fx.Node, fx.Node] = {}
        self._halves: dict[fx.Node, _Pair] = {}
        self._layouts: dict[fx.Node, Layout] = {}  # of the halves
        self._slices: dict[Hashable, _Pair] = {}
        self._assignments: dict[Hashable, Assignment] = {}  # shared, as each works out its layouts once

    def run(self, graph: fx.Graph, halved: Halved) -> fx.Graph:
        for node in graph.nodes:
            if node.op == "placeholder":
                self._uncut[node] = set_info(self._graph.placeholder(node.name), info(node))
            elif node.op == "output":
                self._graph.output(fx.map_arg(node.args[0], self._joined))
            elif node in halved:
                self._cut_op(node, halved[node])
            elif is_getitem(node) and node in self._layouts:
                self._copy(node, [self._halves[node.all_input_nodes[0]]], info(node))
            else:
                self._uncut[node] = copy_call(self._graph, node, self._joined, info(node))
        return self._graph

    def _cut_op(self, node: fx.Node, factor: FactorSplit) -> None:
        op, node_info = Halving.of(node), info(node)
        assert op
        for value, places in op.results:
            cut = factor.on(places)
            self._layouts[value] = _half_layout(
                info(value).layout, cut, is_partial=not cut and value not in self._sorted
            )
        if assignment := node_info.assignment:
            key = id(assignment), factor, node in self._sorted
            if key not in self._assignments:
                complete = assignment.rule.complete | ({HALF} if node in self._sorted else set())
                rule = replace(assignment.rule, complete=complete)
                splits = (*assignment.factor_splits, factor)
                self._assignments[key] = replace(assignment, rule=rule, factor_splits=splits)
            node_info = node_info.but(assignment=self._assignments[key])
        values = [self._operand(value, factor.on(places), node) for value, places in op.operands]
        self._copy(node, values, node_info)

    def _copy(self, node: fx.Node, values: list[_Pair], node_info: Info) -> None:
        node_info = node_info.but(layout=self._layouts.get(node, node_info.layout))

        def copy(half: int) -> fx.Node:
            own = iter(pair[half] for pair in values)
            return copy_call(self._graph, node, lambda _: next(own), node_info.but(half=half))

        self._halves[node] = copy(0), copy(1)

    def _operand(self, value: fx.Node, cut: DimSplit | None, user: fx.Node) -> _Pair:
        layout, near = _half_layout(info(value).layout, cut), info(user)
        if self._layouts.get(value) == layout:
            return self._halves[value]
        unsplit = self._joined(value)
        if not cut:
            return unsplit, unsplit
        # A slice can be a copy, so each layer and phase takes its own in place of keeping another's.
        key = value, cut, near.stage, near.phase, near.microbatch, near.layer
        if key not in self._slices:
            infos = (near.beside(tensor_type(value), layout=layout, half=half) for half in range(2))
            self._slices[key] = tuple(call(self._graph, markers.shard, (unsplit,), own) for own in infos)
        return self._slices[key]

    def _joined(self, value: fx.Node) -> fx.Node:
        if value not in self._uncut:
            target = torch.ops.aten.add.Tensor if HALF in self._layouts[value].partial_axes else markers.join
            node_info = info(value).beside(tensor_type(value), layout=info(value).layout)
            with self._graph.inserting_after(self._halves[value][1]):
                self._uncut[value] = call(self._graph, target, self._halves[value], node_info)
        return self._uncut[value]


def _half_layout(layout: Layout, cut: DimSplit | None, is_partial: bool = False) -> Layout:
    splits = (*layout.splits, cut) if cut else layout.splits
    return Layout.of(splits, layout.partial_axes + (HALF,) * is_partial, layout.reduction)
