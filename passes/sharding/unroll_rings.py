"""Write each ring attention out as steps: a block of keys is attended to while the next one travels.

Needs single communication steps. Forward merges the blocks' outputs by their logsumexps. In backward, the
gradient of each block travels with it, and is sent home at the end.

    attention(q, k, v)   =>   k1, v1 = shift(k, v); a = attention(q, k, v); merge(a, attention(q, k1, v1))
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.build import call_beside, cast, replace_results
from shardfx.compiler.ir.collectives import Collective
from shardfx.compiler.ir.effects import declare
from shardfx.compiler.ir.graph import (
    TensorType,
    argument,
    argument_names,
    body,
    call,
    info,
    remove_dead,
    result_types,
    tensor_type,
    update,
)
from shardfx.compiler.ir.layout import Layout, Split
from shardfx.compiler.ir.rule import Assignment, FactorSplit
from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_OPS
from shardfx.compiler.rules.attention import ring_block, ring_steps

aten = torch.ops.aten


@declare("pure")
def merge_blocks(first: Tensor, second: Tensor, first_logsumexp: Tensor, second_logsumexp: Tensor) -> Tensor:
    """The output over the keys of two blocks, in the dtype of the logsumexps."""
    unseen = second_logsumexp == -math.inf
    weight = (second_logsumexp - first_logsumexp).sigmoid().masked_fill(unseen, 0)[..., None]
    return first.to(weight.dtype).lerp(second.to(weight.dtype), weight)


def unroll_rings(graph: fx.Graph) -> None:
    for node in body(graph):
        assignment = info(node).assignment
        if node.target in ATTENTION_OPS and assignment and "key" in dict(assignment.factor_splits):
            with graph.inserting_before(node):
                ring = _Ring(node, assignment)
                results = ring.forward() if node.target is ATTENTION else ring.backward()
            replace_results(node, results)
    remove_dead(graph)


def _rotated(split: Split, turns: int) -> Split:
    """The shard sizes that ranks hold once each has passed its own on to the rank `turns` after it."""
    cut = -turns % len(split.shard_sizes)
    return Split(split.axes, split.shard_sizes[cut:] + split.shard_sizes[:cut], split.stride)


class _Ring:
    def __init__(self, node: fx.Node, assignment: Assignment) -> None:
        self.node, self.assignment = node, assignment
        self.queries, self.keys = (dict(assignment.factor_splits)[name] for name in ("query", "key"))
        self.steps = ring_steps(node, self.queries, self.keys)
        self.block = [argument(node, name) for name in ("key", "value")]

    def forward(self) -> list[fx.Node]:
        out, total = self._attend(0)
        for step in range(1, self.steps):
            part, logsumexp = self._attend(step)
            out = self._add(out, merge_blocks, out, part, total, logsumexp, dtype=tensor_type(total).dtype)
            total = self._add(total, aten.logaddexp.default, total, logsumexp)
        # A query that sees nothing must get no gradient.
        return [
            self._narrowed(out),
            self._add(total, aten.nan_to_num.default, total, math.nan, math.inf, math.inf),
        ]

    def backward(self) -> list[fx.Node]:
        query, *block = self._attend(0)
        wide = torch.promote_types(tensor_type(query).dtype, torch.float32)
        query = self._cast(query, wide)
        for step in range(1, self.steps):
            arriving = [self._shift(gradient, 1) for gradient in block]
            part, *block = self._attend(step)
            query = self._add(query, aten.add.Tensor, query, part)
            block = [
                self._add(own, aten.add.Tensor, own, other)
                for own, other in zip(block, arriving, strict=True)
            ]
        return [self._narrowed(query), *(self._shift(gradient, 1 - self.steps) for gradient in block)]

    def _attend(self, step: int) -> list[fx.Node]:
        """Start the next block on its way, and give this block's results."""
        given = dict(zip(argument_names(self.node.target), self.node.args, strict=False))
        given["key"], given["value"] = self.block
        if step + 1 < self.steps:
            self.block = [self._shift(tensor, 1) for tensor in self.block]
        splits = tuple(
            FactorSplit("key", _rotated(self.keys, step)) if factor_split.factor == "key" else factor_split
            for factor_split in self.assignment.factor_splits
        )
        local = functools.partial(ring_block, queries=self.queries, keys=self.keys, step=step)
        assignment = Assignment(replace(self.assignment.rule, local=local), splits)
        node_info, graph = info(self.node), self.node.graph
        attention = call(graph, self.node.target, list(given.values()), node_info.but(assignment=assignment))  # type: ignore[arg-type]
        return [
            update(
                call_beside(self.node, kind, operator.getitem, attention, index),
                layout=assignment.result_layout(index),
            )
            for index, kind in enumerate(result_types(self.node)[:3])
        ]

    def _shift(self, value: fx.Node, turns: int) -> fx.Node:
        if not turns:
            return value
        layout = Layout.of(
            (dim, _rotated(split, turns) if dim == 2 else split) for dim, split in info(value).layout.splits
        )
        layout = replace(layout, partial_axes=info(value).layout.partial_axes)
        collective = Collective("all_to_all", self.keys.axes, shift=turns)
        node_info = info(self.node).beside(tensor_type(value), layout=layout, collective=collective)
        return call(value.graph, markers.communicate, (value,), node_info)

    def _add(self, like: fx.Node, target: Any, *args: Any, dtype: torch.dtype | None = None) -> fx.Node:
        kind = TensorType(tensor_type(like).shape, dtype or tensor_type(like).dtype)
        return call(like.graph, target, args, info(self.node).beside(kind, layout=info(like).layout))

    def _cast(self, value: fx.Node, dtype: torch.dtype) -> fx.Node:
        return cast(value, dtype, info(self.node).beside(None, layout=info(value).layout))

    def _narrowed(self, value: fx.Node) -> fx.Node:
        return self._cast(value, tensor_type(argument(self.node, "query")).dtype)
