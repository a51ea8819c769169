"""Replace reshards with collectives.

Leaves no `reshard` nodes, only single steps: `communicate`, `shard` and `collect`.

    reshard(g, (_, _) sum over rep, dp -> (dp, _))   =>   all_reduce(reduce_scatter(g, dp), rep)
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.build import cast, replace_node
from shardfx.compiler.ir.collectives import Collective, Role
from shardfx.compiler.ir.graph import body, call, info, tensor_type
from shardfx.compiler.ir.layout import Layout, Reduction
from shardfx.compiler.ir.mesh import MICROBATCH, Axes, Mesh
from shardfx.compiler.ir.queries import REARRANGEMENTS, leads_out, parameter_behind
from shardfx.compiler.ir.sort_keys import from_sort_key, key_dtype, to_sort_key
from shardfx.passes.sharding.plan_reshard import ReshardStep, plan_reshard

aten = torch.ops.aten
_REDUCTIONS = ("all_reduce", "reduce_scatter")


@dataclass(frozen=True)
class Lowering:
    mesh: Mesh
    scatter_early: bool = False  # reduce-scatter each microbatch's gradients, so that only shards accumulate
    reduce_dtype: torch.dtype | None = None
    data_axes: Axes = ()  # in the per-rank view


def lower(graph: fx.Graph, lowering: Lowering) -> None:
    for node in body(graph):
        if node.target is markers.reshard:
            lower_reshard(node, lowering)


def lower_reshard(node: fx.Node, lowering: Lowering) -> fx.Node:
    """Replace one reshard with its steps, and return the last."""
    with node.graph.inserting_before(node):
        last = _steps(node, lowering)
    replace_node(node, last)
    return last


def _steps(node: fx.Node, lowering: Lowering) -> fx.Node:
    value, role, params = node.all_input_nodes[0], info(node).role, _params(node)
    dtype, reduce_dtype = tensor_type(node).dtype, lowering.reduce_dtype
    if info(value).layout.reduction == "logsumexp":
        value = _logsumexp(value, lowering.mesh, node)
    if role != "gradient":
        reduce_dtype = None if leads_out(node) else _dtype_of_terms(value)
    reduction = info(value).layout.reduction
    as_keys = reduction in ("max", "min") and dtype.is_floating_point
    if as_keys:
        dtype = key_dtype(dtype)
        value = _convert(value, dtype, node, to_sort_key, reduction == "max")
    for step in _plan(info(value).layout, info(node).layout, role, lowering):
        sums_floats = step.kind in _REDUCTIONS and dtype.is_floating_point
        value = _cast(value, reduce_dtype if sums_floats and reduce_dtype else dtype, node)
        node_info = info(node).but(type=tensor_type(value), layout=step.layout)
        if step.kind == "shard" or step.kind == "collect":
            value = call(node.graph, getattr(markers, step.kind), (value,), node_info)
            continue
        collective = Collective(step.kind, step.axes, role=role, params=params)
        if step.kind in _REDUCTIONS:
            collective = replace(collective, reduction=reduction if reduction != "logsumexp" else "sum")
        if step.kind in _REDUCTIONS and role == "gradient" and lowering.data_axes:
            divisor = lowering.mesh.size(*(axis for axis in step.axes if axis in lowering.data_axes))
            unreduced = tuple(axis for axis in step.layout.partial_axes if axis != MICROBATCH)
            collective = replace(collective, divisor=divisor, unreduced=unreduced)
        value = call(node.graph, markers.communicate, (value,), node_info.but(collective=collective))
    dtype = tensor_type(node).dtype
    return _convert(value, dtype, node, from_sort_key, dtype) if as_keys else _cast(value, dtype, node)


def _plan(source: Layout, target: Layout, role: Role, lowering: Lowering) -> list[ReshardStep]:
    """In the per-rank view, data shards exchange weights first and gradients last, in their stored layout.

    A shard that does not use a parameter can then take part without knowing how the others compute with it.
    """
    stored, used = (source, target) if role == "weight" else (target, source)
    only_stored = set(lowering.data_axes).intersection(stored.axes).difference(used.split_axes)
    layouts = [source, target]
    if (only_stored and role == "weight") or (lowering.data_axes and role == "gradient"):
        dims = {dim for dim, split in stored.splits if not only_stored.isdisjoint(split.axes)}
        gathered = Layout.of(entry for entry in stored.splits if entry[0] not in dims)
        layouts.insert(1, Layout.of(gathered.splits, set(source.partial_axes) - set(gathered.axes)))
    early = lowering.scatter_early and role == "gradient"
    return [
        step for ends in itertools.pairwise(layouts) for step in plan_reshard(lowering.mesh, *ends, early)
    ]


def _dtype_of_terms(value: fx.Node) -> torch.dtype:
    """The dtype in which a partial sum's terms were made, which a rank may have widened to add its own."""
    assignment = info(value).assignment
    carried = assignment.carried if assignment else ()
    if not carried or value.target not in (*REARRANGEMENTS, aten.add.Tensor, aten._to_copy.default):
        return tensor_type(value).dtype
    term_dtype = functools.reduce(torch.promote_types, map(_dtype_of_terms, value.all_input_nodes))
    return min(tensor_type(value).dtype, term_dtype, key=lambda dtype: dtype.itemsize)


def _logsumexp(parts: fx.Node, mesh: Mesh, near: fx.Node) -> fx.Node:
    """top + log(sum(exp(parts - top))), where `top` is the greatest part."""
    unreduced, finished = info(parts).layout, Layout.of(info(parts).layout.splits)

    def add(layout: Layout, target: Any, *args: Any, **fields: Any) -> fx.Node:
        return call(near.graph, target, args, info(near).beside(tensor_type(parts), layout=layout, **fields))

    def all_reduce(value: fx.Node, reduction: Reduction) -> fx.Node:
        collective = Collective("all_reduce", mesh.ordered(unreduced.partial_axes), reduction)
        return add(finished, markers.communicate, value, collective=collective)

    top = add(finished, aten.nan_to_num.default, all_reduce(parts, "max"), math.nan, 0.0, 0.0)
    terms = add(
        replace(unreduced, reduction="sum"), aten.exp.default, add(unreduced, aten.sub.Tensor, parts, top)
    )
    return add(finished, aten.add.Tensor, add(finished, aten.log.default, all_reduce(terms, "sum")), top)


def _cast(value: fx.Node, dtype: torch.dtype, near: fx.Node) -> fx.Node:
    return cast(value, dtype, info(near).but(layout=info(value).layout))


def _convert(value: fx.Node, dtype: torch.dtype, near: fx.Node, op: Any, *args: Any) -> fx.Node:
    """Add an elementwise call that changes the dtype and keeps the layout."""
    node_info = info(near).but(type=replace(tensor_type(value), dtype=dtype), layout=info(value).layout)
    return call(value.graph, op, (value, *args), node_info)


def _params(reshard: fx.Node) -> tuple[str, ...]:
    """The parameters whose values or gradients a reshard moves."""
    if info(reshard).role == "gradient":
        return tuple(port.name for user in reshard.users if (port := info(user).port))
    name = parameter_behind(reshard.all_input_nodes[0])
    return (name,) if name else ()
