"""Under `precision params=`, cast the stored parameters to the dtype that the model was traced with.

mm(x, w: bf16)   =>   mm(x, to_bf16(w: f32))
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler.ir.graph import Port, call, info, outputs, placeholders, tensor_type, update
from shardfx.compiler.ir.queries import parameter_behind


def cast_parameters(graph: fx.Graph, ports: Sequence[Port], stored: Mapping[str, torch.dtype]) -> None:
    """Let a graph that was traced with cast parameters take the stored ones, and give gradients like them."""

    def cast(value: fx.Node, dtype: torch.dtype, near: fx.Node) -> fx.Node:
        node_info = info(near).beside(replace(tensor_type(value), dtype=dtype))
        return call(graph, torch.ops.aten._to_copy.default, (value,), node_info, {"dtype": dtype})

    results = outputs(graph)
    for at, (port, value) in enumerate(zip(ports, results, strict=True)):
        if port.kind == "grad" and tensor_type(value).dtype != stored[port.name]:
            with graph.inserting_after(value):
                results[at] = cast(value, stored[port.name], value)
    graph.output_node().args = (tuple(results),)
    for node in placeholders(graph):
        name, kind, users = parameter_behind(node), tensor_type(node), sorted(node.users)
        if name and kind.dtype != stored[name]:
            if users:
                with graph.inserting_before(users[0]):
                    seen = cast(node, kind.dtype, node if users[0].op == "output" else users[0])
                node.replace_all_uses_with(seen, lambda user: user is not seen)  # noqa: B023
            update(node, type=replace(kind, dtype=stored[name]))
