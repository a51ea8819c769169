"""Insert a `reshard` wherever a user needs a value in another layout than it has.

Needs a layout on every tensor. Leaves every operand in the layout that its op's assignment asks for.
Each reshard states its role. Users share one, except that under `fsdp` stage 3 forward and backward each
gather their own.

    mm(x, w)   =>   mm(x, reshard(w, (dp, _) -> (_, _)))
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import replace

from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.build import replace_node, set_operands
from shardfx.compiler.ir.collectives import Role
from shardfx.compiler.ir.graph import (
    Info,
    Origin,
    body,
    call,
    info,
    operands,
    phase,
    shape,
    tensor_type,
    update,
)
from shardfx.compiler.ir.layout import Layout
from shardfx.compiler.ir.mesh import MICROBATCH
from shardfx.compiler.ir.queries import is_cast, is_constraint, only_renames, parameter_behind
from shardfx.compiler.ir.rule import Assignment


def insert_reshards(graph: fx.Graph, regather: bool) -> None:
    _cast_before_gathering(graph)
    misplaced = {
        value
        for node in body(graph)
        for value, layout in zip(operands(node), _needs(node), strict=False)
        if info(value).layout != layout
    }
    needs = {node: _needs(node) for node in body(graph) if not misplaced.isdisjoint(node.all_input_nodes)}
    wanted: dict[fx.Node, list[Layout]] = {}
    for node, layouts in needs.items():
        for value, layout in zip(operands(node), layouts, strict=False):
            wanted.setdefault(value, []).append(layout)
    finished = {
        value: _finish_early(value, layouts) for value, layouts in wanted.items() if value in misplaced
    }

    reshards: dict[Hashable, fx.Node] = {}

    def fetch(value: fx.Node, layout: Layout, user: fx.Node) -> fx.Node:
        value = finished.get(value, value)
        node_info = info(value if user.target is markers.emit and value.op != "placeholder" else user)
        if info(value).layout == layout:
            return value
        private = regather and parameter_behind(value) and user.target is not markers.emit
        key = (value, layout, node_info.stage, (node_info.phase, node_info.microbatch) if private else None)
        # With `exact=false`, one microbatch's backward comes before the next one's forward only in the graph.
        if key not in reshards or (phase(reshards[key]), node_info.phase) == ("backward", "forward"):
            with graph.inserting_before(user):
                reshards[key] = _reshard(value, layout, node_info)
        return reshards[key]

    for node, layouts in needs.items():
        if layouts:
            set_operands(node, [fetch(*pair, node) for pair in zip(operands(node), layouts, strict=True)])
    for node in filter(is_constraint, body(graph)):
        replace_node(node, node.all_input_nodes[0])
    for node in graph.find_nodes(op="call_function", target=markers.reshard):
        update(node, role=_role(node))


def _role(reshard: fx.Node) -> Role:
    if parameter_behind(reshard.all_input_nodes[0]):
        return "weight"
    ports = (info(user).port if info(user).stage == info(reshard).stage else None for user in reshard.users)
    return "gradient" if all(port and port.kind == "grad" for port in ports) else "activation"


def _needs(node: fx.Node) -> list[Layout]:
    node_info = info(node)
    if node.target is markers.emit:
        return [node_info.layout]
    assignment = node_info.assignment
    return list(map(assignment.operand_layout, range(len(assignment.rule.operands)))) if assignment else []


def _reshard(value: fx.Node, layout: Layout, near: Info) -> fx.Node:
    node_info = near.beside(tensor_type(value), layout=layout)
    return call(value.graph, markers.reshard, (value,), node_info)


def _finish_early(value: fx.Node, wanted: list[Layout]) -> fx.Node:
    """Finish a sum, or a join over microbatches, once and as soon as the value exists."""
    layout = info(value).layout
    if all(goal == layout for goal in wanted):
        return value
    to_output = all(user.target is markers.emit for user in value.users)
    per_microbatch = MICROBATCH in layout.axes and not any(MICROBATCH in goal.axes for goal in wanted)
    if not (layout.partial_axes or per_microbatch or (to_output and value.op != "placeholder")):
        return value
    common = wanted[0]
    if any(goal != common for goal in wanted):
        shared = [entry for entry in common.splits if all(entry in goal.splits for goal in wanted)]
        taken = {axis for _, split in shared for axis in split.axes}
        kept = [
            (dim, split)
            for dim, split in layout.splits
            if taken.isdisjoint(split.axes)
            and all(other_dim != dim or split.fits_with(other) for other_dim, other in shared)
        ]
        common = Layout.of(shared + kept)
    with value.graph.inserting_after(value):
        return _reshard(value, common, info(value).but(origin=_cause(value)))


def _cause(value: fx.Node) -> Origin:
    """A value's origin, with the op behind its views: users look for `mm`, not `_unsafe_view`."""
    origin = info(value).origin
    while only_renames(value) and info(value.all_input_nodes[0]).origin.modules == origin.modules:
        value = value.all_input_nodes[0]
    return replace(origin, op=info(value).origin.op or origin.op)


def _cast_before_gathering(graph: fx.Graph) -> None:
    """Narrow a parameter while it is still a shard, so that gathers move the narrow dtype."""
    elementwise = functools.cache(Assignment.elementwise)
    for node in body(graph):
        if not (is_cast(node) and parameter_behind(node)):
            continue
        param = node.all_input_nodes[0]
        if tensor_type(node).nbytes < tensor_type(param).nbytes:
            layout = info(param).layout
            update(node, layout=layout, assignment=elementwise(shape(node), layout))
