"""Hand each rank its own rows of the results, and take their gradients back, as under DDP.

Needs a canonical graph. Leaves a layout on each result and on its gradient. A result has rows if the op rules
carry the inputs' rows to it. Nothing else in the spec has a say, so the answer is the same under all specs.

The loss is the mean of the N data shards' losses, so a result's gradient is divided by N. If the result has
no rows, each shard passes a gradient for all of it, and they are added. An input's own rows get the gradient
of their own shard's loss, which is what a model that made them will average in its turn.

    g: (dp, _)   =>   g / N             g: ()   =>   g: (dp); sum(g) / N
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import (
    TensorType,
    call,
    info,
    outputs,
    placeholders,
    shape,
    tensor_type,
    update,
)
from shardfx.compiler.ir.layout import REPLICATED, Layout, normalize_splits
from shardfx.compiler.ir.mesh import Mesh
from shardfx.passes.sharding.follow_dims import follow_rows
from shardfx.passes.sharding.plan_batch import Batch

aten = torch.ops.aten


def split_results(graph: fx.Graph, mesh: Mesh, batch: Batch) -> dict[fx.Node, Layout]:
    """Return, for each result's gradient, the layout that propagation should start from."""
    inputs, gradients = _by_name(placeholders(graph), "input"), _by_name(placeholders(graph), "result_grad")
    results = _by_name(outputs(graph), "result")
    held = follow_rows(graph, held_rows(graph, mesh, batch))
    for node in results.values():
        update(node, layout=held.get(node, REPLICATED))
    # Copies of these are made before backward, so they must not share a block with copies of gradients.
    for node in (*results.values(), *_by_name(outputs(graph), "buffer").values()):
        update(node, layer="(results)")
    wishes = {
        node: _rows_of(batch.wished(name, shape(node), mesh), batch.dim(name))
        for name, node in inputs.items()
    }
    wished = follow_rows(graph, wishes if gradients else {})
    starts = {node: wished.get(results[name], REPLICATED) for name, node in gradients.items()}
    if not batch.rows:
        return starts

    first = next(iter(batch.rows))
    axes = batch.dims[first][batch.dim(first)]
    count = mesh.size(*axes)
    for name, node in gradients.items():
        kind, users = tensor_type(node), sorted(node.users)
        update(node, layout=held.get(results[name], REPLICATED))
        if results[name] not in held:
            starts[node] = Layout.along(0, normalize_splits(mesh, axes, (1,) * count))
            update(node, type=TensorType((count, *kind.shape), kind.dtype), layout=starts[node])
        if users:
            total = (
                node if results[name] in held else _before(users[0], kind, aten.sum.dim_IntList, node, [0])
            )
            mean = _before(users[0], kind, aten.div.Tensor, total, count)
            for user in users:
                user.replace_input_with(node, mean)
    for name, emit in _by_name(outputs(graph), "input_grad").items():
        if name in batch.rows:
            value = emit.all_input_nodes[0]
            emit.args = (_before(emit, tensor_type(value), aten.mul.Tensor, value, count),)
    return starts


def held_rows(graph: fx.Graph, mesh: Mesh, batch: Batch) -> dict[fx.Node, Layout]:
    """The inputs of which each rank passes its own rows, with their layouts."""
    inputs = _by_name(placeholders(graph), "input")
    return {inputs[name]: batch.held(name, mesh) for name in batch.rows}


def _rows_of(layout: Layout, dim: int) -> Layout:
    return Layout.along(dim, layout.of_dim(dim))


def _by_name(nodes: Sequence[fx.Node], kind: str) -> dict[str, fx.Node]:
    return {port.name: node for node in nodes if (port := info(node).port) and port.kind == kind}


def _before(user: fx.Node, kind: TensorType, target: Any, *args: Any) -> fx.Node:
    """A new node of backward for `user`. The emits stay together at the end."""
    with user.graph.inserting_before(min(user, outputs(user.graph)[0])):
        return call(user.graph, target, args, info(user).beside(kind, moved_to="backward"))
