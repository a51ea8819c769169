"""Replace ops by their expansions, where a split cannot get through the fused form.

addmm(bias, x, w), split along the contraction   =>   mm(x, w) + bias
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler import capture
from shardfx.compiler.ir.graph import (
    body,
    call,
    info,
    is_getitem,
    operands,
    outputs,
    placeholders,
    result_types,
    tensor_type,
)
from shardfx.compiler.rules import expansion_for, rule_for
from shardfx.passes.prepare.simplify import simplify


def expand(graph: fx.Graph, nodes: Iterable[fx.Node], device: torch.device) -> bool:
    """Expand those of `nodes` that can be, and say whether any could."""
    changed = False
    for node in nodes:
        function = expansion_for(node)
        pieces = function and capture.expand(function, node, device)
        if pieces:
            _inline(node, pieces)
            changed = True
    if changed:
        simplify(graph, device)
    return changed


def decompose_unruled(graph: fx.Graph, device: torch.device) -> None:
    """Expand the ops that have no rule at all, until none that is left can be."""
    seen: set[fx.Node] = set()
    while True:
        fresh = [node for node in body(graph) if node not in seen and hasattr(node.target, "_schema")]
        seen.update(fresh)
        if not expand(graph, [node for node in fresh if expansion_for(node) and not rule_for(node)], device):
            return


def _inline(node: fx.Node, pieces: fx.Graph) -> None:
    graph = node.graph
    values = dict(zip(placeholders(pieces), operands(node), strict=True))
    with graph.inserting_before(node):
        for piece in body(pieces):
            args, kwargs = fx.map_arg((piece.args, piece.kwargs), values.__getitem__)
            node_info = info(node).but(type=info(piece).type)
            values[piece] = call(graph, piece.target, args, node_info, kwargs)  # type: ignore[arg-type]
        results = outputs(pieces)
        # Which dtype a norm's statistics have depends on the device, which an expansion may not know.
        for piece, kind in zip(results, result_types(node), strict=True):
            if piece and kind and tensor_type(piece).dtype != kind.dtype:
                node_info = info(node).but(type=replace(tensor_type(piece), dtype=kind.dtype))
                values[piece] = call(
                    graph, torch.ops.aten._to_copy.default, (values[piece],), node_info, {"dtype": kind.dtype}
                )
    if isinstance(info(node).type, tuple):
        for pick in filter(is_getitem, list(node.users)):
            pick.replace_all_uses_with(values[results[pick.args[1]]])  # type: ignore[index]
            graph.erase_node(pick)
    else:
        node.replace_all_uses_with(values[results[0]])
    graph.erase_node(node)
