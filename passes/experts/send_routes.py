"""Send each route to the rank of its expert, where propagation has chosen the all-to-all.

Needs a lowered graph. A rank sorts its own routes, which puts them in the order of the ranks that they go to,
and sorts what arrives by expert again. Leaves the values between the two all-to-alls `ragged`: their number
of rows is known only at run time, and their types have the number to expect if experts are evenly loaded.

    dispatch(x, order)   =>   dispatch(all_to_all(dispatch(x, order), sizes), arrival_order)
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from shardfx.compiler.ir import effects, markers
from shardfx.compiler.ir.collectives import Collective
from shardfx.compiler.ir.graph import (
    TensorType,
    argument,
    call,
    info,
    is_getitem,
    operands,
    remove_dead,
    result_types,
    shape,
    tensor_type,
    update,
)
from shardfx.compiler.ir.layout import REPLICATED, Layout, Split, axes_of, chunk
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ir.queries import collective_of, results_of
from shardfx.compiler.ir.rule import Assignment, Local, Rule, splits_of
from shardfx.compiler.ir.sizes import hint
from shardfx.compiler.ops.grouped import GROUPED_MM, GROUPED_OUTER
from shardfx.compiler.ops.routing import COMBINE, COUNT_ROUTES, DISPATCH, SORT_ARRIVALS, SORT_ROUTES
from shardfx.compiler.rules.builders import aten
from shardfx.compiler.rules.experts import EXPERT, ROW
from shardfx.passes.sharding.expert_regions import ExpertRegion, find_regions
from shardfx.passes.sharding.lower_reshards import Lowering, lower_reshard

# Their second argument is the shape of their result.
_SIZED = aten.reshape.default, aten.expand.default, aten.slice_backward.default, aten.select_backward.default


@dataclass(frozen=True)
class _GivenLayouts(Assignment):
    """Layouts that no rule explains. The op runs even on a rank with no tokens or no experts of its own."""

    ins: tuple[Layout, ...] = ()
    outs: tuple[Layout, ...] = ()

    @property
    def axes(self) -> Axes:
        return tuple({axis: None for layout in (*self.ins, *self.outs) for axis in layout.axes})

    def operand_layout(self, index: int) -> Layout:
        return self.ins[index]

    def result_layout(self, index: int) -> Layout:
        return self.outs[index]


def send_routes(graph: fx.Graph, mesh: Mesh, manual_axes: Axes) -> None:
    """Add the all-to-alls that send tokens to their experts' ranks and back.

    Along `manual_axes`, each rank has tokens of its own, though no layout says so.
    """
    for region in find_regions(graph):
        if sending_axes(region, mesh, manual_axes):
            _Sender(region, mesh).run()
    remove_dead(graph)


def sending_axes(region: ExpertRegion, mesh: Mesh, manual_axes: Axes) -> Axes:
    """Return the axes of the region's all-to-alls, or none if its tokens are not sent."""
    tokens, experts = (axes_of(_splits(region, factor)) for factor in (ROW, EXPERT))
    return mesh.ordered(experts) if {*tokens, *manual_axes} & set(experts) else ()


def _splits(region: ExpertRegion, factor: str) -> tuple[Split, ...]:
    return splits_of(_assignment(region.calls(SORT_ROUTES)[0]).factor_splits, factor)


@effects.declare("view")
def with_its_rows(x: Tensor, op: Callable[..., Tensor], sizes: Sequence[int], *rest: Any) -> Tensor:
    return op(x, [x.shape[0], *sizes[1:]], *rest)


def _for_any_rows(adapt: Callable[[Local], fx.Node]) -> Callable[[Local], fx.Node]:
    def shard(local: Local) -> fx.Node:
        node = adapt(local)
        node.target, node.args = with_its_rows, (node.args[0], node.target, *node.args[1:])  # type: ignore[arg-type]
        return node

    return shard


def _assignment(node: fx.Node) -> Assignment:
    assignment = info(node).assignment
    assert assignment
    return assignment


def _set_layouts(
    node: fx.Node, outs: Sequence[Layout], local: Callable[[Local], fx.Node] | None = None
) -> fx.Node:
    ins = tuple(info(value).layout for value in operands(node))
    rule = Rule({}, ({},) * len(ins), ({},) * len(outs), local=local)
    update(node, assignment=_GivenLayouts(rule, ins=ins, outs=tuple(outs)))
    for index, value in results_of(node):
        update(value, layout=outs[index], type=result_types(node)[index], ragged=info(node).ragged)
    return node


def _add(near: fx.Node, kind: Any, target: Any, *args: Any, **fields: Any) -> fx.Node:
    return call(near.graph, target, args, info(near).beside(kind, **fields))


class _Sender:
    def __init__(self, region: ExpertRegion, mesh: Mesh) -> None:
        self._region, self._mesh = region, mesh
        self._tokens, self._experts = _splits(region, ROW), _splits(region, EXPERT)
        self._expert_axes = mesh.ordered(axes_of(self._experts))
        self._token_axes = mesh.ordered(axes_of(self._tokens + self._experts))
        self._shards = mesh.size(*self._token_axes)
        routes = shape(argument(region.calls(SORT_ROUTES)[0], "ids"))[0]
        # At least 2, so that no pass takes the rows for a dim that is empty or that broadcasts.
        self._expected = max(2, -(-hint(routes) // mesh.size(*axes_of(self._tokens))))
        self._arrivals: dict[fx.Node, list[fx.Node]] = {}  # by sort: the results of `sort_arrivals`

    def run(self) -> None:
        for node in self._region.ops:
            with node.graph.inserting_before(node):
                if node.target is DISPATCH:
                    self._send(node)
                elif node.target is COMBINE:
                    self._bring_back(node)
                elif node.target is not SORT_ROUTES:
                    self._compute(node)
            if node.target is SORT_ROUTES:
                for result in sorted(node.users, reverse=True):  # recomputing leaves each beside its reader
                    node.append(result)
                with node.graph.inserting_before(max(node.users).next):
                    self._sort_arrivals(node)

    def _ragged(self, kind: TensorType, layout: Layout) -> tuple[TensorType, Layout]:
        rows = self._shards * self._expected
        splits = [(0, split) for split in chunk(self._mesh, self._token_axes, rows)]
        splits += [entry for entry in layout.splits if entry[0]]
        return TensorType((rows, *kind.shape[1:]), kind.dtype), Layout.of(splits, layout.partial_axes)

    def _sort_arrivals(self, sort: fx.Node) -> None:
        mesh, experts = self._mesh, argument(sort, "experts")
        routes, own = Layout.along(0, self._tokens), Layout.along(0, self._experts)
        kinds = result_types(sort)
        order, ends = (_add(sort, kinds[index], operator.getitem, sort, index) for index in (0, 3))
        _set_layouts(sort, [routes] * 3 + [REPLICATED])
        # Each shard of the tokens has a row of counts, so a reshard gives each rank its experts' columns.
        table = TensorType((self._shards, experts), torch.int32)
        by_shard = Layout.chunked(mesh, [self._token_axes], table.shape)
        counts = _set_layouts(_add(sort, table, COUNT_ROUTES, ends), [by_shard])
        kept = [entry for entry in by_shard.splits if entry[1].axes[0] not in self._expert_axes]
        by_expert = Layout.of([*kept, *((1, split) for split in self._experts)])
        reshard = _add(sort, table, markers.reshard, counts, layout=by_expert)
        arriving = lower_reshard(reshard, Lowering(mesh))
        members = mesh.members(self._expert_axes, {})
        shard_sizes = [own.local_shape((experts,), mesh, member)[0] for member in members]
        rows = [self._ragged(kind, REPLICATED) for kind in kinds[:3] if kind]
        sizes = TensorType((2, len(shard_sizes)), torch.int64), REPLICATED
        kinds, layouts = zip(*rows, (kinds[3], own), sizes, sizes, strict=True)
        args = order, ends, arriving, shard_sizes, self._expected
        sorted_arrivals = _add(sort, kinds, SORT_ARRIVALS, *args, ragged=True)
        self._arrivals[sort] = [
            _add(sort, None, operator.getitem, sorted_arrivals, index) for index in range(len(kinds))
        ]
        _set_layouts(sorted_arrivals, layouts)

    def _arrived(self, result: fx.Node) -> list[fx.Node]:
        return self._arrivals[result.all_input_nodes[0]]

    def _all_to_all(
        self, near: fx.Node, rows: fx.Node, sizes: fx.Node, kind: TensorType, layout: Layout
    ) -> fx.Node:
        collective = Collective("all_to_all", self._expert_axes, ragged=True)
        return _add(
            near, kind, markers.communicate, rows, sizes, layout=layout, collective=collective, ragged=True
        )

    def _permute(self, near: fx.Node, rows: fx.Node, index: fx.Node) -> fx.Node:
        permuted = _add(near, tensor_type(rows), DISPATCH, rows, index, 1, ragged=True)
        return _set_layouts(permuted, [info(rows).layout])

    def _send(self, node: fx.Node) -> None:
        order, _, _, _, sizes, _ = self._arrived(argument(node, "order"))
        kind, layout = tensor_type(node), info(node).layout
        rows = _set_layouts(_add(node, kind, DISPATCH, *node.args), [layout])
        arrived = self._all_to_all(node, rows, sizes, *self._ragged(kind, layout))
        node.replace_all_uses_with(self._permute(node, arrived, order))

    def _bring_back(self, node: fx.Node) -> None:
        rows, own_slots, _, *rest = node.args
        assert isinstance(rows, fx.Node) and isinstance(own_slots, fx.Node)
        _, slots, _, _, _, sizes = self._arrived(own_slots)
        kind = replace(tensor_type(rows), shape=(*shape(own_slots), *shape(rows)[1:]))
        home = _assignment(node).operand_layout(0)
        back = self._all_to_all(node, self._permute(node, rows, slots), sizes, kind, home)
        node.args = (back, own_slots, None, *rest)
        _set_layouts(node, [info(node).layout])

    def _compute(self, node: fx.Node) -> None:
        def arrived(value: fx.Node) -> fx.Node:
            of_sort = is_getitem(value) and value.all_input_nodes[0].target is SORT_ROUTES
            return self._arrived(value)[value.args[1]] if of_sort else value  # type: ignore[index]

        node.args = fx.map_arg(node.args, arrived)
        if node.target in (GROUPED_MM, GROUPED_OUTER):
            node.update_arg(3, argument(node, "load") * self._mesh.size(*self._expert_axes))
        node_info = info(node)
        if node_info.assignment is None:  # a sum over another axis, as under tensor parallelism
            kind, layout = self._ragged(tensor_type(node), node_info.layout)
            collective = replace(collective_of(node), ragged=True)
            update(node, type=kind, layout=layout, collective=collective, ragged=True)
            return
        results = [
            (kind, node_info.assignment.result_layout(index)) for index, kind in enumerate(result_types(node))
        ]
        if node in self._region.values:
            results = [self._ragged(kind, layout) if kind else (kind, layout) for kind, layout in results]
        kinds, layouts = zip(*results, strict=True)
        update(node, type=kinds if isinstance(node_info.type, tuple) else kinds[0], ragged=True)
        local = node_info.assignment.rule.local
        _set_layouts(node, layouts, _for_any_rows(local) if local and node.target in _SIZED else local)
