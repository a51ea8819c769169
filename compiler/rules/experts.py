"""Grouped matmuls, and the ops that route tokens to them.

A split of `row` or `expert` is right only if all ops between a dispatch and its combine have the same one.
Propagation carries splits through these rules, and `place_experts.py` then makes them agree.
"""

from __future__ import annotations

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, is_getitem, shape, tensor_type
from shardfx.compiler.ir.rule import Local, Name, Rule
from shardfx.compiler.ops.grouped import GROUPED_MM, GROUPED_OUTER
from shardfx.compiler.ops.routing import COMBINE, DISPATCH, EXPERT_ROWS, EXPERT_SUMS, SORT_ROUTES
from shardfx.compiler.rules.builders import dims, product, relate
from shardfx.compiler.rules.table import rule

ROW, EXPERT = "row", "expert"


def is_routed(node: fx.Node) -> bool:
    """Whether a grouped matmul's groups come from a sort that each rank may do alone."""
    ends = argument(node, "ends")
    return is_getitem(ends) and ends.args[0].target is SORT_ROUTES


def _row_and_expert(node: fx.Node) -> tuple[Name, Name]:
    return (ROW, EXPERT) if is_routed(node) else (None, None)


@rule(GROUPED_MM)
def grouped_matmul(node: fx.Node) -> Rule:
    row, expert = _row_and_expert(node)
    return relate(node, {"rows": [row, "k"], "matrices": [expert, "k", "n"], "ends": [expert]}, [row, "n"])


@rule(GROUPED_OUTER)
def grouped_outer(node: fx.Node) -> Rule:
    row, expert = _row_and_expert(node)
    return relate(node, {"left": [row, "m"], "right": [row, "n"], "ends": [expert]}, [expert, "m", "n"])


@rule(SORT_ROUTES)
def sort_routes(node: fx.Node) -> Rule:
    def shard(local: Local) -> fx.Node:
        return local.same(own=local.positions(EXPERT)) if local.is_split(EXPERT) else local.same()

    return relate(node, {"ids": [ROW]}, [ROW], [ROW], [ROW], [EXPERT], local=shard)


def _features(node: fx.Node) -> list[Name]:
    return dims(len(shape(node)) - 1)


@rule(DISPATCH)
def dispatch(node: fx.Node) -> Rule:
    routes = product((ROW, shape(argument(node, "tokens"))[0]), (None, argument(node, "k")))
    rest = _features(node)
    return relate(node, {"tokens": [ROW, *rest], "order": [routes]}, [routes, *rest])


@rule(COMBINE)
def combine(node: fx.Node) -> Rule:
    def shard(local: Local) -> fx.Node:
        return local.same() if local.is_split(EXPERT) else local.same(ends=None)

    routes, rest = product((ROW, shape(node)[0]), (None, argument(node, "k"))), _features(node)
    ins: dict[str, list[Name]] = {"rows": [routes, *rest], "slots": [routes], "ends": [EXPERT]}
    if tensor_type(node).dtype == torch.bool:
        return relate(node, ins, [ROW, *rest], reduction="max", local=shard)
    return relate(node, ins, [ROW, *rest], linear=["rows"], local=shard)


@rule(EXPERT_ROWS)
def expert_rows(node: fx.Node) -> Rule:
    rest = _features(node)
    return relate(node, {"table": [EXPERT, *rest], "groups": [ROW]}, [ROW, *rest])


@rule(EXPERT_SUMS)
def expert_sums(node: fx.Node) -> Rule:
    rest = _features(node)
    return relate(node, {"rows": [ROW, *rest], "groups": [ROW], "ends": [EXPERT]}, [EXPERT, *rest])
