"""Rewrite a recorded graph so that no op writes to a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from shardfx.compiler.capture.recorder import Recorder
from shardfx.compiler.ir.graph import Origin, body, info, placeholders, remove_dead, tensor_type

aten = torch.ops.aten


def finish(recorder: Recorder, results: Sequence[fx.Node]) -> fx.Graph:
    """Return a functional graph that outputs the last values of `results`, with forward nodes first."""
    if recorder.writes:
        graph, results = _functionalize(recorder, results)
    else:
        graph = recorder.graph
    graph.output(tuple(results))
    remove_dead(graph)
    _resolve_flags(graph, recorder.device)
    if recorder.symbols:
        recorder.symbols.finish(graph)
    if backward := next((node for node in body(graph) if info(node).origin.phase == "backward"), None):
        nodes = body(graph)
        for node in nodes[nodes.index(backward) :]:
            if info(node).origin.phase == "forward":
                backward.prepend(node)
    return graph


def _resolve_flags(graph: fx.Graph, device: torch.device) -> None:
    """Compute conjugates and negations that torch only flags. A message between ranks would lose the flag."""
    for node in body(graph):
        if node.target is aten._neg_view.default:
            node.target = aten.neg.default
        elif node.target is aten._conj.default and isinstance(number := node.args[0], complex):
            node.target, node.args = aten.full.default, ([], number.conjugate())
            node.kwargs = {"dtype": tensor_type(node).dtype, "device": device}
        elif node.target is aten._conj.default:
            node.target = aten.conj_physical.default


def _functionalize(source: Recorder, results: Sequence[fx.Node]) -> tuple[fx.Graph, list[fx.Node]]:
    """Record the graph again while it runs under `torch.func.functionalize`."""
    current: Origin | None = None

    def locate(op: str, operands: Sequence[Tensor]) -> Origin:
        # After the last node, writes to views are carried to their bases.
        neighbours = (info(target.node(operand)).origin for operand in operands)
        origin = current or max(neighbours, key=lambda origin: (origin.phase == "backward", origin.position))
        return replace(origin, op=op)

    def run(*inputs: Tensor) -> list[Tensor]:
        nonlocal current
        values: dict[fx.Node, Any] = dict(zip(placeholders(source.graph), inputs, strict=True))
        for node in body(source.graph):
            assert callable(node.target)
            current = info(node).origin
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if kwargs.get("device") is not None:
                kwargs = {**kwargs, "device": target.fake_device}
            values[node] = node.target(*args, **kwargs)
        current = None
        return [values[node] for node in results]

    target = Recorder(locate, source.device, source.symbols)
    inputs = [target.placeholder(tensor_type(node), info(node).port) for node in placeholders(source.graph)]
    with target.active(), torch.no_grad(), torch.autocast(target.fake_device.type, enabled=False):
        values = torch.func.functionalize(run)(*inputs)
    # The only writes left copy new values back to the inputs, and nothing uses them.
    return target.graph, [target.node(value) for value in values]
