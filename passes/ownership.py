"""Settle who owns which memory in a localized graph.

Lets an all-reduce overwrite an operand that nothing reads again, and copies any output that would
share memory with an input or another output: a caller may keep or change what it is given.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler import exchange, markers
from shardfx.compiler.graph import call, info, is_getitem, operands, outputs, tensor_type, update
from shardfx.passes.sources import is_view

aten = torch.ops.aten


def settle_ownership(graph: fx.Graph) -> None:
    bases = memory_bases(graph)
    _donate(graph, bases)
    taken = set()
    for emit in outputs(graph):
        value = emit.all_input_nodes[0]
        base = bases[value]
        if base.op == "placeholder" or base in taken or tensor_type(base).nbytes != tensor_type(value).nbytes:
            with graph.inserting_before(outputs(graph)[0]):
                options = {"memory_format": torch.contiguous_format}
                emit.args = (
                    call(graph, aten.clone.default, (value,), replace(info(emit), port=None), options),
                )
        else:
            taken.add(base)


def memory_bases(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each node, the node that may have allocated its memory."""
    bases: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        shares = node.op == "call_function" and is_view(node)
        bases[node] = bases[node.all_input_nodes[0]] if shares else node
    return bases


def _donate(graph: fx.Graph, bases: dict[fx.Node, fx.Node]) -> None:
    readers = defaultdict(list)
    for node in graph.nodes:
        if node.op == "call_function" and not is_view(node) and not is_getitem(node):
            for value in operands(node):
                readers[bases[value]].append(node)
    for start in graph.find_nodes(op="call_function", target=exchange.start):
        transfer = info(start).exchange
        assert transfer
        if transfer.collective.peer is None:
            parcels = tuple(
                replace(parcel, donated=_is_last_reader(start, value, bases[value], readers[bases[value]]))
                for parcel, value in zip(transfer.parcels, operands(start), strict=True)
            )
            update(start, exchange=replace(transfer, parcels=parcels))


def _is_last_reader(start: fx.Node, value: fx.Node, base: fx.Node, readers: list[fx.Node]) -> bool:
    if base.op == "placeholder" or tensor_type(base).nbytes != tensor_type(value).nbytes:
        return False
    # Another collective may still be reading after it has started.
    return readers[-1] is start and all(
        other.target not in (exchange.start, markers.emit) for other in readers[:-1]
    )
