"""A whole graph on a screen or two: runs of local ops are merged, and repeated blocks are folded."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import fx

from shardfx.compiler.cost import op_cost
from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.graph import Phase, TensorType, info, op_name, shape, tensor_type
from shardfx.compiler.ir.printing import (
    bytes_text,
    collective_text,
    counted,
    flops_text,
    is_local,
    numberless,
    value_text,
)
from shardfx.compiler.ir.queries import only_renames
from shardfx.compiler.report.draw import common
from shardfx.compiler.report.draw.dot import Box, Diagram


@dataclass(frozen=True)
class _Fold:
    """Consecutive blocks that repeat earlier ones."""

    clusters: tuple[str, ...]  # their section, and the block around them if there is one
    blocks: tuple[str, ...]
    originals: tuple[str, ...]


def overview(graph: fx.Graph) -> Diagram:
    nodes, note = common.one_microbatch(graph)
    sections, local, overlaps = common.sections(nodes), is_local(graph), common.overlaps(graph)
    folds = _folds(sections)

    diagram = Diagram(note=note)
    boxes: dict[fx.Node, Box] = {}
    members: dict[Box, list[fx.Node]] = {}
    latest: dict[tuple[str, ...] | _Fold, Box] = {}
    for node in nodes:
        fold = folds.get(node)
        clusters = fold.clusters if fold else (sections[node], *_blocks(node)[:1])
        # Arrows for all that backward reads from forward would hide the rest.
        tails = [
            boxes[operand]
            for operand in node.all_input_nodes
            if operand in boxes and _phase(operand) == _phase(node)
        ]
        if node.target is collectives.wait and tails[0].look != "repeat":
            overlap = overlaps[common.producer(node)]
            box = common.add_wait(diagram, tails[0], overlap) if overlap else tails[0]
        elif only_renames(node) or op_name(node) == "emit":
            if not tails:
                continue
            box = tails[0]
        elif fold and not _crosses_stages(node):
            box = latest[fold] = latest.get(fold) or diagram.add("repeat", clusters)
        elif common.communicates(node):
            box = common.add_transfer(diagram, node, clusters, local)
        elif clusters in latest and not _makes_cycle(tails, latest[clusters]):
            box = latest[clusters]
        else:
            box = latest[clusters] = diagram.add("compute", clusters)
        boxes[node] = box
        members.setdefault(box, []).append(node)
        box.join(tails)

    for box, group in members.items():
        if box.look == "compute":
            box.lines = _run_lines(group, local)
        elif box.look == "repeat":
            box.lines = _fold_lines(folds[group[0]], group)
        _drop_implied_arrows(box)
    return diagram


def _makes_cycle(tails: Sequence[Box], head: Box) -> bool:
    return any(tail is not head and tail not in head.tails and tail.follows(head) for tail in tails)


def _crosses_stages(node: fx.Node) -> bool:
    return (collective := info(node).collective) is not None and collective.peer is not None


def _drop_implied_arrows(box: Box) -> None:
    """Remove the arrows into `box` that other paths imply, as residuals and shared weights have many."""
    for tail in list(box.tails):
        box.tails.remove(tail)
        if not box.follows(tail):
            box.tails.append(tail)


def _blocks(node: fx.Node) -> list[str]:
    """The numbered modules around a node, outermost first."""
    paths = (path for module in common.home(node).origin.modules for path in common.paths(module))
    return list(dict.fromkeys(path for path in paths if path.rpartition(".")[2].isdigit()))


def _folds(sections: Mapping[fx.Node, str]) -> dict[fx.Node, _Fold]:
    """Map the nodes of each block that repeats a sibling to their fold. Also look inside the other blocks."""
    folds: dict[fx.Node, _Fold] = {}
    places = {node: (section, *_blocks(node)) for node, section in sections.items()}
    for depth in (1, 2):
        siblings: dict[tuple[str, ...], dict[str, list[fx.Node]]] = {}
        for node, place in places.items():
            if len(place) > depth and node not in folds:
                siblings.setdefault(place[:depth], {}).setdefault(place[depth], []).append(node)
        for clusters, contents in siblings.items():
            for run in _repeats(contents):
                fold = _Fold(clusters, tuple(run), tuple(run.values()))
                folds |= {node: fold for block in run for node in contents[block]}
    return folds


def _repeats(contents: Mapping[str, Sequence[fx.Node]]) -> list[dict[str, str]]:
    """Runs of consecutive blocks, each with the earlier block that does the same work."""
    ops = {
        block: [node for node in nodes if op_cost.is_compute(node) and not common.communicates(node)]
        for block, nodes in contents.items()
    }
    first: dict[object, str] = {}
    runs: list[dict[str, str]] = []
    # By their first op, because a prefetch starts before the blocks ahead of it have run.
    for block in sorted(filter(ops.get, ops), key=lambda block: ops[block][0]):
        original = first.setdefault((numberless(block), _signature(ops[block])), block)
        if original == block:
            runs.append({})
        else:
            runs[-1][block] = original
    return list(filter(None, runs))


def _signature(group: Sequence[fx.Node]) -> object:
    # Only the heavy ops, where there are any: a first block often has a few light ones of its own.
    heavy = [node for node in group if op_cost.flops(node)] or group
    return frozenset(
        Counter((op_name(node), value_text(node, True), op_cost.flops(node)) for node in heavy).items()
    )


def _run_lines(group: Sequence[fx.Node], local: bool) -> list[str]:
    ops = [node for node in group if op_cost.is_compute(node)]
    names = common.some(map(_part, ops), 5) or common.some(map(op_name, ops))
    flops = sum(map(op_cost.flops, ops))
    return [
        *textwrap.wrap(", ".join(names), 44, break_long_words=False),
        counted(len(ops), "op") + (f", {flops_text(flops)}" if flops else ""),
        value_text(_main_result(group), local),
    ]


def _main_result(group: Sequence[fx.Node]) -> fx.Node:
    """Return the largest tensor that `group` passes on within its phase, preferring an unflattened view."""
    inside = set(group)

    def carries_on(node: fx.Node, user: fx.Node) -> bool:
        if user in inside or user.op == "output" or _phase(user) != _phase(node) or info(user).port:
            return False
        return (collective := info(user).collective) is None or collective.role == "activation"

    tensors = [node for node in reversed(group) if isinstance(info(node).type, TensorType)]
    handed = [node for node in tensors if any(carries_on(node, user) for user in node.users)]
    return max(
        handed, key=lambda node: (tensor_type(node).nbytes, len(shape(node))), default=(tensors or group)[0]
    )


def _phase(node: fx.Node) -> Phase:
    return common.home(node).phase


def _part(node: fx.Node) -> str:
    """Return the child module of the node's layer that contains it. Outside layers, return its module."""
    origin, layer = info(node).origin, info(node).layer
    if not layer:
        return origin.module
    prefix = layer + "."
    return next((module.removeprefix(prefix) for module in origin.modules if module.startswith(prefix)), "")


def _fold_lines(fold: _Fold, group: Sequence[fx.Node]) -> list[str]:
    counts, sent = Counter[str](), Counter[str]()
    for node_info in (info(node) for node in group if common.communicates(node)):
        kind = collective_text(node_info.collective) if node_info.collective else "reshard"
        counts[kind] += 1
        sent[kind] += node_info.exchange.sent_bytes if node_info.exchange else 0
    first, last = fold.blocks[0], fold.blocks[-1]
    return [
        first if first == last else f"{first} to {last}",
        f"{len(fold.blocks)} more like {', '.join(common.some(fold.originals))}",
        flops_text(sum(map(op_cost.flops, group))),
        *(
            f"{counts[kind]} x {kind}" + (f": sends {bytes_text(size)}" if size else "")
            for kind, size in sent.items()
        ),
    ]
