"""Find the dim of the inputs that holds the batch's rows, which may come second or beside larger inputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import fx

from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir.graph import info, placeholders
from shardfx.compiler.ir.layout import Shape, chunk
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.queries import Dependencies
from shardfx.passes.search.plan_tensor import forward_graph
from shardfx.passes.sharding.propagate.state import PropagationState, Rules
from shardfx.passes.sharding.propagate.worklist import Worklist

_MESH = Mesh(("dp",), (2,))


class Rows(NamedTuple):
    dim: int
    size: int


def plan_rows(prepared: fx.Graph, shapes: Mapping[str, Shape], device: torch.device) -> Rows:
    """Choose the inputs' batch dim: the most common dim 0, unless another dim 0 or 1 shards more compute."""
    sizes = [Counter(dims[dim] for dims in shapes.values() if dims[dim : dim + 1] > (1,)) for dim in (0, 1)]
    if not sizes[0]:
        return Rows(0, 1)
    graph = forward_graph(prepared, device)
    state, dependencies = PropagationState(graph, _MESH, Rules()), Dependencies.of(graph)
    inputs = [
        (node, shapes[port.name])
        for node in placeholders(graph)
        if (port := info(node).port) and port.kind == "input" and port.name in shapes
    ]

    def reach(rows: Rows) -> tuple[int, bool]:
        worklist = Worklist(state, dependencies)
        for node, own in inputs:
            if own[rows.dim : rows.dim + 1] == (rows.size,):
                worklist.to_users(node, rows.dim, chunk(_MESH, _MESH.axes, rows.size)[0])
        worklist.run().undo()
        # Tokens get as far as rows, if attention's keys are gathered on the way.
        gathers = any(flops(proposal.op.node) for proposal in worklist.blocked)
        return sum(flops(op.node) for op, _, _ in worklist.taken), not gathers

    return max((Rows(dim, size) for dim in (0, 1) for size, _ in sizes[dim].most_common()), key=reach)
