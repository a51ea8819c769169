"""Compute on the host what attention's kernels are chosen or seeded by, so that it never waits for a GPU.

Dropout's seeds depend only on the call's key. Padding and documents are computed from an input as the caller
gave it. If that is in host memory, a mask of ones is dropped and documents become segments of the kernel.

    attention(q, k, v, ne(input, 0))   =>   attention(q, k, v, ne(the input as given, 0))
"""

from __future__ import annotations

import torch
from torch import fx

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.build import set_argument
from shardfx.compiler.ir.edit import ancestors, descendants
from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.ir.graph import (
    Port,
    TensorType,
    argument,
    body,
    call,
    info,
    remove_dead,
    set_info,
    shape,
    tensor_type,
    update,
)
from shardfx.compiler.ir.program import HOST_KEY
from shardfx.compiler.ir.queries import is_cast
from shardfx.compiler.ops.attention import ATTENTION_OPS
from shardfx.compiler.ops.random import RANDOM_BITS

aten = torch.ops.aten


def compute_on_host(graph: fx.Graph, replayed: bool) -> None:
    """Add the inputs `HOST_KEY` and `given` where needed. A CUDA graph can read neither."""
    copies: dict[fx.Node, fx.Node] = {}
    for node in (node for node in body(graph) if node.target in ATTENTION_OPS):
        if replayed and argument(node, "seeds"):
            raise CompileError(
                f"{info(node).origin} has dropout, whose seed a CUDA graph would repeat at every step. "
                "Set the model's attention dropout to 0, or leave cuda_graphs out."
            )
        if replayed:
            continue
        mask = argument(node, "mask")
        is_padding = mask and tensor_type(mask).dtype == torch.bool and shape(mask)[2] == 1
        wanted = [("seeds",), ("query_documents", "key_documents"), *[("mask",)] * bool(is_padding)]
        for names in wanted:
            values = [argument(node, name) for name in names]
            if all(values) and _can_move(chain := ancestors(values)):
                for ancestor in sorted(chain - copies.keys()):
                    copies[ancestor] = _copy(ancestor, copies)
                for name, value in zip(names, values, strict=True):
                    set_argument(node, name, copies[value])
    for node in copies.values():
        if node.target is RANDOM_BITS:
            _keep_first(node)
    remove_dead(graph)


def _can_move(chain: set[fx.Node]) -> bool:
    """Whether `chain` can run on the host.

    An input may be on either device, so a chain that starts from one must create no tensor of its own.
    """
    kinds = [port.kind for node in chain if (port := info(node).port)]
    calls = [node for node in chain if node.op != "placeholder"]
    if not all(effect_of(node.target) in ("pure", "view") for node in calls):
        return False
    return kinds == ["key"] or (kinds == ["input"] and all(node.all_input_nodes for node in calls))


def _copy(node: fx.Node, copies: dict[fx.Node, fx.Node]) -> fx.Node:
    with node.graph.inserting_before(node):
        if port := info(node).port:
            port = HOST_KEY if port.kind == "key" else Port("given", port.name)
            return set_info(node.graph.placeholder(f"host_{port.kind}"), info(node).but(port=port))
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        options = {name: value for name, value in kwargs.items() if name != "device"}
        options |= {} if node.all_input_nodes else {"device": torch.device("cpu")}
        return call(node.graph, node.target, args, info(node), options)  # type: ignore[arg-type]


def _keep_first(bits: fx.Node) -> None:
    """The kernel reads one seed, so hash only the first query's."""
    after = descendants([bits], lambda node: node.target not in ATTENTION_OPS)
    if not all(is_cast(node) or torch.Tag.pointwise in getattr(node.target, "tags", ()) for node in after):
        return
    with bits.graph.inserting_before(bits):
        firsts = [
            call(bits.graph, aten.slice.Tensor, (index, dim, 0, 1), info(bits).but(type=_one_element(index)))
            for dim, index in enumerate(argument(bits, "indices"))
        ]
    bits.update_arg(1, firsts)
    for node in after:
        update(node, type=_one_element(node))


def _one_element(node: fx.Node) -> TensorType:
    return TensorType((1,) * len(shape(node)), tensor_type(node).dtype)
