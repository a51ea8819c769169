"""Write the spec onto the graph.

Leaves the stored layout on every parameter and constraint, and one `emit` node for each output with the
layout that it must leave in. Inputs stay replicated, as the caller passes them, unless `local_inputs` has
split their rows; the layout that the spec asks for is a wish, from which propagation starts.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch import fx

import shardfx.compiler.ops  # noqa: F401  (defines torch.ops.shardfx)
from shardfx.compiler.ir import markers
from shardfx.compiler.ir.graph import Port, body, call, info, outputs, placeholders, shape, update
from shardfx.compiler.ir.layout import REPLICATED, Layout
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ir.program import Storage
from shardfx.compiler.ir.queries import is_constraint, port_of
from shardfx.passes.sharding.plan_batch import Batch


@dataclass(frozen=True)
class StartLayouts:
    """The layouts that propagation starts from."""

    inputs: Mapping[fx.Node, Layout]
    params: Mapping[str, Layout]


def add_emits(graph: fx.Graph, ports: Sequence[Port]) -> None:
    output = graph.output_node()
    with graph.inserting_before(output):
        emits = [
            call(graph, markers.emit, (value,), info(value).beside(info(value).type, port=port))
            for port, value in zip(ports, outputs(graph), strict=True)
        ]
    output.args = (tuple(emits),)


def annotate(
    graph: fx.Graph,
    mesh: Mesh,
    storage: Mapping[str, Storage],
    constraints: Sequence[tuple[Axes, ...]],
    batch: Batch,
) -> None:
    for node in placeholders(graph) + outputs(graph):
        port = port_of(node)
        if port.kind in ("param", "grad"):
            update(node, layout=storage[port.name].layout(mesh))
        elif port.kind in ("input", "input_grad"):
            update(node, layout=batch.held(port.name, mesh))
    for node in filter(is_constraint, body(graph)):
        site = node.args[1]
        assert isinstance(site, int)
        update(node, layout=Layout.chunked(mesh, batch.within_shard(constraints[site]), shape(node)))


def start_layouts(
    graph: fx.Graph,
    mesh: Mesh,
    storage: Mapping[str, Storage],
    batch: Batch,
    result_grads: Mapping[fx.Node, Layout],
    experts: Collection[str] = (),
) -> StartLayouts:
    """Return the layouts of inputs and parameters that propagation starts from.

    In the per-rank view, only `experts` stay split over data axes, and tokens are sent to them.
    """
    inputs = dict(result_grads)
    for node in placeholders(graph) + body(graph):
        port = info(node).port
        if port and port.kind == "input":
            sliced = node.op == "placeholder" and not batch.exact and port.name in batch.batched
            inputs[node] = REPLICATED if sliced else batch.wished(port.name, shape(node), mesh)
    params = {}
    for name, stored in storage.items():
        # `fsdp` is only about storage.
        dims = [tuple(axis for axis in axes if axis not in stored.fsdp_axes) for axes in stored.dims]
        params[name] = Layout.chunked(
            mesh, dims if name in experts else batch.within_shard(dims), stored.shape
        )
    return StartLayouts(inputs, params)
