"""Give values that can take any layout for free the one that their users want, from the last op back.

Every rank has the inputs, so masks, positions and label counts need no communication at all.
A view that all users gather is better gathered before, where other views can share the result.
"""

from __future__ import annotations

from torch import fx

from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir import markers
from shardfx.compiler.ir.graph import info
from shardfx.compiler.ir.layout import coarsened_to
from shardfx.compiler.ir.mesh import MICROBATCH, Mesh
from shardfx.compiler.ir.queries import REARRANGEMENTS, Dependencies, is_cast, is_constraint, is_view
from shardfx.compiler.ir.rule import FactorSplit
from shardfx.passes.sharding.propagate.state import Op, PropagationState


def follow_users(state: PropagationState, dependencies: Dependencies) -> None:
    local_axes = {axis for node in state.users if node.op == "placeholder" for axis in _local_axes(node)}
    costly, rank_axes = _after_real_work(state), set(state.mesh.axes) - {MICROBATCH}
    for op in (op for op in reversed(state.ops) if not op.placed):
        if is_constraint(op.node):
            if op.node not in dependencies.params:
                op.factor_splits = _only(op.factor_splits, rank_axes, state.mesh)
            continue
        op.pins = {}
        if op.node not in dependencies.params:
            kept = rank_axes if op in costly else local_axes if op.node in dependencies.inputs else set()
            op.factor_splits, op.carried = _only(op.factor_splits, kept, state.mesh), ()
            _take_wanted(state, op)
        elif dependencies.is_weight(op.node) and (is_view(op.node) or is_cast(op.node)) and not op.carried:
            op.factor_splits = _only(op.factor_splits, {MICROBATCH}, state.mesh)
            _take_wanted(state, op)
        elif op.node.target in REARRANGEMENTS and (users := state.users[op.node]):
            wanted = {
                axis
                for user, position in users
                for _, split in state.wanted(user, position)
                for axis in split.axes
            }
            if len(op.node.users) == len({user for user, _ in users}):  # it is not also an output
                op.factor_splits = _only(op.factor_splits, wanted | {MICROBATCH}, state.mesh)


def _after_real_work(state: PropagationState) -> set[Op]:
    """The ops that are, or follow, a matmul or a custom op: too costly for every rank to repeat."""
    costly: set[Op] = set()
    for op in state.ops:
        custom = getattr(op.node.target, "namespace", "") not in ("aten", "shardfx")
        makers = (state.makers[value][0] for value in op.operands if value in state.makers)
        if op.factor_splits and (custom or not costly.isdisjoint(makers) or flops(op.node)):
            costly.add(op)
    return costly


def _local_axes(node: fx.Node) -> tuple[str, ...]:
    port = info(node).port
    return info(node).layout.axes if port and port.kind in ("input", "result_grad") else ()


def _only(factor_splits: tuple[FactorSplit, ...], axes: set[str], mesh: Mesh) -> tuple[FactorSplit, ...]:
    """Return the parts of `factor_splits` that use no axis outside `axes`."""
    kept: list[FactorSplit] = []
    for factor, split in factor_splits:
        splits = coarsened_to(split, axes, mesh)
        if not splits and MICROBATCH in axes and MICROBATCH in split.axes:
            splits = (split,)
        kept += [FactorSplit(factor, coarse) for coarse in splits]
    return tuple(kept)


def _take_wanted(state: PropagationState, op: Op) -> None:
    """Give `op` the splits that all users of all its results want."""
    wishes = [
        [op.rule.factor_split(op.rule.results[index], *entry) for entry in state.wanted(user, position)]
        for index, value in op.results.items()
        for user, position in state.users[value]
    ]
    emitted = any(user.target is markers.emit for value in op.results.values() for user in value.users)
    if wishes and not emitted:
        for factor_split in filter(None, wishes[0]):
            if factor_split not in op.factor_splits and all(factor_split in others for others in wishes[1:]):
                state.admit(op, factor_split)
