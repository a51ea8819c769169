"""Cut the one graph into pipeline stages.

Leaves a stage on every node. A backward node has its forward node's stage, and whatever crosses a cut
is sent, so skip connections, late inputs and tied weights need nothing special. Masks, positions and
views are made again on each stage that uses them, which is cheaper than sending them.
"""

from __future__ import annotations

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.ir import markers
from shardfx.compiler.ir.edit import copy_for_users, descendants
from shardfx.compiler.ir.graph import Info, body, info, is_getitem, phase, placeholders, update
from shardfx.compiler.ir.queries import REARRANGEMENTS, Dependencies, is_cast, is_view, parameter_behind
from shardfx.compiler.ops.kernels import is_repeatable
from shardfx.compiler.spec import Pipeline
from shardfx.passes.pipeline.plan_stages import balanced_cuts


@dataclass(frozen=True)
class Stages:
    """What is decided once, from the example, and holds for every later trace."""

    cuts: tuple[str, ...]  # the module that begins each stage but the first
    params: Mapping[str, int]  # the stage that stores each parameter: the first to use it


def plan_stages(
    graph: fx.Graph, pipeline: Pipeline, count: int, modules: Sequence[str], hardware: Hardware
) -> Stages:
    cuts = (
        _named_cuts(graph, pipeline, count, modules)
        if pipeline.split
        else balanced_cuts(graph, count, hardware)
    )
    if cuts is None:
        raise pipeline.span.error(
            f"the model does not call enough modules to make {count} stages",
            f"Make the axis {pipeline.axis} smaller, or choose a schedule with fewer stages per rank.",
        )
    starts, first_uses = _starts(graph, cuts), _first_uses(graph)
    params, stage = {}, 0
    for node in placeholders(graph):
        if name := parameter_behind(node):
            # A parameter that never meets the batch in this trace goes with the one before it.
            if node in first_uses:
                stage = bisect.bisect_right(starts, first_uses[node])
            params[name] = stage
    return Stages(cuts, params)


def _first_uses(graph: fx.Graph) -> dict[fx.Node, int]:
    """Return the position where each weight is first used with the batch. A weight penalty does not count."""
    dependencies, positions = Dependencies.of(graph), dict[fx.Node, int]()
    for node in filter(dependencies.is_weight, reversed(graph.nodes)):
        users = [user for user in node.users if user.op != "output" and phase(user) == "forward"]
        uses = [
            positions.get(user) if dependencies.is_weight(user) else info(user).origin.position
            for user in users
        ]
        if known := [use for use in uses if use is not None]:
            positions[node] = min(known)
    return positions


def _named_cuts(graph: fx.Graph, pipeline: Pipeline, count: int, modules: Sequence[str]) -> tuple[str, ...]:
    patterns = {name: pattern for pattern in pipeline.split for name in pattern.select(modules, "module")}
    entries = _entries(graph, list(patterns))
    for name, pattern in patterns.items():
        if name not in entries:
            raise pattern.span.error(
                f"the example never calls {name}, so it cannot begin a stage", "Split at a module that runs."
            )
    cuts = sorted(patterns, key=entries.__getitem__)
    if len(cuts) != count - 1:
        raise pipeline.span.error(
            f"split names {len(cuts)} modules, but {count} stages need {count - 1}",
            "Each split module begins a stage, and the first stage needs none.",
        )
    previous = min(info(node).origin.position for node in body(graph))
    for name in cuts:
        if entries[name] == previous:
            raise patterns[name].span.error(
                f"the stage before {name} would be empty", "Split at a module that runs later."
            )
        previous = entries[name]
    return tuple(cuts)


def _entries(graph: fx.Graph, modules: Sequence[str]) -> dict[str, int]:
    """The position at which each of `modules` is first entered, if it is."""
    firsts = {}
    for node in reversed(body(graph)):
        if (origin := info(node).origin).phase == "forward":
            firsts[origin.modules] = origin
    origins = sorted(firsts.values(), key=lambda origin: origin.position)
    first_origins = {
        name: next((origin for origin in origins if origin.within({name})), None) for name in modules
    }
    return {name: origin.position for name, origin in first_origins.items() if origin}


def _starts(graph: fx.Graph, cuts: Sequence[str]) -> list[float]:
    """The position at which each stage but the first begins. A stage whose module does not run is empty."""
    entries, starts = _entries(graph, cuts), [float("inf")]
    for cut in reversed(cuts):
        starts.append(min(entries.get(cut, starts[-1]), starts[-1]))
    return starts[:0:-1]


def assign_stages(graph: fx.Graph, stages: Stages) -> None:
    starts, dependencies = _starts(graph, stages.cuts), Dependencies.of(graph)
    for node in placeholders(graph):
        if name := parameter_behind(node):
            update(node, stage=stages.params[name])
    fixed = {*dependencies.params, *descendants(node for node in body(graph) if not is_repeatable(node))}
    # For each value that can be made again anywhere: the values that would still have to be sent.
    copyable: dict[fx.Node, list[fx.Node]] = {}
    for node in body(graph):
        inputs = [value for value in node.all_input_nodes if value in fixed]
        ties = [tie for value in inputs for tie in copyable.get(value, [value])]
        if node.target is not markers.emit and (
            node not in fixed
            or node.target in REARRANGEMENTS
            or ((is_view(node) or is_cast(node)) and dependencies.is_weight(node))
        ):
            copyable[node] = ties
        stage = bisect.bisect_right(starts, info(node).origin.position)
        if dependencies.is_weight(node):  # work on weights alone is done where they are stored
            stage = max((info(tie).stage for tie in ties), default=stage)
        update(node, stage=_in_flow(node, stage, ties, stages))
    copy_for_users(
        graph,
        copyable,
        lambda node: info(node).stage,
        _beside,
        lambda user, node: user.target is not markers.emit,
    )


def _beside(node_info: Info, user: fx.Node) -> Info:
    return node_info.but(stage=info(user).stage, moved_to=phase(user))


def _in_flow(node: fx.Node, stage: int, ties: list[fx.Node], stages: Stages) -> int:
    """Adjust `stage` so that forward values only flow to later stages, and gradients to earlier ones."""
    port = info(node).port
    if port and port.kind == "grad":
        return stages.params[port.name]
    if is_getitem(node) or node.target is markers.emit:
        return info(node.all_input_nodes[0]).stage
    # Parameters are sent before anything runs, so they can go either way.
    earlier = [info(tie).stage for tie in ties if tie.op != "placeholder" and phase(tie) == phase(node)]
    if phase(node) == "forward":
        return max([stage, *earlier])
    # Gradients of one value are added where they arise, so that only their sum is sent.
    if node.target is torch.ops.aten.add.Tensor and len(earlier) == 2:
        return min(earlier)
    return min([stage, *earlier])
