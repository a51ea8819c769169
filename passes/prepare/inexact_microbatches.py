"""Join traces of a batch's pieces into one trace, for `microbatches N exact=false`.

Each piece is a batch of its own, and sees the buffers that the piece before it left. Gradients and
floating-point results are averaged, other results are added, and results with a row for each of a
piece's rows are put back together.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Sequence

import torch
from torch import fx

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.build import copy_call
from shardfx.compiler.ir.graph import (
    Port,
    TensorType,
    body,
    call,
    info,
    outputs,
    placeholders,
    set_info,
    tensor_type,
)
from shardfx.compiler.ir.queries import port_of
from shardfx.compiler.ir.trace import Trace

aten = torch.ops.aten

_MOST_NODES = 1_000_000


def join_microbatches(traces: Sequence[Trace], rows: Sequence[int], batched: Container[str]) -> fx.Graph:
    """Return one graph for the full batch. `traces[i]` takes `rows[i]` rows of the inputs `batched`."""
    inputs = ((_port(node, 0), tensor_type(node)) for node in placeholders(traces[0].graph))
    full_inputs = {
        port.name: TensorType((sum(rows), *kind.shape[1:]), kind.dtype)
        for port, kind in inputs
        if port.kind == "input" and port.name in batched
    }
    if any(
        (trace.outputs, trace.constraints) != (traces[0].outputs, traces[0].constraints) for trace in traces
    ):
        raise CompileError(
            f"The model does different things for microbatches of {max(rows)} and of {min(rows)} rows. "
            "Choose a number of microbatches that divides the batch."
        )
    if len(traces) * (size := len(traces[0].graph.nodes)) > _MOST_NODES:
        raise CompileError(
            f"With exact=false each microbatch is a copy of the model's {size:,} ops, and the limit is "
            f"{_MOST_NODES:,} in all. Use at most {max(1, _MOST_NODES // size):,} microbatches, and call "
            "forward_backward several times before a step for more."
        )
    graph = fx.Graph()
    entries: dict[Port, fx.Node] = {}
    # The gradients of the results that have rows, with their types for the whole batch.
    joined = {
        Port("result_grad", port.name): kind
        for port, *values in zip(traces[0].outputs, *(outputs(trace.graph) for trace in traces), strict=True)
        if port.kind == "result" and (kind := _joined_type(values, rows))
    }
    for piece, trace in enumerate(traces):
        for node in placeholders(trace.graph):
            port = _port(node, piece)
            if port not in entries:
                kind = full_inputs.get(port.name) if port.kind == "input" else joined.get(port)
                node_info = info(node).but(port=port, type=kind or info(node).type)
                entries[port] = set_info(graph.placeholder(node.name), node_info)

    leaving: dict[Port, list[fx.Node]] = defaultdict(list)
    for piece, trace in enumerate(traces):
        values, own_rows = {}, (0, sum(rows[:piece]), sum(rows[: piece + 1]))
        for node in placeholders(trace.graph):
            port, node_info = _port(node, piece), info(node).but(microbatch=piece)
            value = values[node] = leaving[port][-1] if port in leaving else entries[port]
            if port.kind == "input" and port.name in full_inputs:
                values[node] = call(graph, aten.slice.Tensor, (value, *own_rows), node_info)
            elif port in joined:
                node_info = node_info.but(port=None, moved_to="backward")
                part = call(graph, aten.slice.Tensor, (value, *own_rows), node_info)
                # Gradients are averaged over the pieces, and the rows of a result are not.
                values[node] = call(graph, aten.mul.Tensor, (part, len(rows)), node_info)
            elif port.kind == "key":
                site_key = torch.ops.shardfx.site_key.default
                values[node] = call(graph, site_key, (value, piece), node_info.but(port=None))
        for node in body(trace.graph):
            values[node] = copy_call(graph, node, values.__getitem__, info(node).but(microbatch=piece))
        for port, node in zip(trace.outputs, outputs(trace.graph), strict=True):
            leaving[port].append(values[node])
    graph.output(tuple(_combine(port, leaving[port], rows, full_inputs) for port in traces[0].outputs))
    return graph


def joined_constants(traces: Sequence[Trace]) -> dict[str, torch.Tensor]:
    """The values of the joined graph's constant ports."""
    return {
        f"{piece}.{name}": value
        for piece, trace in enumerate(traces)
        for name, value in trace.constants.items()
    }


def _port(node: fx.Node, piece: int) -> Port:
    port = port_of(node)
    return Port("constant", f"{piece}.{port.name}") if port.kind == "constant" else port


def _joined_type(values: Sequence[fx.Node], rows: Sequence[int]) -> TensorType | None:
    kinds = [tensor_type(value) for value in values]
    has_rows = [kind.shape[:1] for kind in kinds] == [(count,) for count in rows]
    return TensorType((sum(rows), *kinds[0].shape[1:]), kinds[0].dtype) if has_rows else None


def _combine(port: Port, values: list[fx.Node], rows: Sequence[int], full_inputs: Container[str]) -> fx.Node:
    graph, kinds = values[0].graph, [tensor_type(value) for value in values]
    node_info = info(values[-1]).but(port=None, microbatch=len(values) - 1)
    if port.kind == "buffer":
        return values[-1]
    is_cut = port.kind == "input_grad" and port.name in full_inputs
    if (port.kind == "result" or is_cut) and (joined := _joined_type(values, rows)):
        total = call(graph, aten.cat.default, (values,), node_info.but(type=joined))
        return call(graph, aten.div.Tensor, (total, len(values)), info(total)) if is_cut else total
    if any(kind.shape != kinds[0].shape for kind in kinds):
        raise CompileError(
            f"The result of {node_info.origin} has another shape for each microbatch, so it cannot be "
            "averaged. Return it with its rows in dim 0, or choose a number of microbatches that divides "
            "the batch."
        )
    total = values[0]
    for piece, value in enumerate(values[1:], 1):
        with graph.inserting_after(max(value, total)):
            total = call(graph, aten.add.Tensor, (total, value), node_info.but(microbatch=piece))
    if not (kinds[0].dtype.is_floating_point or kinds[0].dtype.is_complex):
        return total
    with graph.inserting_after(total):
        return call(graph, aten.div.Tensor, (total, len(values)), node_info)
