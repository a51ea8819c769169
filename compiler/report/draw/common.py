"""What the overview and the op-by-op drawing have in common: which nodes show, and how a transfer reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from torch import fx

from shardfx.compiler.cost import op_cost
from shardfx.compiler.errors import first_few
from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.graph import Info, body, info, is_getitem, op_name, result_types
from shardfx.compiler.ir.printing import (
    bytes_text,
    collective_text,
    flops_text,
    place_text,
    value_text,
)
from shardfx.compiler.ir.queries import only_renames
from shardfx.compiler.report.draw.dot import Box, Diagram, Look

_NAMES_SHOWN = 3


def producer(node: fx.Node) -> fx.Node:
    """Return the call behind a `wait` or a `getitem`, and any other node itself."""
    while node.target is collectives.wait or is_getitem(node):
        node = node.all_input_nodes[0]
    return node


def home(node: fx.Node) -> Info:
    """The `Info` that says where to draw a node. A recv has its sender's, so it takes its first reader's."""
    node = producer(node)
    if (collective := info(node).collective) and collective.kind == "recv":
        readers = [reader for wait in node.users for result in wait.users for reader in result.users]
        node = min((reader for reader in readers if reader.op != "output"), default=node)
    return info(node)


def communicates(node: fx.Node) -> bool:
    return node.target is not collectives.wait and (bool(info(node).collective) or op_name(node) == "reshard")


def one_microbatch(graph: fx.Graph) -> tuple[list[fx.Node], str]:
    """Return the nodes to draw, and a note that names their microbatch.

    They are the nodes of the last microbatch that computes anything, and those that run once a step.
    """
    nodes = body(graph)
    microbatches = {node: when.microbatches for node in nodes if (when := info(node).section)}
    # Before there is a schedule, only `exact=false` has nodes for single microbatches.
    microbatches = microbatches or {
        node: range(index, index + 1) for node in nodes if (index := info(node).microbatch) is not None
    }
    count = max((run.stop for run in microbatches.values()), default=1)
    if count < 2:
        return nodes, ""
    chosen = max((run[-1] for node, run in microbatches.items() if op_cost.flops(node)), default=count - 1)

    def transfer_key(node: fx.Node) -> object:
        collective = info(node).collective
        return collective and replace(collective, transfer=None), info(node).phase

    repeated = {transfer_key(node) for node in nodes if chosen in microbatches.get(node, ())}

    def shows(node: fx.Node) -> bool:
        # Weights that only the first microbatch gathers are still this one's.
        once = communicates(node) and transfer_key(node) not in repeated
        return chosen in microbatches.get(node, (chosen,)) or once

    shown = {node for node in nodes if shows(producer(node))}
    for node in reversed(nodes):
        if only_renames(node) and not is_getitem(node) and not shown.isdisjoint(node.users):
            shown.add(node)
    return [node for node in nodes if node in shown], f"microbatch {chosen} of {count}"


def sections(nodes: Sequence[fx.Node]) -> dict[fx.Node, str]:
    """The title of each node's outermost frame."""
    staged = any(info(node).stage for node in nodes)

    def title(node_info: Info) -> str:
        # Every rank gets the outputs other than gradients, whatever its stage.
        if staged and node_info.port and node_info.port.kind != "grad":
            return "results"
        return f"stage {node_info.stage} " * staged + node_info.phase

    return {node: title(home(node)) for node in nodes}


def add_transfer(diagram: Diagram, node: fx.Node, clusters: tuple[str, ...], local: bool) -> Box:
    """A box for a node that communicates, with its kind, axes, bytes and role."""
    node_info, operands = info(node), node.all_input_nodes
    if node_info.collective is None:
        lines = [
            "reshard",
            *(value_text(operand, local) for operand in operands[:1]),
            f"to {value_text(node, local)}",
        ]
        return diagram.add("activation", clusters, lines)
    if node_info.exchange is None:
        size = f"{bytes_text(sum(kind.nbytes for kind in result_types(node) if kind))} in all"
    elif node_info.collective.kind == "recv":
        size = bytes_text(sum(tensor_spec.nbytes for tensor_spec in node_info.exchange.tensor_specs))
    else:
        size = f"sends {bytes_text(node_info.exchange.sent_bytes)}"
    look: Look = node_info.collective.role
    params = node_info.collective.params
    if len(params) > 1:
        role = [f"{params[0]} and {len(params) - 1} more"]
    else:
        role = [*params] or [*(value_text(operand, local) for operand in operands[:1]), place_text(node)]
    return diagram.add(look, clusters, [f"{collective_text(node_info.collective)}: {size}", *role])


def overlaps(graph: fx.Graph) -> dict[fx.Node, int]:
    """For each `start`, the FLOPs between it and its wait."""
    overlap_flops: dict[fx.Node, int] = {}
    done = 0
    for node in body(graph):
        done += op_cost.flops(node)
        if node.target is collectives.start:
            overlap_flops[node] = done
        elif node.target is collectives.wait:
            overlap_flops[producer(node)] = done - overlap_flops[producer(node)]
    return overlap_flops


def add_wait(diagram: Diagram, start: Box, overlap_flops: int) -> Box:
    text = f"wait, {flops_text(overlap_flops)} later" if overlap_flops else "wait"
    return diagram.add("wait", start.clusters, [text])


def paths(module: str) -> list[str]:
    """Return the module's path and those of its ancestors: `a`, `a.0` and `a.0.b` for `a.0.b`."""
    return list(itertools.accumulate(module.split("."), "{}.{}".format))


def some(names: Iterable[str], count: int = _NAMES_SHOWN) -> list[str]:
    """The distinct names, cut short if there are many."""
    return first_few(list(dict.fromkeys(filter(None, names))), count)
