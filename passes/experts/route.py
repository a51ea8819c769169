"""Turn each sort of routes that no result depends on into ops that a rank may run on its own tokens.

Leaves sorted rows only between `dispatch` and `combine`, and only in dim 0. Any other op on them, such as a
sum over all rows, gets them in the routes' own order.

    order = argsort(ids); y[order] = grouped_mm(x[order // k], w, cumsum(histc(ids)))
    =>   order, slots, _, ends = sort_routes(ids); y = combine(grouped_mm(dispatch(x, order), w, ends), slots)
"""

from __future__ import annotations

import operator
from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler.ir.build import insert_before, set_operands
from shardfx.compiler.ir.graph import (
    TensorType,
    argument,
    body,
    operands,
    remove_dead,
    shape,
    tensor_type,
)
from shardfx.compiler.ir.queries import is_cast, results_of
from shardfx.compiler.ops.routing import COMBINE, DISPATCH, EXPERT_ROWS, EXPERT_SUMS, SORT_ROUTES
from shardfx.compiler.rules.factories import is_zeros
from shardfx.passes.experts import patterns
from shardfx.passes.experts.row_order import Routing, find_routing
from shardfx.passes.prepare.simplify import simplify

aten = torch.ops.aten


def route_experts(graph: fx.Graph, device: torch.device) -> None:
    changed = False
    for sort in filter(patterns.is_ascending_sort, body(graph)):
        if routing := find_routing(sort):
            _Rewriter(routing).run()
            changed = True
    if changed:
        remove_dead(graph)
        for node in body(graph):
            _narrow(node)
        simplify(graph, device)


def _unstrided(node: fx.Node) -> TensorType:
    return replace(tensor_type(node), stride=None)


class _Rewriter:
    def __init__(self, routing: Routing) -> None:
        self._routing, sort = routing, routing.sort
        ids = argument(sort, "self")
        kinds = (
            *(TensorType(shape(ids), dtype) for dtype in (torch.int64, torch.int64, torch.int32)),
            TensorType((routing.experts,), torch.int32),
        )
        sorted_routes = insert_before(sort, kinds, SORT_ROUTES, ids, routing.experts, None)
        self._order, self._slots, self._groups, self._ends = (
            insert_before(sort, kind, operator.getitem, sorted_routes, index)
            for index, kind in enumerate(kinds)
        )
        self._new: dict[fx.Node, fx.Node] = {}
        self._sorted: set[fx.Node] = set()  # any other value of `routing.rows` is now in the routes' order

    def run(self) -> None:
        routing = self._routing
        borders = *routing.entries, *routing.exits, *routing.lookups, *routing.sums
        for node in sorted([*borders, *routing.grouped, *routing.row_wise]):
            if node in routing.entries:
                self._replace(node, self._dispatch(node, *routing.entries[node]))
            elif node in routing.exits:
                self._replace(node, self._exit(node, *routing.exits[node]))
            elif node in routing.lookups:
                table = self._current(routing.lookups[node])
                self._replace(node, insert_before(node, _unstrided(node), EXPERT_ROWS, table, self._groups))
                self._sorted.add(self._new[node])
            elif node in routing.sums:
                rows = self._as_sorted(node, routing.sums[node])
                self._replace(
                    node, insert_before(node, _unstrided(node), EXPERT_SUMS, rows, self._groups, self._ends)
                )
            elif node in routing.row_wise:
                self._row_wise(node, *routing.row_wise[node])
            else:
                node.update_arg(2, self._ends)
                self._row_wise(node, {0: 0} if node in routing.rows else {0: 0, 1: 0}, {0: 0})

    def _current(self, node: fx.Node) -> fx.Node:
        return self._new.get(node, node)

    def _replace(self, node: fx.Node, new: fx.Node) -> None:
        self._new[node] = new
        node.replace_all_uses_with(new)

    def _dispatch(self, near: fx.Node, source: fx.Node, k: int) -> fx.Node:
        kind = TensorType((*shape(self._order), *shape(source)[1:]), tensor_type(source).dtype)
        rows = insert_before(near, kind, DISPATCH, self._current(source), self._order, k)
        self._sorted.add(rows)
        return rows

    def _combine(self, near: fx.Node, kind: TensorType, rows: fx.Node, k: int) -> fx.Node:
        return insert_before(
            near, kind, COMBINE, self._as_sorted(near, rows), self._slots, self._ends, k, kind.dtype
        )

    def _as_sorted(self, near: fx.Node, value: fx.Node) -> fx.Node:
        value = self._current(value)
        return value if value in self._sorted else self._dispatch(near, value, 1)

    def _exit(self, node: fx.Node, rows: fx.Node, k: int) -> fx.Node:
        tokens, write = self._combine(node, _unstrided(node), rows, k), patterns.write_of(node)
        if write and write.adds and not is_zeros(write.base):
            return insert_before(node, _unstrided(node), aten.add.Tensor, write.base, tokens)
        return tokens

    def _row_wise(self, node: fx.Node, ins: dict[int, int], outs: dict[int, int]) -> None:
        results = [result for _, result in results_of(node)]
        in_dim_0 = not any([*ins.values(), *outs.values()]) and self._routing.rows.keys() >= set(results)
        stays = in_dim_0 or node in self._routing.grouped
        values = operands(node)
        for index in ins:
            if stays:
                values[index] = self._as_sorted(node, values[index])
            elif values[index] in self._sorted:
                values[index] = self._combine(node, _unstrided(values[index]), values[index], 1)
        set_operands(node, values)
        self._sorted.update(result for result in results if stays and result in self._routing.rows)


def _narrow(node: fx.Node) -> None:
    """Cast before a dispatch and after a combine, so that rows are sent in the narrower dtype."""
    source = node.all_input_nodes[0] if is_cast(node) or node.target is COMBINE else None
    if source is None or len(source.users) > 1:
        return
    if node.target is COMBINE and is_cast(source):
        narrow = source.all_input_nodes[0]
        if _is_narrower(narrow, source):
            node.update_arg(0, narrow)
    elif is_cast(node) and source.target is DISPATCH and _is_narrower(node, source):
        tokens, dtype = source.all_input_nodes[0], tensor_type(node).dtype
        cast = insert_before(
            source, TensorType(shape(tokens), dtype), aten._to_copy.default, tokens, dtype=dtype
        )
        node.replace_all_uses_with(insert_before(node, _unstrided(node), DISPATCH, cast, *source.args[1:]))


def _is_narrower(node: fx.Node, other: fx.Node) -> bool:
    dtype, wide = tensor_type(node).dtype, tensor_type(other).dtype
    return dtype.is_floating_point and wide.is_floating_point and dtype.itemsize < wide.itemsize
