"""Decide which experts stay split over data axes in the per-rank view, so that tokens are sent to them.

Any other parameter that is split over a data axis is gathered before use, as under `fsdp`.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.graph import argument, body, info, is_getitem
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.program import Storage
from shardfx.compiler.ir.queries import parameter_under
from shardfx.compiler.ops.grouped import GROUPED_MM
from shardfx.compiler.ops.routing import EXPERT_ROWS
from shardfx.passes.sharding.expert_regions import find_regions


def split_experts(graph: fx.Graph, storage: Mapping[str, Storage], data_axes: Axes) -> list[str]:
    """Return the routed experts' weights and biases whose `param` statements split dim 0 over a data axis."""
    names = {
        parameter_under(argument(node, name))
        for region in (find_regions(graph) if data_axes else ())
        for op, name in ((GROUPED_MM, "matrices"), (EXPERT_ROWS, "table"))
        for node in region.calls(op)
    }
    return [
        name
        for name, stored in storage.items()
        if name in names and set(stored.dims[0]).intersection(data_axes).difference(stored.fsdp_axes)
    ]


def only_experts_are_split(graph: fx.Graph, data_axes: Axes) -> bool:
    """Whether data axes split nothing but the experts' weights, their compute and their gradients.

    Any other value differs between data shards, so that ranks cannot each hold a part of it.
    """
    inside = {node for region in find_regions(graph) for node in region.ops}

    def data_axes_in(axes: Axes) -> set[str]:
        return set(axes).intersection(data_axes)

    for node in body(graph):
        if node in inside or is_getitem(node) or node.target is markers.emit or parameter_under(node):
            continue
        gradients = [value for value in node.all_input_nodes if not parameter_under(value)]
        own = data_axes_in((info(node).assignment or info(node).layout).axes)
        split = [data_axes_in(info(value).layout.axes) for value in gradients]
        finishes_gradient = len(gradients) == len(node.all_input_nodes)
        if any(axes != own for axes in split) or (own and not (split and finishes_gradient)):
            return False
    return True
