"""Compute once, on the rank's device, what depends on no input: positions and index tables.

Small values become constants of the program.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.edit import ancestors
from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.ir.graph import (
    Port,
    TensorType,
    body,
    info,
    remove_dead,
    result_types,
    set_info,
)
from shardfx.compiler.ir.queries import varies_by_microbatch
from shardfx.compiler.ir.sizes import varies

# Every cached step keeps its constants for good.
_VALUE_LIMIT_BYTES = 2**20
_TOTAL_LIMIT_BYTES = 8 * 2**20


def fold(graph: fx.Graph, device: torch.device) -> dict[str, torch.Tensor]:
    """Replace constant subgraphs with `constant` inputs, and return the values of those inputs."""
    known, wanted, room = _known(graph, device), [], _TOTAL_LIMIT_BYTES
    for node in known:
        kind = info(node).type
        is_last = any(user not in known for user in node.users) and node.all_input_nodes
        if is_last and isinstance(kind, TensorType) and kind.nbytes <= room:
            wanted.append(node)
            room -= kind.nbytes
    constants: dict[str, torch.Tensor] = {}
    for node, value in list(_evaluate(wanted)):
        port = Port("constant", f"folded {len(constants)}")
        constants[port.name] = value.clone(memory_format=torch.contiguous_format)
        with graph.inserting_before(next(iter(graph.nodes))):
            node_info = info(node).but(port=port)
            node.replace_all_uses_with(set_info(graph.placeholder("folded"), node_info))
    remove_dead(graph)
    return constants


def _known(graph: fx.Graph, device: torch.device) -> dict[fx.Node, None]:
    """The calls that give the same small value at every step, in order."""
    known: dict[fx.Node, None] = {}
    for node in body(graph):
        if not all(value in known for value in node.all_input_nodes) or varies((node.args, info(node).type)):
            continue
        pure = effect_of(node.target) in ("pure", "view") and not varies_by_microbatch(node)
        small = all(kind.nbytes <= _VALUE_LIMIT_BYTES for kind in result_types(node) if kind)
        elsewhere = getattr(node.kwargs.get("device"), "type", device.type) != device.type
        if pure and small and not elsewhere:
            known[node] = None
    return known


def _evaluate(wanted: list[fx.Node]) -> Iterator[tuple[fx.Node, torch.Tensor]]:
    """Compute and yield each wanted value in turn, freeing intermediates as a step would."""
    order, chosen = sorted(ancestors(wanted)), set(wanted)
    last_users = {value: node for node in order for value in node.all_input_nodes}
    values: dict[fx.Node, Any] = {}
    for node in order:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        assert callable(node.target)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            values[node] = node.target(*args, **kwargs)
        if node in chosen:
            yield node, values[node]
        for value in (node, *node.all_input_nodes):
            if last_users.get(value, node) is node:
                del values[value]
