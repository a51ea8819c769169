"""Let a split pass an op that adds or drops a few positions at the ends of its dim, as a shift does.

The first and the last rank's shard sizes change, and nothing moves. Where two such tensors meet, the reshard
between them sends only the positions by which they differ.

    x[:, 1:], with x in shards of (4, 4)   =>   shards of (3, 4)
"""

from __future__ import annotations

import functools
from dataclasses import replace

from torch import fx

from shardfx.compiler.ir.graph import argument, shape
from shardfx.compiler.ir.layout import normalize_splits
from shardfx.compiler.ir.mesh import MICROBATCH, Axes
from shardfx.compiler.ir.rule import FactorSplit, Local, Place, Places
from shardfx.compiler.ir.sizes import slice_bounds
from shardfx.compiler.rules.builders import aten
from shardfx.passes.sharding.propagate.worklist import Proposal, Worklist


def resume_after_shifts(worklist: Worklist) -> None:
    for proposal in worklist.blocked:  # grows while this runs
        # What depends on no parameter is replicated on every rank anyway.
        if proposal.op.node in worklist.dependencies.params and not any(
            map(proposal.op.uses, proposal.split.axes)
        ):
            _resume(worklist, proposal)


def _margins(node: fx.Node, dim: int) -> tuple[int, int] | None:
    """How many positions the op adds before and after those of `dim`. It may drop some instead."""
    if node.target is aten.constant_pad_nd.default:
        amounts, first = argument(node, "pad"), 2 * (len(shape(node)) - 1 - dim)
        pads_only_dim = any(amounts) and not any(amounts[:first] + amounts[first + 2 :])
        return (amounts[first], amounts[first + 1]) if pads_only_dim else None
    if node.target not in (aten.slice.Tensor, aten.slice_backward.default):
        return None
    if argument(node, "dim") % len(shape(node)) != dim or argument(node, "step") != 1:
        return None
    sign = -1 if node.target is aten.slice.Tensor else 1
    size = shape(node.all_input_nodes[0] if sign < 0 else node)[dim]
    start, stop = slice_bounds(argument(node, "start"), argument(node, "end"), size)
    return sign * start, sign * (size - stop)


def _resume(worklist: Worklist, proposal: Proposal) -> None:
    op, dim, split = proposal.op, proposal.dim, proposal.split
    is_runs = (
        len(split.axes) == 1 and MICROBATCH not in split.axes and split.extent == shape(proposal.value)[dim]
    )
    margins = _margins(op.node, dim) if is_runs else None
    if margins is None or dim in dict(op.splits(proposal.places)):
        return
    shard_sizes = [shard_size * split.stride for shard_size in split.shard_sizes]
    # A cut that takes much of a rank's shard is no shift, and would leave that rank idle.
    if not all(
        type(margin) is int and 2 * abs(margin) <= shard_sizes[member]
        for margin, member in zip(margins, (0, -1), strict=True)
    ):
        return
    shard_sizes[0] += margins[0]
    shard_sizes[-1] += margins[1]
    if not all(shard_size > 0 for shard_size in (*shard_sizes, *split.shard_sizes)):
        return
    (after,) = normalize_splits(worklist.state.mesh, split.axes, shard_sizes)

    def named(places: Places, name: str) -> tuple[Places]:
        return ({key: place for key, place in places.items() if place.dim != dim} | {name: Place(dim)},)

    op.rule = replace(
        op.rule,
        sizes={**op.rule.sizes, "before": split.extent, "after": after.extent},
        operands=named(op.rule.operands[0], "before"),
        results=named(op.rule.results[0], "after"),
        complete=frozenset(split.axes),
        local=functools.partial(_shard, dim=dim, margins=margins, axes=split.axes, last=len(shard_sizes) - 1),
    )
    op.factor_splits += (FactorSplit("before", split), FactorSplit("after", after))
    op.placed = True
    worklist.to_users(op.node, dim, after).run()


def _shard(local: Local, dim: int, margins: tuple[int, int], axes: Axes, last: int) -> fx.Node:
    node, member, held = local.node, local.member(axes), local.operand_shape(0)
    before, after = margins[0] * (member == 0), margins[1] * (member == last)
    x = local.arg("grad_output" if node.target is aten.slice_backward.default else "self")
    if node.target == aten.slice.Tensor:
        return local.call(aten.slice.Tensor, x, dim, -before, held[dim] + after)
    value = argument(node, "value") if node.target is aten.constant_pad_nd.default else 0
    return local.call(
        aten.constant_pad_nd.default, x, [0, 0] * (len(held) - 1 - dim) + [before, after], value
    )
