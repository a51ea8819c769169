"""Attention. Query heads are (key heads) x (group), and every query needs all the keys."""

from __future__ import annotations

import math

import torch
from torch import fx

from shardfx.compiler.ir.graph import TensorType, argument, shape, tensor_type
from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD
from shardfx.compiler.rules.builders import product, relate, shape_of
from shardfx.compiler.rules.rule import Local, Name, Rule
from shardfx.compiler.rules.table import rule


def causal_mask(queries: torch.Tensor, keys: int, mask: torch.Tensor | None) -> torch.Tensor:
    """`mask`, also hiding the keys that come after each of the positions `queries`."""
    visible = (queries[:, None] >= torch.arange(keys, device=queries.device))[None, None]
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else mask.where(visible, -math.inf)


def _shard(local: Local) -> fx.Node:
    """The kernel would take this rank's first query to be the sequence's first."""
    if not (local.arg("causal") and local.is_split("query")):
        return local.same()
    mask, queries, keys = local.arg("mask"), shape(local.arg("query"))[2], shape(local.arg("key"))[2]
    given = TensorType((1, 1), torch.bool) if mask is None else tensor_type(mask)
    kind = TensorType((*given.shape[:2], queries, keys), given.dtype)
    return local.same(
        mask=local.prepare(kind, causal_mask, local.positions("query"), keys, mask), causal=False
    )


def _names(node: fx.Node, query: Name) -> dict[str, list[Name]]:
    heads, shared = shape_of(node, "query")[1], shape_of(node, "key")[1]
    rows: list[Name] = ["batch", product(("head", shared), ("group", heads // max(shared, 1))), query]
    return {
        **{name: [*rows, None] for name in ("query", "mask", "out", "grad")},
        **{name: ["batch", "head", None, None] for name in ("key", "value")},
        **dict.fromkeys(("seeds", "logsumexp"), rows),
    }


@rule(ATTENTION)
def attention(node: fx.Node) -> Rule:
    names = _names(node, "query")
    return relate(node, names, names["out"], names["logsumexp"], local=_shard)


@rule(ATTENTION_BACKWARD)
def attention_backward(node: fx.Node) -> Rule:
    # The mask's gradient has the mask's shape, which joining a causal mask to it could change.
    reshaped = argument(node, "causal") and argument(node, "mask_grad") and 1 in shape_of(node, "mask")[2:]
    names = _names(node, None if reshaped else "query")
    return relate(node, names, *(names[name] for name in ("query", "key", "value", "mask")), local=_shard)
