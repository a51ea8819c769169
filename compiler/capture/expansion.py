"""Trace a decomposition of one node, for the passes to inline."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx

from shardfx.compiler.capture.functionalize import finish
from shardfx.compiler.capture.interrupts import deferring_interrupts
from shardfx.compiler.capture.recorder import Recorder
from shardfx.compiler.capture.symbolic import Symbols
from shardfx.compiler.ir.graph import Origin, operands, result_types, tensor_type
from shardfx.compiler.ir.sizes import guards_of

_GRAPHS: dict[Hashable, fx.Graph | None] = {}
_MOST_GRAPHS = 4096


def expand(
    function: Callable[..., Any], node: fx.Node, device: torch.device | None = None
) -> fx.Graph | None:
    """Trace `function` on the node's arguments. Return the graph, or None if it returns NotImplemented.

    The graph has one placeholder for each of the node's operands, and one output (None where the node
    has none) for each of its results. Tensors that it creates are on `device`, by default the node's or
    the CPU. It is shared between callers, who must not change it.
    """
    named: Any = node.kwargs.get("device")
    device = device or named or torch.device("cpu")
    arguments = _arguments(node, tensor_type)
    guards = guards_of(arguments)  # sizes of different compiles may read alike
    key = (function, device, repr(arguments), guards)
    if key not in _GRAPHS:
        if len(_GRAPHS) >= _MOST_GRAPHS:
            _GRAPHS.clear()
        _GRAPHS[key] = _trace(function, node, device, Symbols() if guards else None)
    return _GRAPHS[key]


def _arguments(node: fx.Node, replace: Callable[[fx.Node], Any]) -> Any:
    return fx.map_arg((node.args, node.kwargs), replace)


@deferring_interrupts()
def _trace(
    function: Callable[..., Any], node: fx.Node, device: torch.device, symbols: Symbols | None
) -> fx.Graph | None:
    recorder = Recorder(lambda op, tensors: Origin(op=op), device, symbols)
    fakes = iter([recorder.placeholder(tensor_type(operand), None) for operand in operands(node)])
    args, kwargs = _arguments(node, lambda _: next(fakes))
    args, kwargs = symbols.to_torch((args, dict(kwargs))) if symbols else (args, kwargs)
    no_autocast = torch.autocast(recorder.fake_device.type, enabled=False)
    with torch.inference_mode(False), torch.no_grad(), no_autocast, recorder.active():
        result = function(*args, **kwargs)
    if result is NotImplemented:
        return None
    assert not recorder.constants, f"{function} makes a tensor from data; use torch.full or torch.arange"
    values = list(result) if isinstance(result, list | tuple) else [result]
    assert len(values) == len(result_types(node)), f"{function} does not give the results of {node.target}"
    graph = finish(recorder, [recorder.node(value) for value in values if value is not None])
    output = graph.output_node()
    nodes = iter(output.args[0])  # type: ignore[arg-type]
    output.args = (tuple(None if value is None else next(nodes) for value in values),)
    return graph
