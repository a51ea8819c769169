"""Make one rank's graph: local shapes, local calls, and exactly what each collective sends.

Needs a scheduled, bucketed graph. Leaves only torch ops, `start`, `wait` and `emit`. Each rank has its
own sizes, so uneven shards need no padding here.

    reshape(x, [8, 64, 12, 32]), (dp, _, tp, _)   =>   reshape(x, [4, 64, 6, 32])
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir import collectives, markers
from shardfx.compiler.ir.accumulators import accumulate, place
from shardfx.compiler.ir.build import copy_call, full
from shardfx.compiler.ir.collectives import Collective, Exchange, TensorSpec
from shardfx.compiler.ir.graph import (
    Info,
    TensorType,
    argument,
    argument_names,
    body,
    call,
    info,
    is_getitem,
    operands,
    result_types,
    section,
    set_info,
    shape,
    tensor_type,
    update,
)
from shardfx.compiler.ir.inplace import with_strides
from shardfx.compiler.ir.layout import Layout, Reduction, Shape
from shardfx.compiler.ir.mesh import HALF, MICROBATCH, Axes, Coordinates, Mesh
from shardfx.compiler.ir.queries import collective_of
from shardfx.compiler.ir.ragged import expected_tensor_spec
from shardfx.compiler.ir.rule import Assignment, splits_of
from shardfx.compiler.ir.schedule import PerMicrobatch
from shardfx.passes.rank.plan_exchange import Division, GroupView

aten = torch.ops.aten


def localize(graph: fx.Graph, mesh: Mesh, rank: int, device: torch.device) -> fx.Graph:
    """Return the graph that `rank` runs on its shards. `mesh` includes the microbatch and half axes."""
    return _Localizer(mesh, rank, device).run(graph)


def skips_ops(graph: fx.Graph) -> bool:
    """Whether some rank has an empty shard of an op, and so leaves it out.

    Later passes are then not given `same_ops`. Their rewrites that go by a value's users would differ between
    ranks, which would round differently and let the copies of a parameter drift apart.
    """
    assignments = filter(None, (info(node).assignment for node in body(graph)))
    return any(0 in split.shard_sizes for assignment in assignments for _, split in assignment.factor_splits)


class _Localizer:
    def __init__(self, mesh: Mesh, rank: int, device: torch.device) -> None:
        self.mesh, self.rank, self.device = mesh, rank, device
        self.graph = fx.Graph()
        self.values: dict[fx.Node, fx.Node] = {}
        self.coordinates = mesh.coordinates(rank)
        # These describe the node being localized. Its microbatches differ only in offsets: see `varying`.
        self.node_info: Info
        self.microbatches = range(1)
        self._type: Callable[..., TensorType] = functools.cache(TensorType)  # layers repeat their types

    def run(self, graph: fx.Graph) -> fx.Graph:
        for node in graph.nodes:
            if node.op == "output":
                self.graph.output(self.local(node.args[0]))
                break
            self.node_info = info(node)
            self.microbatches = section(node).microbatches
            self.coordinates[MICROBATCH], self.coordinates[HALF] = (
                self.microbatches[0],
                self.node_info.half or 0,
            )
            if local_node := self._make(node):
                self.values[node] = local_node
        return self.graph

    def local(self, arguments: Any) -> Any:
        return fx.map_arg(arguments, self.values.__getitem__)

    def shard_type(self, kind: TensorType, layout: Layout) -> TensorType:
        return self._type(layout.local_shape(kind.shape, self.mesh, self.coordinates), kind.dtype)

    def _own_type(self, node: fx.Node) -> TensorType:
        """A transfer between stages carries values of both halves, so each has its own coordinate."""
        kind, coordinates = tensor_type(node), {**self.coordinates, HALF: info(node).half or 0}
        return self._type(info(node).layout.local_shape(kind.shape, self.mesh, coordinates), kind.dtype)

    def add(self, kind: Any, target: Callable[..., Any], args: Any, kwargs: Any = None) -> fx.Node:
        return call(self.graph, target, args, self.node_info.but(type=kind), kwargs)

    def varying(self, axes: Axes, function: Callable[[Coordinates], Sequence[int]]) -> list[Any]:
        """The numbers that `function` gives at this rank, for each microbatch of the node."""
        microbatches = self.microbatches if MICROBATCH in axes else self.microbatches[:1]
        rows = [function({**self.coordinates, MICROBATCH: microbatch}) for microbatch in microbatches]
        return [PerMicrobatch.of(microbatches, column) for column in zip(*rows, strict=True)]

    def _make(self, node: fx.Node) -> fx.Node | None:
        if node.op == "placeholder":
            return set_info(self.graph.placeholder(node.name), self.node_info.but(type=self._own_type(node)))
        if node.target is collectives.start:
            self.node_info = self.node_info.but(exchange=self._exchange(node))
            return self.add(None, collectives.start, self.local(node.args))
        if node.target is collectives.wait:
            return self.add(
                tuple(map(self._own_type, _results(node))), collectives.wait, self.local(node.args)
            )
        if node.target is markers.shard:
            return self._shard(node)
        if node.target is markers.join:
            return self._join(node)
        if node.target is markers.contribute:
            value, kind = self.values[node.all_input_nodes[0]], self._own_type(node)
            return value if len(shape(value)) == len(kind.shape) else self._reshape(value, kind)
        if node.target is markers.collect:
            return self._collect(node)
        if self.node_info.assignment:
            return self._split_op(node, self.node_info.assignment)
        if is_getitem(node) and node.args[0] not in self.values:
            return self._neutral(self._own_type(node), self.node_info.layout.reduction)
        assert callable(node.target)
        return self.add(self._own_type(node), node.target, *self.local((node.args, node.kwargs)))

    def _split_op(self, node: fx.Node, assignment: Assignment) -> fx.Node | None:
        types = tuple(
            kind and self.shard_type(kind, assignment.result_layout(index))
            for index, kind in enumerate(result_types(node))
        )
        several = isinstance(self.node_info.type, tuple)
        if any(split.shard_size(self.mesh, self.coordinates) == 0 for _, split in assignment.factor_splits):
            # Every result is empty, or is this rank's term of a reduction. Many kernels reject such calls.
            return None if several or not types[0] else self._neutral(types[0], assignment.rule.reduction)
        site = _LocalOp(self, node, assignment, types if several else types[0])
        if assignment.rule.local:
            return assignment.rule.local(site)
        return site.same() if assignment.has_rule else site.as_traced()

    def _neutral(self, kind: TensorType, reduction: Reduction) -> fx.Node:
        return full(self.graph, _identity(reduction, kind.dtype), self.device, self.node_info.but(type=kind))

    def _shard(self, node: fx.Node) -> fx.Node:
        source, layout = node.all_input_nodes[0], self.node_info.layout
        axes = self.mesh.ordered(set(layout.axes) - set(info(source).layout.axes))
        division = GroupView(self.mesh, self.coordinates, axes).divide(
            shape(node), info(source).layout, layout
        )
        dim, inner, kind = division.dim, division.inner, self._own_type(node)
        ends = self.varying(
            axes, lambda member: [end * inner for end in division.runs[self.mesh.index(axes, member)]]
        )
        if division.outer == 1:
            return self.add(kind, aten.slice.Tensor, (self.values[source], dim, *ends))
        rows = self._unflatten(self.values[source], division, division.middle)
        start, stop = division.runs[self.mesh.index(axes, self.coordinates)]
        part = replace(kind, shape=_unflattened(kind.shape, division, stop - start))
        return self._reshape(self.add(part, aten.slice.Tensor, (rows, dim + 1, *ends)), kind)

    def _join(self, node: fx.Node) -> fx.Node:
        halves, kind = operands(node), self._own_type(node)
        group = GroupView(self.mesh, self.coordinates, (HALF,))
        division = group.divide(shape(node), self.node_info.layout, info(halves[0]).layout)
        pieces = [self.values[half] for half in halves]
        if division.outer == 1:
            return self.add(kind, aten.cat.default, (pieces, division.dim))
        lengths = (stop - start for start, stop in division.runs)
        pieces = [
            self._unflatten(piece, division, length) for piece, length in zip(pieces, lengths, strict=True)
        ]
        joined = replace(kind, shape=_unflattened(kind.shape, division, division.middle))
        return self._reshape(self.add(joined, aten.cat.default, (pieces, division.dim + 1)), kind)

    def _collect(self, node: fx.Node) -> fx.Node:
        (piece, *earlier), kind, axes = operands(node), self._own_type(node), (MICROBATCH,)
        if earlier:
            total = self.values[earlier[0]]
        else:
            options = {"dtype": kind.dtype, "device": self.device}
            total = self.add(kind, aten.empty.memory_format, (list(kind.shape),), options)
            update(total, section=section(node)._replace(microbatches=self.microbatches[:1]))
        before = info(piece).layout
        if before.partial_axes != self.node_info.layout.partial_axes:
            (started,) = self.varying(axes, lambda member: [member[MICROBATCH] > 0])
            return self.add(kind, accumulate, (total, self.values[piece], before.reduction, started))
        _, pieces = GroupView(self.mesh, self.coordinates, axes).split_sizes(
            Collective("all_gather", axes), shape(node), before, self.node_info.layout
        )
        assert pieces
        ends = self.varying(axes, lambda member: pieces.runs[member[MICROBATCH]][0])
        return self.add(kind, place, (total, self.values[piece], list(pieces.view), *ends))

    def _unflatten(self, value: fx.Node, division: Division, middle: int) -> fx.Node:
        kind = tensor_type(value)
        return self._reshape(value, replace(kind, shape=_unflattened(kind.shape, division, middle)))

    def _reshape(self, value: fx.Node, kind: TensorType) -> fx.Node:
        return self.add(kind, aten.reshape.default, (value, list(kind.shape)))

    def _exchange(self, node: fx.Node) -> Exchange:
        collective, results = collective_of(node), _results(next(iter(node.users)))
        if collective.peer is not None:
            peer = self.mesh.rank(
                {**self.coordinates, MICROBATCH: 0, HALF: 0, collective.axes[0]: collective.peer}
            )
            group = tuple(sorted((self.rank, peer)))
            kinds = [self._own_type(value) for value in operands(node) or results]
            tensor_specs = [TensorSpec(kind.shape, kind.dtype) for kind in kinds]
        elif collective.ragged:
            group, rows = self.mesh.group(collective.axes, self.rank), self._own_type(operands(node)[0])
            tensor_specs = [
                expected_tensor_spec(collective, rows.shape, self._own_type(results[0]), len(group))
            ]
        else:
            group = self.mesh.group(collective.axes, self.rank)
            group_view = GroupView(self.mesh, self.coordinates, collective.axes)
            tensor_specs = []
            for value, result in zip(operands(node), results, strict=True):
                split_sizes = group_view.split_sizes(
                    collective, shape(value), info(value).layout, info(result).layout
                )
                kind = self._own_type(result)
                tensor_specs.append(TensorSpec(kind.shape, kind.dtype, *split_sizes))
        return Exchange(collective, self.rank, group, tuple(tensor_specs), str(self.node_info.origin))


class _LocalOp:
    """What a rule's `local` function sees: the `Local` protocol."""

    def __init__(self, owner: _Localizer, node: fx.Node, assignment: Assignment, kind: Any) -> None:
        self._owner, self._assignment, self._kind = owner, assignment, kind
        self.node, self.device = node, owner.device

    def arg(self, name: str) -> Any:
        return self._owner.local(argument(self.node, name))

    def operand_shape(self, index: int) -> Shape:
        return shape(self._owner.values[operands(self.node)[index]])

    def result_shape(self, index: int = 0) -> Shape:
        kind: TensorType = self._kind[index] if isinstance(self._kind, tuple) else self._kind
        return kind.shape

    def is_split(self, factor: str) -> bool:
        return bool(splits_of(self._assignment.factor_splits, factor))

    def member(self, axes: Axes) -> int:
        return self._owner.mesh.index(axes, self._owner.coordinates)

    def positions(self, factor: str) -> fx.Node:
        owner, size = self._owner, self._assignment.rule.sizes.get(factor, 1)
        layout = Layout.along(0, splits_of(self._assignment.factor_splits, factor))
        options = {"dtype": torch.int64, "device": self.device}
        lengths = [stop - start for start, stop in layout.ranges(0, size, owner.mesh, owner.coordinates)]
        ends = owner.varying(layout.axes, lambda member: sum(layout.ranges(0, size, owner.mesh, member), ()))
        runs = [
            owner.add(TensorType((length,), torch.int64), aten.arange.start, (start, stop), options)
            for length, start, stop in zip(lengths, ends[::2], ends[1::2], strict=True)
        ]
        kind = owner.shard_type(TensorType((size,), torch.int64), layout)
        return runs[0] if len(runs) == 1 else owner.add(kind, aten.cat.default, (runs,))

    def same(self, /, **changed: Any) -> fx.Node:
        args, kwargs = list(self._owner.local(self.node.args)), dict(self._owner.local(self.node.kwargs))
        names = argument_names(self.node.target)
        for name, value in changed.items():
            if names.index(name) < len(args):
                args[names.index(name)] = value
            else:
                kwargs[name] = value
        return self.call(self.node.target, *args, **kwargs)  # type: ignore[arg-type]

    def call(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        return self._owner.add(self._kind, target, args, kwargs)

    def prepare(self, kind: TensorType, target: Callable[..., Any], *args: Any) -> fx.Node:
        return self._owner.add(kind, target, args)

    def as_traced(self) -> fx.Node:
        """Call an op that has no rule, with the strides that it was traced with."""

        def restore(value: fx.Node) -> fx.Node:
            kind, local = tensor_type(value), self._owner.values[value]
            if not kind.stride or 0 in kind.stride:
                return local
            return self.prepare(kind, with_strides, local, kind.stride)

        return copy_call(self._owner.graph, self.node, restore, self._owner.node_info.but(type=self._kind))


def _results(wait: fx.Node) -> list[fx.Node]:
    return sorted(wait.users, key=lambda result: result.args[1])  # type: ignore[arg-type, return-value]


def _unflattened(sizes: Shape, division: Division, middle: int) -> Shape:
    return (*sizes[: division.dim], division.outer, middle * division.inner, *sizes[division.dim + 1 :])


def _identity(reduction: Reduction, dtype: torch.dtype) -> float | bool:
    if reduction == "sum":
        return 0
    if dtype == torch.bool:
        return reduction == "min"
    if dtype.is_floating_point:
        return math.inf if reduction == "min" else -math.inf
    return torch.iinfo(dtype).max if reduction == "min" else torch.iinfo(dtype).min
