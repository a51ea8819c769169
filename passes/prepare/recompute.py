"""Compute values again in backward, in place of keeping them from forward.

Graphs are functional and random ops are hashes, so a copy updates no buffer and draws the same values. The
results of a kernel with a generator of its own are kept.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import fx

from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir import markers
from shardfx.compiler.ir.edit import ancestors, copy_for_users, descendants
from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.ir.graph import Info, body, info, is_getitem, phase, placeholders, tensor_type
from shardfx.compiler.ir.queries import parameter_behind, parameter_under
from shardfx.compiler.ops.kernels import is_repeatable

_STORED = ("param", "buffer", "constant")


def recompute_modules(graph: fx.Graph, modules: Mapping[str, bool]) -> None:
    """Keep only what enters and leaves each of `modules`, and its matmuls' results where it maps to true."""
    regions = {
        node: info(node).origin.within(modules) for node in body(graph) if node.target is not markers.emit
    }

    def escapes(node: fx.Node) -> bool:
        return any(
            user.target is markers.emit or (_is_forward(user) and regions[user] != regions[node])
            for user in node.users
        )

    def is_kept(node: fx.Node, region: str) -> bool:
        return (
            escapes(node)
            or not is_repeatable(node)
            or (modules[region] and flops(node.all_input_nodes[0] if is_getitem(node) else node) > 0)
        )

    inner = {
        node for node, region in regions.items() if region and _is_forward(node) and not is_kept(node, region)
    }
    copy_for_users(graph, inner, phase, _in_backward, lambda user, node: regions[user] == regions[node])


def recompute_weight_views(graph: fx.Graph) -> None:
    """Let backward make its own views and casts of parameters, or they would keep gathered weights alive."""
    views = {node for node in body(graph) if parameter_under(node)}
    copy_for_users(graph, views, phase, _in_backward, lambda user, node: not _is_forward(user))


def recompute_unpacked_weights(graph: fx.Graph) -> None:
    """Let backward unpack quantized weights again, so that only their packed form outlasts forward."""
    stored = {node for node in placeholders(graph) if (port := info(node).port) and port.kind in _STORED}
    packed = [node for node in stored if parameter_behind(node) and _is_packed(tensor_type(node).dtype)]
    derived: set[fx.Node] = set()  # from stored tensors alone, with no matmul
    for node in body(graph) if packed else ():
        is_cheap = (
            node.target is not markers.emit and effect_of(node.target) != "communicates" and not flops(node)
        )
        if (
            is_cheap
            and is_repeatable(node)
            and _is_forward(node)
            and all(operand in stored or operand in derived for operand in node.all_input_nodes)
        ):
            derived.add(node)
    unpacked = descendants((user for node in packed for user in node.users), derived.__contains__)
    if copyable := ancestors(unpacked, derived.__contains__):
        copy_for_users(graph, copyable, phase, _in_backward, lambda user, node: not _is_forward(user))


def _is_packed(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 or not (dtype.is_floating_point or dtype.is_complex)


def _is_forward(node: fx.Node) -> bool:
    return phase(node) == "forward"


def _in_backward(node_info: Info, user: fx.Node) -> Info:
    return node_info.but(moved_to="backward")
