"""Replace reshards with collectives.

Leaves no `reshard` nodes, only single steps: `communicate`, `shard` and `collect`.

    reshard(g, (_, _) sum over rep, dp -> (dp, _))   =>   all_reduce(reduce_scatter(g, dp), rep)
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.collectives import Collective
from shardfx.compiler.ir.graph import body, call, info, tensor_type
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.queries import parameter_behind
from shardfx.passes.sharding.plan_route import plan_route

_REDUCTIONS = ("all_reduce", "reduce_scatter")


def lower(graph: fx.Graph, mesh: Mesh, scatter_early: bool, reduce_dtype: torch.dtype | None) -> None:
    for node in body(graph):
        if node.target is markers.reshard:
            with graph.inserting_before(node):
                node.replace_all_uses_with(_steps(node, mesh, scatter_early, reduce_dtype))
            graph.erase_node(node)


def _steps(node: fx.Node, mesh: Mesh, scatter_early: bool, reduce_dtype: torch.dtype | None) -> fx.Node:
    value, role, params = node.all_input_nodes[0], info(node).role, _params(node)
    dtype = tensor_type(node).dtype
    for step in plan_route(mesh, info(value).layout, info(node).layout, scatter_early and role == "gradient"):
        narrow = reduce_dtype and role == "gradient" and step.kind in _REDUCTIONS and dtype.is_floating_point
        value = _cast(value, reduce_dtype if narrow and reduce_dtype else dtype, node)
        facts = info(node).but(type=tensor_type(value), layout=step.layout)
        if step.kind == "shard" or step.kind == "collect":
            value = call(node.graph, getattr(markers, step.kind), (value,), facts)
        else:
            collective = Collective(step.kind, step.axes, info(value).layout.reduction, role, params)
            if step.kind not in _REDUCTIONS:
                collective = replace(collective, reduction="sum")
            value = call(node.graph, markers.communicate, (value,), facts.but(collective=collective))
    return _cast(value, dtype, node)


def _cast(value: fx.Node, dtype: torch.dtype, near: fx.Node) -> fx.Node:
    if tensor_type(value).dtype == dtype:
        return value
    facts = info(near).but(type=replace(tensor_type(value), dtype=dtype), layout=info(value).layout)
    return call(value.graph, torch.ops.aten._to_copy.default, (value,), facts, {"dtype": dtype})


def _params(reshard: fx.Node) -> tuple[str, ...]:
    """The parameters whose values or gradients a reshard moves."""
    if info(reshard).role == "gradient":
        return tuple(port.name for user in reshard.users if (port := info(user).port))
    name = parameter_behind(reshard.all_input_nodes[0])
    return (name,) if name else ()
