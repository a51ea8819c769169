"""Under `precision params=`, cast the stored parameters to the dtype that the model was traced with.

mm(x, w: bf16)   =>   mm(x, to_bf16(w: f32))
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler.ir.build import cast
from shardfx.compiler.ir.graph import Port, info, outputs, placeholders, tensor_type, update
from shardfx.compiler.ir.queries import parameter_behind


def cast_parameters(graph: fx.Graph, ports: Sequence[Port], stored: Mapping[str, torch.dtype]) -> None:
    """Let a graph that was traced with cast parameters take the stored ones, and give gradients like them."""
    results = outputs(graph)
    for index, (port, value) in enumerate(zip(ports, results, strict=True)):
        if port.kind == "grad":
            with graph.inserting_after(value):
                results[index] = cast(value, stored[port.name], info(value).beside(None))
    graph.output_node().args = (tuple(results),)
    for node in placeholders(graph):
        name, traced, users = parameter_behind(node), tensor_type(node), sorted(node.users)
        if name and traced.dtype != stored[name]:
            update(node, type=replace(traced, dtype=stored[name]))
            if users:
                with graph.inserting_before(users[0]):
                    near = node if users[0].op == "output" else users[0]
                    seen = cast(node, traced.dtype, info(near).beside(None))
                for user in users:
                    user.replace_input_with(node, seen)
