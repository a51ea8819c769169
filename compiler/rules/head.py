"""A head with its log-softmax. Ranks that split the classes each have a part of every row's logsumexp."""

from __future__ import annotations

from torch import fx

from shardfx.compiler.ir.graph import shape
from shardfx.compiler.ir.rule import Local, Name, Rule
from shardfx.compiler.ops.head import HEAD, HEAD_BACKWARD
from shardfx.compiler.rules.builders import relate, shape_of
from shardfx.compiler.rules.local_index import slots
from shardfx.compiler.rules.table import rule

_ROWS: list[Name] = ["row", None]
_NAMES: dict[str, list[Name]] = {
    **dict.fromkeys(("x", "grad", "logsumexp"), _ROWS),
    "weight": [None, "class"],
    "bias": ["class"],
    "target": ["row"],
}


def _shard(local: Local) -> fx.Node:
    if not local.is_split("class"):
        return local.same()
    count, ignored = shape_of(local.node, "weight")[1], local.arg("ignore_index")
    target = slots(local, local.arg("target"), "class", count, ignored=ignored)
    return local.same(target=target, ignore_index=shape(local.arg("weight"))[1])


@rule(HEAD)
def head(node: fx.Node) -> Rule:
    return relate(node, _NAMES, _ROWS, _ROWS, reduction="logsumexp", local=_shard)


@rule(HEAD_BACKWARD)
def head_backward(node: fx.Node) -> Rule:
    return relate(node, _NAMES, _ROWS, ["class", None], ["class"], local=_shard)
