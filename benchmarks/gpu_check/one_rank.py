"""Puts collectives into a one-rank step, so that a machine with one GPU can run NCCL."""

from __future__ import annotations

import operator
from contextlib import AbstractContextManager
from unittest import mock

import torch.distributed as dist
from torch import fx

from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.collectives import Collective, Exchange, SplitSizes, TensorSpec
from shardfx.compiler.ir.graph import call, info, outputs, placeholders, tensor_type
from shardfx.compiler.ir.verify import Dialect
from shardfx.passes import driver
from shardfx.passes.request import Context


def _keep_collectives(graph: fx.Graph, context: Context) -> None:
    """One rank needs no collectives. This pass puts them back, so that one GPU can try NCCL's transport."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in placeholders(graph):
        if info(node).port.kind == "param":
            _pass_through(node, "all_gather", first)
    for emit in outputs(graph):
        for kind in ("reduce_scatter", "all_to_all", "all_reduce"):
            _pass_through(emit.args[0], kind, emit)


def _pass_through(value: fx.Node, kind: str, anchor: fx.Node) -> None:
    graph, typed, users = value.graph, tensor_type(value), [it for it in value.users if it >= anchor]
    numel = typed.nbytes // typed.dtype.itemsize
    cut = SplitSizes((1, numel, 1), (((0, numel),),))
    send = cut if kind in ("reduce_scatter", "all_to_all") else None
    tensor_spec = TensorSpec(
        typed.shape, typed.dtype, send, cut if kind in ("all_gather", "all_to_all") else None
    )
    facts = info(value).but(port=None, overwrites=None)
    planned = Exchange(Collective(kind, ("dp",)), 0, (0,), (tensor_spec,), "gpu-check")
    with graph.inserting_before(anchor):
        start = call(graph, collectives.start, (value,), facts.but(type=None, exchange=planned))
        wait = call(graph, collectives.wait, (start,), facts.but(type=(typed,)))
        result = call(graph, operator.getitem, (wait, 0), facts)
    for user in users:
        user.replace_input_with(value, result)


def collectives_kept() -> AbstractContextManager[object]:
    at = [it.name for it in driver.PASSES].index("flatten")
    added = [driver.Pass("keep_collectives", "rank", Dialect.LOCAL, _keep_collectives)] * (
        dist.get_world_size() == 1
    )
    return mock.patch.object(driver, "PASSES", (*driver.PASSES[:at], *added, *driver.PASSES[at:]))
