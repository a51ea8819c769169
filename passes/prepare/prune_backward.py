"""Remove the part of backward that follows only from results which the loss does not use.

Where the loss is outside the trace, one backward is traced from the gradients of all results. Which of them
the loss uses is known only later, when the model may be in another state, so the graph is pruned and not
traced again. Backward is linear in those gradients, so what follows only from unused ones is zero.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import fx

from shardfx.compiler.ir.build import full
from shardfx.compiler.ir.graph import (
    Port,
    TensorType,
    body,
    info,
    outputs,
    placeholders,
    remove_dead,
    shape,
    tensor_type,
)
from shardfx.compiler.ir.queries import same_type
from shardfx.compiler.ir.trace import Trace

aten = torch.ops.aten


def differentiable(trace: Trace) -> dict[int, TensorType]:
    """The results whose gradients enter the graph, by number."""
    return {number: tensor_type(node) for node, number in _seeds(trace.graph).items()}


def likely_used(trace: Trace, last_used: Collection[int] = ()) -> frozenset[int]:
    """A guess at the results that the loss will use: the same as last time, or else the first."""
    known = differentiable(trace)
    return frozenset(known.keys() & last_used or sorted(known)[:1])


def prune(graph: fx.Graph, ports: Sequence[Port], used: Collection[int], device: torch.device) -> list[Port]:
    """Keep the backward of the results `used`, and return the ports of the outputs that remain."""
    seeds = _seeds(graph)
    zero = {node for node, number in seeds.items() if number not in used}
    live = seeds.keys() - zero
    for node in body(graph):
        inputs = node.all_input_nodes
        others = [value for value in inputs if value not in zero]
        if not live.isdisjoint(inputs):
            live.add(node)
        if len(others) == len(inputs):
            continue
        if others and node.target is aten.add.Tensor and not node.kwargs and same_type(node, others[0]):
            node.replace_all_uses_with(others[0])
        elif node not in live:
            zero.add(node)
        else:
            for value in (value for value in inputs if value in zero):
                kind = TensorType(shape(value), tensor_type(value).dtype)
                with graph.inserting_before(node):
                    node.replace_input_with(value, full(graph, 0, device, info(node).but(type=kind)))
    kept = {port: node for port, node in zip(ports, outputs(graph), strict=True) if node not in zero}
    graph.output_node().args = (tuple(kept.values()),)
    remove_dead(graph)
    for node in seeds:
        if node in zero:
            graph.erase_node(node)
    return list(kept)


def _seeds(graph: fx.Graph) -> dict[fx.Node, int]:
    ports = ((node, info(node).port) for node in placeholders(graph))
    return {node: int(port.name) for node, port in ports if port and port.kind == "result_grad"}
