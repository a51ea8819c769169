"""Let partial sums pass through linear ops, so that several share one reduction and it moves less.

all_reduce(a) + all_reduce(b)   =>   all_reduce(a + b)
"""

from __future__ import annotations

import math

import torch
from torch import fx

from shardfx.compiler.ir.graph import info, result_types, tensor_type
from shardfx.compiler.ir.mesh import MICROBATCH
from shardfx.compiler.ir.queries import REARRANGEMENTS, is_cast, leads_out
from shardfx.compiler.ir.sizes import hint
from shardfx.passes.sharding.propagate.state import Op, PropagationState


def defer_sums(state: PropagationState) -> None:
    for op in state.ops:
        op.carried = ()
        for members in op.rule.linear:
            if not all(state.may_be_partial(op.operands[index]) for index in members):
                continue
            layouts = [state.layout(op.operands[index]) for index in members]
            sums = [layout.partial_axes if layout and layout.reduction == "sum" else () for layout in layouts]
            if not (sums and all(sums)):
                continue
            is_shared = any(len(op.operands[index].users) > 1 for index in members)
            if (is_shared and not op.shares_sums) or (_grows(op, members) and not _meets_a_term(op, state)):
                continue
            for axis in sums[0]:
                is_free = not op.uses(axis) and (
                    axis != MICROBATCH or _carries_over_microbatches(op, members)
                )
                if is_free and all(axis in partial_axes for partial_axes in sums):
                    op.carried += ((axis, members),)


def _grows(op: Op, members: tuple[int, ...]) -> bool:
    before = [tensor_type(op.operands[index]) for index in members]
    after = [kind for kind in result_types(op.node) if kind]
    # A finished gradient is reduced in its parameter's shape and dtype, where it can join a bucket.
    if leads_out(op.node):
        return False
    if is_cast(op.node):
        return after[0].dtype.itemsize > before[0].dtype.itemsize
    grown, held = (sum(math.prod(map(hint, kind.shape)) for kind in kinds) for kinds in (after, before))
    return bool(grown > held)


def _meets_a_term(op: Op, state: PropagationState) -> bool:
    """Whether this widens a partial sum to add it to another, as autocast does with an input's gradients."""

    def partial_axes(value: fx.Node) -> set[str]:
        if len(value.users) > 1:
            return set()
        if is_cast(value) or _is_add(value) or value.target in REARRANGEMENTS:
            return set.intersection(*map(partial_axes, value.all_input_nodes))
        return set(layout.partial_axes if (layout := state.layout(value)) else ())

    users = list(op.node.users)
    if not (is_cast(op.node) and len(users) == 1 and _is_add(users[0])):
        return False
    return bool(set.intersection(*map(partial_axes, users[0].all_input_nodes)) - {MICROBATCH})


def _is_add(node: fx.Node) -> bool:
    return node.target is torch.ops.aten.add.Tensor and len(node.all_input_nodes) == 2


def _carries_over_microbatches(op: Op, members: tuple[int, ...]) -> bool:
    """Whether the op can run for each microbatch: it must not wait for a total, nor for another stage."""
    stage = info(op.node).stage
    return len(members) == len(op.operands) and all(info(value).stage == stage for value in op.operands)
