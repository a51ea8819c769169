"""Give every op an assignment and every tensor a layout, from the few that the spec states.

Splits propagate in order of priority: microbatches, the inputs' axes, the parameters' axes, and then the
constraints'. An op takes at most one factor for an axis, and keeps the first that is proposed to it.
Neighbours that disagree are no error: the `reshard` pass puts communication between them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.ir.graph import Origin, info, outputs, update
from shardfx.compiler.ir.layout import axes_of
from shardfx.compiler.ir.mesh import MICROBATCH, Mesh
from shardfx.compiler.ir.queries import (
    Dependencies,
    is_cast,
    is_constraint,
    is_view,
    parameter_behind,
    port_of,
)
from shardfx.compiler.ir.rule import Assignment
from shardfx.compiler.spec import Method
from shardfx.passes.prepare.decompose import expand
from shardfx.passes.sharding.annotate import StartLayouts
from shardfx.passes.sharding.propagate.defer_sums import defer_sums
from shardfx.passes.sharding.propagate.follow_users import follow_users
from shardfx.passes.sharding.propagate.place_attention import place_attention
from shardfx.passes.sharding.propagate.place_experts import TokenDispatchPolicy, place_experts, unrouted
from shardfx.passes.sharding.propagate.shifts import resume_after_shifts
from shardfx.passes.sharding.propagate.state import Op, PropagationState, Rules
from shardfx.passes.sharding.propagate.worklist import (
    Proposal,
    Worklist,
    propagate_best,
    resume_after_fallbacks,
)


@dataclass(frozen=True)
class Propagated:
    fallbacks: tuple[Origin, ...]  # ops without a rule that a split ran into, and that run on full tensors
    unruled: tuple[Origin, ...]  # those, and any others without a rule that depend on the batch
    working_axes: frozenset[str]  # the axes that split some op
    unrouted: tuple[Origin, ...]  # grouped matmuls that run on the whole batch
    gathered_experts: tuple[str, ...] = ()  # in the per-rank view: weights to which tokens cannot be sent


def propagate(
    graph: fx.Graph,
    mesh: Mesh,
    start_layouts: Callable[[], StartLayouts],
    device: torch.device,
    hardware: Hardware,
    attention: Method | None,
    dispatch_policy: TokenDispatchPolicy,
) -> Propagated:
    rules, tried = Rules(), set[fx.Node]()
    while True:
        state, dependencies = PropagationState(graph, mesh, rules), Dependencies.of(graph)
        blocked = _propagate_all(graph, state, dependencies, start_layouts())
        # A fused op stays unless a split that it has no use for runs into a dim that it cannot split.
        stuck = {
            proposal.op.node for proposal in blocked if _needs_unsplit_dim(proposal, dependencies)
        } - tried
        tried |= stuck
        if not expand(graph, sorted(stuck), device):
            break
    place_attention(state, dependencies, attention, hardware)
    place_experts(graph, state, dependencies, start_layouts().params, dispatch_policy)
    working_axes = frozenset(axes_of(split for op in state.ops for _, split in op.factor_splits))
    follow_users(state, dependencies)
    for op in state.ops:
        if op.rule.context is not None:
            op.factor_splits = state.makers[op.operands[op.rule.context]][0].factor_splits
    defer_sums(state)
    shared: dict[object, Assignment] = {}  # since an assignment works out its layouts once
    for op in state.ops:
        assignment = shared.setdefault((id(op.rule), op.factor_splits, op.carried), op.assignment)
        update(op.node, assignment=assignment)
        for index, value in op.results.items():
            update(value, layout=assignment.result_layout(index))
    fallbacks = {proposal.op.node for proposal in blocked if not proposal.op.has_rule}
    unruled = fallbacks | {op.node for op in state.ops if not op.has_rule and op.node in dependencies.inputs}
    return Propagated(
        _origins(fallbacks), _origins(unruled), working_axes, _origins(unrouted(graph, blocked))
    )


def _origins(nodes: set[fx.Node]) -> tuple[Origin, ...]:
    return tuple(info(node).origin for node in sorted(nodes))


def _needs_unsplit_dim(proposal: Proposal, dependencies: Dependencies) -> bool:
    unnamed = proposal.op.rule.factor_split(proposal.places, proposal.dim, proposal.split) is None
    # A weight's split stands even if a constraint has since given the op another use for the axis.
    return unnamed and (
        dependencies.is_weight(proposal.value) or not all(map(proposal.op.uses, proposal.split.axes))
    )


def _propagate_all(
    graph: fx.Graph, state: PropagationState, dependencies: Dependencies, starts: StartLayouts
) -> list[Proposal]:
    blocked = _propagate_inputs(state, dependencies, starts, microbatches=True)
    constraints = [op for op in state.ops if is_constraint(op.node)]
    for op in constraints:
        for dim, split in info(op.node).layout.splits:
            if factor_split := op.rule.factor_split(op.rule.results[0], dim, split):
                state.admit(op, factor_split)
        op.pins = {axis: set() for axis in state.mesh.axes}
    blocked += _propagate_inputs(state, dependencies, starts, microbatches=False)
    # An input's axis also goes on from where a constraint has stopped it and put it back.
    input_axes = {axis for layout in starts.inputs.values() for axis in layout.axes}
    blocked += _propagate_constraints(state, dependencies, constraints, input_axes)
    defer_sums(state)
    blocked += _propagate_params(graph, state, dependencies, starts)
    defer_sums(state)
    return blocked + _propagate_constraints(state, dependencies, constraints, set(state.mesh.axes))


def _propagate_inputs(
    state: PropagationState, dependencies: Dependencies, starts: StartLayouts, microbatches: bool
) -> list[Proposal]:
    worklist = Worklist(
        state, dependencies, forced=dependencies.params.__contains__ if microbatches else None
    )
    for node, layout in starts.inputs.items():
        for dim, split in layout.splits:
            if (MICROBATCH in split.axes) == microbatches:
                worklist.to_users(node, dim, split)
    resume_after_shifts(worklist.run())
    resume_after_fallbacks(worklist)
    return worklist.blocked


def _propagate_constraints(
    state: PropagationState, dependencies: Dependencies, constraints: list[Op], axes: set[str]
) -> list[Proposal]:
    worklist = Worklist(state, dependencies, forced=dependencies.is_activation)
    for op in constraints:
        for dim, split in op.splits(op.rule.results[0]):
            if axes.issuperset(split.axes) and MICROBATCH not in split.axes:
                worklist.to_users(op.node, dim, split).to_maker(op.operands[0], dim, split)
    resume_after_shifts(worklist.run())
    # The split in which one user takes a sum is proposed to the others, so one reduce-scatter serves all.
    for op, factor_split, _ in list(worklist.taken):
        for value, places in zip(op.operands, op.rule.operands, strict=True):
            layout = state.layout(value) if state.may_be_partial(value) else None
            is_sum = layout and set(factor_split.split.axes) <= set(layout.partial_axes)
            if is_sum and dependencies.is_activation(value) and (entry := factor_split.on(places)):
                worklist.to_users(value, *entry)
    return worklist.run().blocked


def _propagate_params(
    graph: fx.Graph, state: PropagationState, dependencies: Dependencies, starts: StartLayouts
) -> list[Proposal]:
    params = [node for node in graph.find_nodes(op="placeholder") if parameter_behind(node)]
    params.sort(key=lambda node: min((op.index for op, _ in state.users[node]), default=0))
    splits = [
        (node, *entry) for node in params for entry in starts.params[str(parameter_behind(node))].splits
    ]
    for node, dim, split in splits:
        _pin(state, dependencies, node, dim, split.axes)
    blocked = [proposal for seed in splits for proposal in propagate_best(state, dependencies, *seed).blocked]
    # Some gradients, like an embedding's, meet their parameter's split nowhere but at the very end.
    worklist = Worklist(state, dependencies)
    for node in outputs(graph):
        if (port := port_of(node)).kind == "grad":
            for dim, split in starts.params[port.name].splits:
                worklist.to_maker(node.all_input_nodes[0], dim, split)
    return blocked + worklist.run().blocked


def _pin(
    state: PropagationState, dependencies: Dependencies, weight: fx.Node, dim: int, axes: tuple[str, ...]
) -> None:
    """Keep other parameters' splits from overruling this one's at the ops that use it."""
    for op, index in state.users[weight]:
        names = {name for name, place in op.rule.operands[index].items() if place.dim == dim}
        if not dependencies.is_weight(op.node):
            if names and not is_constraint(op.node):
                for axis in axes:
                    op.pins.setdefault(axis, set()).update(names)
        elif is_view(op.node) or is_cast(op.node):
            for result, value in op.results.items():
                places = op.rule.results[result]
                for next_dim in {places[name].dim for name in names if name in places}:
                    _pin(state, dependencies, value, next_dim, axes)
