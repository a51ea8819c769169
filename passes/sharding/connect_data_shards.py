"""In the per-rank view, add the communication between data shards, which propagation has not seen.

Needs a resharded graph. A gradient is one shard's term of a mean over the data axes. The model's own
collectives become reshards too.

    emit(g)   =>   emit(reshard(contribute(g), (_, _) sum over dp -> (dp, _)))
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.graph import argument, body, call, info, outputs, remove_dead, shape, tensor_type
from shardfx.compiler.ir.layout import Layout
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ir.rule import Assignment
from shardfx.compiler.ops.collectives import ALL_GATHER, ALL_REDUCE


def connect_data_shards(graph: fx.Graph, mesh: Mesh, data_axes: Axes, averages: bool) -> None:
    for node in body(graph):
        if node.target in (ALL_REDUCE, ALL_GATHER):
            _lower_collective(node, mesh)
    for emit in outputs(graph):
        port = info(emit).port
        if averages and port and port.kind == "grad":
            _average_gradient(emit, mesh, data_axes)
    remove_dead(graph)


def _lower_collective(node: fx.Node, mesh: Mesh) -> None:
    layout, axes = info(node).layout, tuple(argument(node, "axes"))
    if node.target is ALL_REDUCE:
        own = Layout.of(layout.splits, axes, argument(node, "reduction"))
    else:
        own = Layout.of([*layout.splits, *Layout.chunked(mesh, [axes], shape(node)).splits])
    with node.graph.inserting_before(node):
        part = _add(node, markers.contribute, node.all_input_nodes[0], layout=own)
        node.replace_all_uses_with(_add(node, markers.reshard, part, layout=layout))


def _average_gradient(emit: fx.Node, mesh: Mesh, data_axes: Axes) -> None:
    value = emit.all_input_nodes[0]
    while value.target is markers.reshard:
        value = value.all_input_nodes[0]
    layout, near = info(value).layout, emit if value.op == "placeholder" else value
    # The gradient of experts that are split over a data axis has all of that axis's tokens already.
    summed = [axis for axis in data_axes if axis in layout.split_axes]
    partial_axes = [*layout.partial_axes, *(axis for axis in data_axes if axis not in summed)]
    with emit.graph.inserting_before(outputs(emit.graph)[0] if near is emit else value.next):
        if summed:
            scale, assignment = 1 / mesh.size(*summed), Assignment.elementwise(shape(value), layout)
            value = _add(near, torch.ops.aten.mul.Tensor, value, scale, layout=layout, assignment=assignment)
        term = _add(near, markers.contribute, value, layout=Layout.of(layout.splits, partial_axes))
        emit.args = (_add(near, markers.reshard, term, layout=info(emit).layout, role="gradient"),)


def _add(near: fx.Node, target: Any, *args: Any, **fields: Any) -> fx.Node:
    return call(near.graph, target, args, info(near).beside(tensor_type(near), **fields))
