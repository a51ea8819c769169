"""One part of a model, drawn op by op."""

from __future__ import annotations

from torch import fx

from shardfx.compiler import costs, exchange
from shardfx.compiler.graph import info, is_getitem
from shardfx.compiler.report import parts
from shardfx.compiler.report.dot import Box, Diagram
from shardfx.compiler.report.text import flops_text, is_local, line_text, value_text
from shardfx.compiler.spec import Pattern


def detail(graph: fx.Graph, pattern: Pattern) -> Diagram:
    """The ops of the modules that match, and a dashed box for each value that they take from elsewhere."""
    nodes, note = parts.one_microbatch(graph)
    origins = {node: info(parts.subject(node)).origin for node in nodes}
    called = dict.fromkeys(module for origin in origins.values() for module in origin.modules)
    # A ModuleList is never called, but it is a fair thing to ask for.
    chosen = set(
        pattern.select(dict.fromkeys(path for it in called for path in _paths(it)), "module on this rank")
    )
    inside = {module for module in called if chosen.intersection(_paths(module))}

    diagram, boxes = Diagram(note=note), dict[fx.Node, Box]()
    local, sections, overlaps = is_local(graph), parts.sections(nodes), parts.overlaps(graph)
    outside: dict[tuple[fx.Node, str], Box] = {}

    def source(node: fx.Node, section: str) -> Box:
        # A value from the other phase gets a box of its own, which saves an arrow across the page.
        if node in boxes and sections[node] == section:
            return boxes[node]
        if (node, section) not in outside:
            lines = [_name(node), value_text(node, local)]
            outside[node, section] = diagram.add("port", (section,), lines)
        return outside[node, section]

    for node in nodes:
        clusters = (sections[node], *(module for module in origins[node].modules if module in inside))
        if len(clusters) == 1:
            continue
        tails = [source(operand, sections[node]) for operand in node.all_input_nodes]
        if node.target is exchange.wait:
            boxes[node] = parts.add_wait(diagram, tails[0], overlaps[parts.subject(node)])
        elif is_getitem(node) and tails[0].look != "wait":
            boxes[node] = tails[0]
        elif parts.communicates(node):
            boxes[node] = parts.add_transfer(diagram, node, clusters, local)
        else:
            boxes[node] = diagram.add("compute", clusters, _lines(node, local))
        parts.join(diagram, tails, boxes[node])
    return diagram


def _paths(module: str) -> list[str]:
    segments = module.split(".")
    return [".".join(segments[:count]) for count in range(1, len(segments) + 1)]


def _name(node: fx.Node) -> str:
    port, origin = info(node).port, info(parts.subject(node)).origin
    if port:
        return f"{port.kind} {port.name}"
    return f"{node.name} from {origin.module or 'the top module'}"


def _lines(node: fx.Node, local: bool) -> list[str]:
    flops = costs.flops(node)
    notes = filter(None, (flops_text(flops) if flops else "", line_text(node)))
    return [_name(node) if info(node).port else node.name, value_text(node, local), ", ".join(notes)]
