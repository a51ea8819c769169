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
from shardfx.compiler.ir.edit import ancestors, sink_past
from shardfx.compiler.ir.graph import body, info, phase, section
from shardfx.compiler.ir.queries import collective_of
from shardfx.compiler.ir.schedule import Section

_DELAYED_LAYERS = 2  # whose operands stay alive until the end of backward


def overlap(graph: fx.Graph) -> None:
    movable = _off_the_critical_path(graph)
    products: list[fx.Node] = []
    for node in body(graph):
        if node in movable and flops(node):
            products = [*products, node] if products and _place(node) == _place(products[0]) else [node]
        elif node.target is markers.communicate and carries_activations(node):
            # Each half has a collective of its own.
            half = info(node).half
            own = [product for product in products if half is None or info(product).half in (None, half)]
            if own and _place(own[0]) == _place(node):
                sink_past(own, node)
            products = [product for product in products if product not in own]


def hide_last_reductions(graph: fx.Graph) -> None:
    """Compute the last layers' gradients that no rank shares, such as experts', after all others are sent.

    Nothing else is left to hide the first layer's and the embedding's reductions.
    """
    transfers = [node for node in body(graph) if info(node).collective]
    last = max((node for node in transfers if node.target is markers.communicate), default=None)
    if last is None or collective_of(last).role != "gradient":
        return
    sent, task = ancestors(transfers), section(last).task
    backward = (node for node in body(graph) if phase(node) == "backward" and section(node).task == task)
    products = [node for node in backward if node not in sent and flops(node)]
    layers = list(dict.fromkeys(info(node).layer for node in reversed(products)))[:_DELAYED_LAYERS]
    sink_past([node for node in products if info(node).layer in layers], last)


def _off_the_critical_path(graph: fx.Graph) -> set[fx.Node]:
    """Return the nodes of backward that no communication of activations depends on."""
    nodes = {graph.output_node()}
    for node in reversed(body(graph)):
        if phase(node) == "backward" and nodes.issuperset(node.users) and not carries_activations(node):
            nodes.add(node)
    return nodes


def carries_activations(node: fx.Node) -> bool:
    collective = info(node).collective
    return collective is not None and collective.role == "activation"


def _place(node: fx.Node) -> tuple[Section, str]:
    return section(node), info(node).layer
