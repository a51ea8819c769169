"""Give every op an assignment and every tensor a layout, from the few that the spec states.

Splits spread in order of priority: microbatches, the inputs' axes, the parameters' axes, and then the
constraints'. An op takes at most one factor for an axis, and keeps the first that it is offered.
Neighbours that disagree are no error: the `reshard` pass puts communication between them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from shardfx.compiler.graph import Origin, info, outputs, update
from shardfx.compiler.mesh import MICROBATCH, Mesh
from shardfx.compiler.rule import Rule
from shardfx.passes.annotate import Seeds, is_constraint
from shardfx.passes.claims import Claims, Op
from shardfx.passes.expand import expand
from shardfx.passes.flood import Flood, Offer, flood_best, resume_after_fallbacks
from shardfx.passes.settle import settle
from shardfx.passes.sources import Sources, is_cast, is_view, parameter_behind
from shardfx.passes.sums import carry_sums


@dataclass(frozen=True)
class Outcome:
    fallbacks: tuple[Origin, ...]  # ops without a rule that a split ran into, and that run on whole tensors
    unruled: tuple[Origin, ...]  # those, and any others without a rule that depend on the batch
    working_axes: frozenset[str]  # the axes that split some op


def propagate(graph: fx.Graph, mesh: Mesh, find_seeds: Callable[[], Seeds], device: torch.device) -> Outcome:
    rules: dict[fx.Node, Rule | None] = {}
    tried: set[fx.Node] = set()
    while True:
        state, sources = Claims(graph, mesh, rules), Sources.of(graph)
        blocked = _spread(graph, state, sources, find_seeds())
        # A fused op stays unless a split that it has no use for runs into a dim that it needs whole.
        stuck = {offer.op.node for offer in blocked if _needs_whole(offer, sources)} - tried
        tried |= stuck
        if not expand(graph, sorted(stuck), device):
            break
    working_axes = frozenset(axis for op in state.ops for claim in op.claims for axis in claim.split.axes)
    settle(state, sources)
    carry_sums(state)
    for op in state.ops:
        assignment = op.assignment
        update(op.node, assignment=assignment)
        for index, value in op.results.items():
            update(value, layout=assignment.result_layout(index))
    fallbacks = {offer.op.node for offer in blocked if not offer.op.has_rule}
    unruled = fallbacks | {op.node for op in state.ops if not op.has_rule and op.node in sources.inputs}
    return Outcome(_origins(fallbacks), _origins(unruled), working_axes)


def _origins(nodes: set[fx.Node]) -> tuple[Origin, ...]:
    return tuple(info(node).origin for node in sorted(nodes))


def _needs_whole(offer: Offer, sources: Sources) -> bool:
    unnamed = offer.op.rule.claim(offer.places, offer.dim, offer.split) is None
    # A weight's split stands even if a constraint has since given the op another use for the axis.
    return unnamed and (sources.is_weight(offer.value) or not all(map(offer.op.uses, offer.split.axes)))


def _spread(graph: fx.Graph, state: Claims, sources: Sources, seeds: Seeds) -> list[Offer]:
    blocked = _spread_inputs(state, sources, seeds, microbatches=True)
    constraints = [op for op in state.ops if is_constraint(op.node)]
    for op in constraints:
        for dim, split in info(op.node).layout.splits:
            if claim := op.rule.claim(op.rule.results[0], dim, split):
                state.admit(op, claim)
        op.pins = {axis: set() for axis in state.mesh.axes}
    blocked += _spread_inputs(state, sources, seeds, microbatches=False)
    # An input's axis also goes on from where a constraint has stopped it and put it back.
    input_axes = {axis for layout in seeds.inputs.values() for axis in layout.axes}
    blocked += _spread_constraints(state, sources, constraints, input_axes)
    carry_sums(state)
    blocked += _spread_params(graph, state, sources, seeds)
    carry_sums(state)
    return blocked + _spread_constraints(state, sources, constraints, set(state.mesh.axes))


def _spread_inputs(state: Claims, sources: Sources, seeds: Seeds, microbatches: bool) -> list[Offer]:
    flood = Flood(state, sources, insistent=sources.params.__contains__ if microbatches else None)
    for node, layout in seeds.inputs.items():
        for dim, split in layout.splits:
            if (MICROBATCH in split.axes) == microbatches:
                flood.to_users(node, dim, split)
    resume_after_fallbacks(flood.run())
    return flood.blocked


def _spread_constraints(
    state: Claims, sources: Sources, constraints: list[Op], axes: set[str]
) -> list[Offer]:
    flood = Flood(state, sources, insistent=sources.is_activation)
    for op in constraints:
        for dim, split in op.splits(op.rule.results[0]):
            if axes.issuperset(split.axes) and MICROBATCH not in split.axes:
                flood.to_users(op.node, dim, split).to_maker(op.operands[0], dim, split)
    return flood.run().blocked


def _spread_params(graph: fx.Graph, state: Claims, sources: Sources, seeds: Seeds) -> list[Offer]:
    params = [node for node in graph.find_nodes(op="placeholder") if parameter_behind(node)]
    params.sort(key=lambda node: min((op.index for op, _ in state.users[node]), default=0))
    splits = [(node, *entry) for node in params for entry in seeds.params[str(parameter_behind(node))].splits]
    for node, dim, split in splits:
        _pin(state, sources, node, dim, split.axes)
    blocked = [offer for seed in splits for offer in flood_best(state, sources, *seed).blocked]
    # Some gradients, like an embedding's, meet their parameter's split nowhere but at the very end.
    flood = Flood(state, sources)
    for node in outputs(graph):
        port = info(node).port
        for dim, split in seeds.params[port.name].splits if port and port.kind == "grad" else ():
            flood.to_maker(node.all_input_nodes[0], dim, split)
    return blocked + flood.run().blocked


def _pin(state: Claims, sources: Sources, weight: fx.Node, dim: int, axes: tuple[str, ...]) -> None:
    """Keep other parameters' splits from overruling this one's at the ops that use it."""
    for op, index in state.users[weight]:
        names = {name for name, place in op.rule.operands[index].items() if place.dim == dim}
        if not sources.is_weight(op.node):
            for axis in axes if names and not is_constraint(op.node) else ():
                op.pins.setdefault(axis, set()).update(names)
        elif is_view(op.node) or is_cast(op.node):
            for result, value in op.results.items():
                for next_dim in {
                    place.dim for name, place in op.rule.results[result].items() if name in names
                }:
                    _pin(state, sources, value, next_dim, axes)
