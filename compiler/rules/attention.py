"""Attention. Query heads are (key heads) x (group), and every query needs all the keys."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler.ir.effects import declare
from shardfx.compiler.ir.graph import TensorType, argument, shape, tensor_type
from shardfx.compiler.ir.layout import Split
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.rule import Local, Name, Rule
from shardfx.compiler.ir.sizes import Size
from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD
from shardfx.compiler.ops.attention.problem import hide
from shardfx.compiler.rules.builders import aten, product, relate, shape_of
from shardfx.compiler.rules.table import rule


@declare("pure")
def limited_mask(
    queries: torch.Tensor, keys: int, behind: int | None, ahead: int | None, mask: torch.Tensor | None
) -> torch.Tensor:
    """Return `mask` with the keys outside each query's window hidden too. `queries` are positions."""
    distance = (torch.arange(keys, device=queries.device) - queries[:, None])[None, None]
    mask = mask if ahead is None else hide(mask, distance <= ahead)
    mask = mask if behind is None else hide(mask, distance >= -behind)
    assert mask is not None
    return mask


def _is_limited(node: fx.Node) -> bool:
    return any(argument(node, name) is not None for name in ("behind", "ahead"))


def _shard(local: Local) -> fx.Node:
    """Return this rank's attention call, with its window shifted to count from this rank's first query."""
    if not (_is_limited(local.node) and local.is_split("query")):
        return local.same()
    positions, behind, ahead = local.positions("query"), local.arg("behind"), local.arg("ahead")
    if positions.target is aten.arange.start and isinstance(first := positions.args[0], int | Size):
        return local.same(
            behind=None if behind is None else behind - first, ahead=None if ahead is None else ahead + first
        )
    mask, queries, keys = local.arg("mask"), shape(local.arg("query"))[2], shape(local.arg("key"))[2]
    given = TensorType((1, 1), torch.bool) if mask is None else tensor_type(mask)
    kind = TensorType((*given.shape[:2], queries, keys), given.dtype)
    mask = local.prepare(kind, limited_mask, positions, keys, behind, ahead, mask)
    return local.same(mask=mask, behind=None, ahead=None)


def _names(node: fx.Node, query: Name) -> dict[str, list[Name]]:
    heads, shared = shape_of(node, "query")[1], shape_of(node, "key")[1]
    rows: list[Name] = ["batch", product(("head", shared), ("group", heads // max(shared, 1))), query]
    return {
        **{
            name: [*rows, None]
            for name in ("query", "mask", "query_documents", "key_documents", "out", "grad")
        },
        **{name: ["batch", "head", None, None] for name in ("key", "value")},
        **dict.fromkeys(("seeds", "logsumexp"), rows),
    }


@rule(ATTENTION)
def attention(node: fx.Node) -> Rule:
    names = _names(node, "query")
    return relate(node, names, names["out"], names["logsumexp"], local=_shard)


@rule(ATTENTION_BACKWARD)
def attention_backward(node: fx.Node) -> Rule:
    # The mask's gradient has the mask's shape, which writing the limits into it could change.
    reshaped = _is_limited(node) and argument(node, "mask_grad") and 1 in shape_of(node, "mask")[2:]
    names = _names(node, None if reshaped else "query")
    return relate(node, names, *(names[name] for name in ("query", "key", "value", "mask")), local=_shard)


def ring_rule(node: fx.Node, axes: Axes) -> Rule:
    """Return the rule for ring attention, whose keys are also split over `axes` and visit every rank."""
    names = _names(node, "query")
    names["key"] = names["value"] = ["batch", "head", "key", None]
    results = ("out", "logsumexp") if node.target is ATTENTION else ("query", "key", "value")
    return relate(node, names, *(names[name] for name in results), complete=frozenset(axes))


def ring_steps(node: fx.Node, queries: Split, keys: Split) -> int:
    """How many ranks' keys a rank needs. A window reaches only a few ranks back."""
    count, behind, ahead = len(keys.shard_sizes), argument(node, "behind"), argument(node, "ahead")
    if behind is None or ahead is None or ahead > 0 or queries != keys:
        return count
    for steps in range(1, count):
        if all(behind <= (steps - 1) * shard_size * keys.stride for shard_size in keys.shard_sizes):
            return steps
    return count


def ring_block(local: Local, queries: Split, keys: Split, step: int) -> fx.Node:
    """Return this rank's attention call for the keys of the rank `step` places before it in the ring.

    The splits are either contiguous or striped.
    """
    count, member = len(keys.shard_sizes), local.member(keys.axes)
    source, gap = (member - step) % count, 1 if keys.extent == shape_of(local.node, "key")[2] else count
    first_query, first_key = (
        sum(split.shard_sizes[:index]) * split.stride for split, index in ((queries, member), (keys, source))
    )
    behind, ahead, held = local.arg("behind"), local.arg("ahead"), shape(local.arg("key"))[2]
    changed = {
        "behind": None if behind is None else (behind - first_query + first_key) // gap,
        "ahead": None if ahead is None else (ahead + first_query - first_key) // gap,
    }
    for name in ("mask", "key_documents"):
        if (full := local.arg(name)) is not None and shape(full)[3] != 1:
            kind = replace(tensor_type(full), shape=(*shape(full)[:3], held))
            changed[name] = local.prepare(
                kind, aten.slice.Tensor, full, 3, first_key, first_key + held * gap, gap
            )
    if (seeds := local.arg("seeds")) is not None:
        changed["seeds"] = local.prepare(tensor_type(seeds), aten.bitwise_xor.Scalar, seeds, step << 20)
    return local.same(**changed, **{"partial": True} if local.node.target is ATTENTION else {})
