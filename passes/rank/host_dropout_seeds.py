"""Compute the seeds of attention's dropout on the host.

A GPU's fused attention kernels take their seed from the host. Reading it from the device would make the host
wait there in every layer. Seeds depend only on the call's key, so the host can work them out for itself.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.edit import ancestors
from shardfx.compiler.ir.graph import argument, argument_names, body, call, info, remove_dead, set_info
from shardfx.compiler.ir.program import HOST_KEY
from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD


def _seeded_attentions(graph: fx.Graph) -> list[fx.Node]:
    attentions = (node for node in body(graph) if node.target in (ATTENTION, ATTENTION_BACKWARD))
    return [node for node in attentions if argument(node, "seeds") is not None]


def host_dropout_seeds(graph: fx.Graph, replayed: bool) -> None:
    """Adds the input `HOST_KEY` if it is needed."""
    copies: dict[fx.Node, fx.Node] = {}
    for attention in _seeded_attentions(graph):
        if replayed:
            raise CompileError(
                f"{info(attention).origin} has dropout, whose seed a CUDA graph would repeat at every step. "
                "Set the model's attention dropout to 0, or leave cuda_graphs out."
            )
        seeds = argument(attention, "seeds")
        chain = sorted(ancestors([seeds], lambda node: node not in copies))
        if not all(map(_needs_only_the_key, chain)):
            continue
        for node in chain:
            if node.op == "placeholder":
                with graph.inserting_before(node):
                    copies[node] = set_info(graph.placeholder("host_key"), replace(info(node), port=HOST_KEY))
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
                options = {**kwargs, "device": torch.device("cpu")} if "device" in kwargs else kwargs
                with graph.inserting_before(node):
                    copies[node] = call(graph, node.target, args, info(node), options)  # type: ignore[arg-type]
        attention.update_arg(argument_names(attention.target).index("seeds"), copies[seeds])
    remove_dead(graph)


def _needs_only_the_key(node: fx.Node) -> bool:
    port = info(node).port
    return port.kind == "key" if port else node.target is not collectives.wait
