"""Let users decide the layout of what is free to take any, from the last op to the first.

Every rank has the inputs, so masks, positions and label counts need no communication at all.
A view that all users gather is better gathered before, where other views can share the result.
"""

from __future__ import annotations

from torch import fx

from shardfx.compiler import markers
from shardfx.compiler.costs import flops
from shardfx.compiler.graph import info
from shardfx.compiler.mesh import MICROBATCH, Mesh
from shardfx.compiler.rule import Claim
from shardfx.passes.annotate import is_constraint
from shardfx.passes.claims import Claims, Op, coarsenings
from shardfx.passes.sources import REARRANGEMENTS, Sources, is_cast, is_view


def settle(state: Claims, sources: Sources) -> None:
    local_axes = {axis for node in state.users if node.op == "placeholder" for axis in _local_axes(node)}
    costly, spatial = _after_real_work(state), set(state.mesh.axes) - {MICROBATCH}
    for op in reversed(state.ops):
        if is_constraint(op.node):
            if op.node not in sources.params:
                op.claims = _only(op.claims, spatial, state.mesh)
            continue
        op.pins = {}
        if op.node not in sources.params:
            kept = spatial if op in costly else local_axes if op.node in sources.inputs else set()
            op.claims, op.carried = _only(op.claims, kept, state.mesh), ()
            _follow_users(state, op)
        elif sources.is_weight(op.node) and (is_view(op.node) or is_cast(op.node)) and not op.carried:
            op.claims = _only(op.claims, {MICROBATCH}, state.mesh)
            _follow_users(state, op)
        elif op.node.target in REARRANGEMENTS and (users := state.users[op.node]):
            wanted = {
                axis for user, at in users for _, split in state.wanted(user, at) for axis in split.axes
            }
            if len(op.node.users) == len({user for user, _ in users}):  # it is not also an output
                op.claims = _only(op.claims, wanted | {MICROBATCH}, state.mesh)


def _after_real_work(state: Claims) -> set[Op]:
    """The ops that are, or follow, a matmul or a custom op: too costly for every rank to repeat."""
    found: set[Op] = set()
    for op in state.ops:
        custom = getattr(op.node.target, "namespace", "") not in ("aten", "shardfx")
        makers = (state.makers[value][0] for value in op.operands if value in state.makers)
        if op.claims and (custom or not found.isdisjoint(makers) or flops(op.node)):
            found.add(op)
    return found


def _local_axes(node: fx.Node) -> tuple[str, ...]:
    port = info(node).port
    return info(node).layout.axes if port and port.kind == "input" else ()


def _only(claims: tuple[Claim, ...], axes: set[str], mesh: Mesh) -> tuple[Claim, ...]:
    """As much of `claims` as uses nothing but `axes`."""
    kept: list[Claim] = []
    for claim in claims:
        for splits in [(claim.split,), *coarsenings(claim.split, mesh)]:
            if all(axes.issuperset(split.axes) for split in splits):
                kept += [Claim(claim.factor, split) for split in splits]
                break
        else:
            kept += [claim] if MICROBATCH in axes and MICROBATCH in claim.split.axes else []
    return tuple(kept)


def _follow_users(state: Claims, op: Op) -> None:
    """Give `op` the splits that all users of all its results want."""
    wishes = [
        [op.rule.claim(op.rule.results[index], *entry) for entry in state.wanted(user, position)]
        for index, value in op.results.items()
        for user, position in state.users[value]
    ]
    emitted = any(user.target is markers.emit for value in op.results.values() for user in value.users)
    for claim in wishes[0] if wishes and not emitted else ():
        if claim and claim not in op.claims and all(claim in others for others in wishes[1:]):
            state.admit(op, claim)
