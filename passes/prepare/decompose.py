"""Replace ops by their expansions, where a split cannot get through the fused form.

addmm(bias, x, w), split along the contraction   =>   mm(x, w) + bias
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import fx

from shardfx.compiler import capture
from shardfx.compiler.ir.build import cast, copy_call, replace_node, replace_results
from shardfx.compiler.ir.graph import (
    body,
    info,
    operands,
    outputs,
    placeholders,
    result_types,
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
            values[piece] = copy_call(graph, piece, values.__getitem__, info(node).but(type=info(piece).type))
        # Which dtype a norm's statistics have depends on the device, which an expansion may not know.
        results = {
            index: cast(values[piece], kind.dtype, info(node)) if kind else values[piece]
            for index, (piece, kind) in enumerate(zip(outputs(pieces), result_types(node), strict=True))
            if piece
        }
    if isinstance(info(node).type, tuple):
        replace_results(node, results)
        graph.erase_node(node)
    else:
        replace_node(node, results[0])
