"""Compute a layer's weight gradients while its activations' gradients are communicated.

Needs a scheduled graph. Autograd gives a layer's weight gradient before its input gradient, so backward would
stand still in every collective of tensor parallelism. Products move only within their layer, so their
operands live little longer.

    dw = mm(...); dx = mm(...); all_reduce(dx)   =>   dx = mm(...); all_reduce(dx); dw = mm(...)
"""

from __future__ import annotations

from torch import fx

from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir import markers
from shardfx.compiler.ir.edit import sink_past
from shardfx.compiler.ir.graph import body, info, phase, section
from shardfx.compiler.ir.schedule import Section


def overlap(graph: fx.Graph) -> None:
    unhurried = _unhurried(graph)
    products: list[fx.Node] = []
    for node in body(graph):
        if node in unhurried and flops(node):
            products = [*products, node] if products and _place(node) == _place(products[0]) else [node]
        elif node.target is markers.communicate and carries_activations(node):
            # Each half has a collective of its own.
            own = [
                it for it in products if info(node).half is None or info(it).half in (None, info(node).half)
            ]
            if own and _place(own[0]) == _place(node):
                sink_past(own, node)
            products = [it for it in products if it not in own]


def _unhurried(graph: fx.Graph) -> set[fx.Node]:
    """The nodes of backward that no communication of activations depends on."""
    found = {graph.output_node()}
    for node in reversed(body(graph)):
        if phase(node) == "backward" and found.issuperset(node.users) and not carries_activations(node):
            found.add(node)
    return found


def carries_activations(node: fx.Node) -> bool:
    collective = info(node).collective
    return collective is not None and collective.role == "activation"


def _place(node: fx.Node) -> tuple[Section, str]:
    return section(node), info(node).layer
