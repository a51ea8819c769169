"""Prove that no result depends on the order into which a sort puts routes, beyond their being grouped.

What is indexed by the sort has its rows in that order, and so has the result of an op that treats each such
row alone. The proof holds if all those values end by being unsorted, or summed over their rows. It fails,
for one, where a row's position decides whether it is dropped, or which random numbers it gets.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass, field

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, is_getitem, op_name, operands, result_types, shape
from shardfx.compiler.ir.queries import is_cast
from shardfx.compiler.ops.grouped import GROUPED_MM, GROUPED_OUTER
from shardfx.compiler.rules import rule_for
from shardfx.compiler.rules.factories import is_count, is_zeros
from shardfx.passes.experts import patterns
from shardfx.passes.experts.patterns import Read, RowWrite

aten = torch.ops.aten
# These ops' rules adapt a call to its shard's sizes. Other rules may also use the rows' positions.
_ADAPTED_TO_SIZES_ALONE = {"reshape", "expand", "split", "split_with_sizes", "constant_pad_nd"}
_ADAPTED_TO_SIZES_ALONE |= {"slice", "slice_backward", "slice_scatter", "select_backward"}
_ADAPTED_TO_SIZES_ALONE |= {"native_layer_norm_backward", "_fused_rms_norm_backward"}


@dataclass
class Routing:
    """The nodes that depend on one sort of routes, by their roles."""

    sort: fx.Node
    experts: int = 0
    rows: dict[fx.Node, int] = field(default_factory=dict)  # values in sorted order, with the dim of rows
    entries: dict[fx.Node, tuple[fx.Node, int]] = field(default_factory=dict)  # each with its source and k
    exits: dict[fx.Node, tuple[fx.Node, int]] = field(default_factory=dict)  # likewise
    lookups: dict[fx.Node, fx.Node] = field(default_factory=dict)  # each with its table of experts
    sums: dict[fx.Node, fx.Node] = field(default_factory=dict)  # by expert, each with its rows
    grouped: list[fx.Node] = field(default_factory=list)
    # Ops that treat each row alone, with the dim of rows in each operand and result that has one.
    row_wise: dict[fx.Node, tuple[dict[int, int], dict[int, int]]] = field(default_factory=dict)


def find_routing(sort: fx.Node) -> Routing | None:
    """Return what depends on the sort, or None if the proof fails or the sort serves no grouped matmul."""
    proof = _Proof(sort)
    waiting, seen = sorted(sort.users), set(sort.users)
    while waiting:
        node = heapq.heappop(waiting)
        if not proof.take(node):
            return None
        if proof.has_order(node):
            for user in node.users.keys() - seen:
                seen.add(user)
                heapq.heappush(waiting, user)
    routing = proof.routing
    tables = [*routing.lookups.values(), *routing.sums, *(argument(node, "ends") for node in routing.grouped)]
    if not routing.grouped or len({shape(table)[0] for table in tables}) > 1:
        return None
    routing.experts = shape(tables[0])[0]
    return routing


class _Proof:
    def __init__(self, sort: fx.Node) -> None:
        self.routing = Routing(sort)
        self._ids: fx.Node = argument(sort, "self")
        self._length = shape(self._ids)[0]
        self._orders: dict[fx.Node, int] = {}  # the route of each row, divided by k
        self._slots: set[fx.Node] = set()  # the row of each route
        self._sorted_ids: set[fx.Node] = set()
        self._index_nodes: set[fx.Node] = set()  # of orders and slots, which only a read or write may use

    def has_order(self, node: fx.Node) -> bool:
        routing = self.routing
        results = routing.row_wise[node][1] if node in routing.row_wise else {}
        return bool(results) or any(
            node in nodes for nodes in (routing.rows, self._orders, self._index_nodes)
        )

    def take(self, node: fx.Node) -> bool:
        """Record the role of a node that uses a value in sorted order. Return False if no role fits."""
        if is_getitem(node):
            return self._take_result(node)
        if node.target in (GROUPED_MM, GROUPED_OUTER):
            return self._take_grouped(node)
        if (read := patterns.read_of(node)) and self._take_read(node, read):
            return True
        if (write := patterns.write_of(node)) and self._take_write(node, write):
            return True
        return self._take_index(node) or self._take_row_wise(node)

    def _is_rows(self, node: fx.Node) -> bool:
        return self.routing.rows.get(node) == 0

    def _enter(self, node: fx.Node, source: fx.Node, k: int) -> bool:
        if self.has_order(source) or shape(source)[0] * k != self._length:
            return False
        self.routing.entries[node], self.routing.rows[node] = (source, k), 0
        if patterns.uncast(source) is patterns.uncast(self._ids):
            self._sorted_ids.add(node)
        return True

    def _mark_slots(self, node: fx.Node) -> bool:
        self._slots.add(node)
        self._index_nodes.add(node)
        return True

    def _take_result(self, node: fx.Node) -> bool:
        source, index = node.all_input_nodes[0], node.args[1]
        if source is self.routing.sort and index == 1:
            self._orders[node] = 1
        elif source is self.routing.sort:
            return self._enter(node, self._ids, 1)
        elif source in self._index_nodes:  # the sort of the order, which inverts it
            return bool(index == 1) and self._mark_slots(node)
        elif index in (dims := self.routing.row_wise[source][1]):
            self.routing.rows[node] = dims[index]  # type: ignore[index]
        return True

    def _take_grouped(self, node: fx.Node) -> bool:
        left, right, ends = operands(node)
        fits = not self.has_order(right) if node.target is GROUPED_MM else self._is_rows(right)
        if not (fits and self._is_rows(left) and patterns.are_ends(ends, self._ids, self._sorted_ids)):
            return False
        self.routing.grouped.append(node)
        if node.target is GROUPED_MM:
            self.routing.rows[node] = 0
        return True

    def _take_read(self, node: fx.Node, read: Read) -> bool:
        source, index = read
        if self._orders.get(index) == 1 and (k := patterns.repeats_of_count(source)):
            self._orders[node] = k
        elif index in self._orders:
            return self._enter(node, source, self._orders[index])
        elif index in self._slots and self._is_rows(source):
            self.routing.exits[node] = source, 1
        elif index in self._sorted_ids and not self.has_order(source):
            self.routing.lookups[node], self.routing.rows[node] = source, 0
        else:
            return False
        return True

    def _take_write(self, node: fx.Node, write: RowWrite) -> bool:
        base, index, values, adds = write
        k = self._orders.get(index, 0)
        replaces = not adds or is_zeros(base)
        if index in self._slots:
            return replaces and shape(base)[0] == self._length and self._enter(node, values, 1)
        if k == 1 and replaces and is_count(values) and shape(base) == shape(values):
            return self._mark_slots(node)
        if adds and replaces and index in self._sorted_ids and self._is_rows(values):
            self.routing.sums[node] = values
            return True
        if shape(base)[0] * k != self._length or not (adds or k == 1) or not self._is_rows(values):
            return False
        self.routing.exits[node] = values, k
        return not (adds and self.has_order(base))

    def _take_index(self, node: fx.Node) -> bool:
        source = node.all_input_nodes[0]
        if source not in self._orders and source not in self._index_nodes:
            return False
        if (divisor := patterns.divisor_of(node)) and patterns.uncast(source) in self._orders:
            self._orders[node] = self._orders[patterns.uncast(source)] * divisor
            return True
        inverts = patterns.is_ascending_sort(node) and self._orders.get(source) == 1
        self._index_nodes.add(node)
        return inverts or is_cast(node) or node.target in (aten.reshape.default, aten.expand.default)

    def _take_row_wise(self, node: fx.Node) -> bool:
        rule, values, rows = rule_for(node), operands(node), self.routing.rows
        if rule is None or (rule.local and op_name(node) not in _ADAPTED_TO_SIZES_ALONE):
            return False
        first = next((position for position, value in enumerate(values) if value in rows), None)
        if first is None:
            return False
        named = (name for name, place in rule.operands[first].items() if place.dim == rows[values[first]])
        factor = next((name for name in named if rule.sizes[name] == self._length), None)
        if factor is None:  # the op needs all rows
            self.routing.row_wise[node] = {0: rows[values[first]]}, {}
            return node.target in (aten.mean.default, aten.mean.dim)
        ins = {
            position: places[factor].dim for position, places in enumerate(rule.operands) if factor in places
        }
        outs = {
            position: places[factor].dim for position, places in enumerate(rule.results) if factor in places
        }
        for position, value in enumerate(values):
            if self.has_order(value) or position in ins:
                ordered = position in ins and rows.get(value) == ins[position]
                free = not self.has_order(value) and patterns.is_constant_along_rows(value, ins[position])
                if not (ordered or free) or shape(value)[ins[position]] != self._length:
                    return False
        kinds = result_types(node)
        if any(
            kind and position in outs and kind.shape[outs[position]] != self._length
            for position, kind in enumerate(kinds)
        ):
            return False
        self.routing.row_wise[node] = ins, outs
        if 0 in outs and not any(map(is_getitem, node.users)):
            rows[node] = outs[0]
        return True
