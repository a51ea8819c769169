"""Make replicated values equal to the bit, where a difference in rounding between ranks would grow.

Needs a lowered graph. Ranks that repeat the same compute can round differently, because kernels add with
atomics or are chosen by timing. Three kinds of values cannot tolerate that, so they take the first rank's:

- Gradients, or the replicas of a parameter would drift apart.
- Buffers that the step writes, such as running statistics, for the same reason.
- The experts that a router chooses. Ranks add up rows in the order of those choices, so one flipped tie would
  add one token's row to another's.

    emit(g)   =>   emit(all_reduce(g, first over tp))
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.collectives import Collective
from shardfx.compiler.ir.edit import ancestors
from shardfx.compiler.ir.graph import argument, call, info, is_getitem, outputs, result_types, tensor_type
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.queries import is_cast, is_pointwise, is_view, port_of
from shardfx.compiler.ops.routing import SORT_ROUTES

_MOVES = (markers.communicate, markers.shard, markers.join, markers.collect, markers.contribute)


def sync_replicas(graph: fx.Graph, axes: Axes, gradients: bool) -> None:
    """Synchronize along those of `axes` over which a value is replicated and may differ."""
    for choice in sorted(set(_expert_choices(graph))):
        _sync(choice, list(choice.users), axes)
    for emit in outputs(graph):
        port = port_of(emit)
        if port.kind == "buffer":
            _sync(emit.all_input_nodes[0], [emit], axes)
        elif port.kind == "grad" and gradients:
            _sync(emit.all_input_nodes[0], [emit], axes, gradient_of=port.name)


def _sync(value: fx.Node, users: list[fx.Node], axes: Axes, gradient_of: str | None = None) -> None:
    node_info = info(value)
    unequal = tuple(axis for axis in axes if axis not in node_info.layout.axes and _may_differ(value, axis))
    if not unequal:
        return
    collective = Collective("all_reduce", unequal, "first")
    if gradient_of:
        collective = replace(collective, role="gradient", params=(gradient_of,))
    with value.graph.inserting_after(value):
        node_info = node_info.beside(tensor_type(value), layout=node_info.layout, collective=collective)
        synced = call(value.graph, markers.communicate, (value,), node_info)
    for user in users:
        user.replace_input_with(value, synced)


def _may_differ(value: fx.Node, axis: str) -> bool:
    """Whether an op that rounds has run since a collective last made the ranks along `axis` agree."""
    seen, waiting = {value}, [value]
    while waiting:
        node = waiting.pop()
        node_info = info(node)
        if node_info.collective and axis in node_info.collective.axes:
            continue
        if not _is_reproducible(node):
            return True
        waiting += [operand for operand in node.all_input_nodes if operand not in seen]
        seen.update(node.all_input_nodes)
    return False


def _is_reproducible(node: fx.Node) -> bool:
    """Whether equal operands give equal bits on every rank. Only the order of a float sum can vary."""
    if node.op == "placeholder":
        port = info(node).port
        return not port or port.kind != "result_grad"  # which each rank's own loss computes
    copies = node.target in _MOVES or is_getitem(node) or is_view(node) or is_cast(node)
    return copies or is_pointwise(node) or not any(map(_has_floats, node.all_input_nodes))


def _has_floats(node: fx.Node) -> bool:
    return any(
        kind and (kind.dtype.is_floating_point or kind.dtype.is_complex) for kind in result_types(node)
    )


def _expert_choices(graph: fx.Graph) -> Iterator[fx.Node]:
    """The integers that routes are derived from, where they arise from floats: the indices of a `topk`."""
    for sort in graph.find_nodes(op="call_function", target=SORT_ROUTES):
        for node in ancestors([argument(sort, "ids")], lambda node: not _has_floats(node)):
            if not isinstance(info(node).type, tuple) and any(map(_has_floats, node.all_input_nodes)):
                yield node
