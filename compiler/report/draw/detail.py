"""One part of a model, drawn op by op."""

from __future__ import annotations

from torch import fx

from shardfx.compiler.cost import op_cost
from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.graph import info, is_getitem
from shardfx.compiler.ir.printing import flops_text, is_local, line_text, value_text
from shardfx.compiler.report.draw import common
from shardfx.compiler.report.draw.dot import Box, Diagram
from shardfx.compiler.spec import Pattern


def detail(graph: fx.Graph, pattern: Pattern) -> Diagram:
    """The ops and collectives of the modules that match, with a dashed box for each outside value."""
    nodes, note = common.one_microbatch(graph)
    origins = {node: common.home(node).origin for node in nodes}
    called = dict.fromkeys(module for origin in origins.values() for module in origin.modules)
    # A ModuleList is never called, but it is a fair thing to ask for.
    chosen = set(
        pattern.select(
            dict.fromkeys(path for module in called for path in common.paths(module)), "module on this rank"
        )
    )
    inside = {module for module in called if chosen.intersection(common.paths(module))}
    # A bucket stands in one module, but its results are for several.
    serving = {
        common.producer(node) for node in nodes if is_getitem(node) and info(node).origin.module in inside
    }

    diagram, boxes = Diagram(note=note), dict[fx.Node, Box]()
    local, sections, overlaps = is_local(graph), common.sections(nodes), common.overlaps(graph)
    outside: dict[tuple[fx.Node, tuple[str, ...]], Box] = {}

    def source(node: fx.Node, clusters: tuple[str, ...]) -> Box:
        # A value from the other phase gets a box of its own, which saves an arrow across the page.
        if node in boxes and sections[node] == clusters[0]:
            return boxes[node]
        if (node, clusters) not in outside:
            outside[node, clusters] = diagram.add("port", clusters, [_name(node), value_text(node, local)])
        return outside[node, clusters]

    for node in nodes:
        clusters = (sections[node], *(module for module in origins[node].modules if module in inside))
        if len(clusters) == 1 and common.producer(node) not in serving:
            continue
        # A bucket's label names its parameters, which may be from many other modules.
        bucket = (collective := info(node).collective) and len(collective.params) > 1
        tails = [
            source(operand, clusters) for operand in node.all_input_nodes if operand in boxes or not bucket
        ]
        if node.target is collectives.wait:
            boxes[node] = common.add_wait(diagram, tails[0], overlaps[common.producer(node)])
        elif is_getitem(node):
            boxes[node] = tails[0]
        elif common.communicates(node):
            boxes[node] = common.add_transfer(diagram, node, clusters, local)
        else:
            boxes[node] = diagram.add("compute", clusters, _lines(node, local))
        boxes[node].join(tails)
    return diagram


def _name(node: fx.Node) -> str:
    node_info, maker = info(node), common.producer(node)
    if node_info.port:
        return f"{node_info.port.kind} {node_info.port.name}"
    collective = info(maker).collective
    return f"{collective.kind if collective else maker.name} in {node_info.origin.module or 'the top module'}"


def _lines(node: fx.Node, local: bool) -> list[str]:
    flops = op_cost.flops(node)
    notes = filter(None, (flops_text(flops) if flops else "", line_text(node)))
    return [_name(node) if info(node).port else node.name, value_text(node, local), ", ".join(notes)]
