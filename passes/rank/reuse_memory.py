"""Reuse the memory of dead values. Needs a localized graph, which no later pass may rewrite.

Lets an all-reduce, a pointwise op, a kernel or an accumulation overwrite an operand that nothing reads again.
So a gradient is summed over microbatches, and then reduced, in the memory where it was first written.
Copies any output that would share memory with an input or another output: a caller may keep or change it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler.ir import bucket_ops, collectives, markers
from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.ir.graph import (
    body,
    call,
    info,
    is_getitem,
    operands,
    outputs,
    section,
    shape,
    tensor_type,
    update,
)
from shardfx.compiler.ir.inplace import OVERWRITING, POINTWISE
from shardfx.compiler.ir.queries import REARRANGEMENTS, is_pointwise, is_view, memory_bases
from shardfx.compiler.ir.schedule import SCHEDULED
from shardfx.compiler.ops.kernels import KERNELS

aten = torch.ops.aten
# The calls that read each block of memory, in order, by the node that allocated it.
_Readers = dict[fx.Node, list[fx.Node]]
_MAKERS = {
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.cat.default,
    aten.sum.dim_IntList,
    aten.embedding_dense_backward.default,
    bucket_ops.slot,
}


def reuse_memory(graph: fx.Graph, same_ops: bool) -> None:
    """Mark what may be overwritten. Ops overwrite only under `same_ops`, as that changes results' strides."""
    bases = memory_bases(graph)
    readers = _readers(graph, bases)
    _donate(graph, bases, readers)
    _donate_to_kernels(graph, bases, readers)
    if same_ops:
        _overwrite(graph, bases, readers)
    taken = set()
    for emit in outputs(graph):
        value = emit.all_input_nodes[0]
        base = bases[value]
        if base.op == "placeholder" or base in taken or tensor_type(base).nbytes != tensor_type(value).nbytes:
            with graph.inserting_before(outputs(graph)[0]):
                options = {"memory_format": torch.contiguous_format}
                emit.args = (call(graph, aten.clone.default, (value,), info(emit).but(port=None), options),)
        else:
            taken.add(base)


def _readers(graph: fx.Graph, bases: dict[fx.Node, fx.Node]) -> _Readers:
    readers = defaultdict(list)
    for node in graph.nodes:
        if node.op == "call_function" and not is_view(node) and not is_getitem(node):
            for value in operands(node):
                readers[bases[value]].append(node)
    return readers


def _overwrite(graph: fx.Graph, bases: dict[fx.Node, fx.Node], readers: _Readers) -> None:
    for node in body(graph):
        if node.target not in OVERWRITING:
            continue
        kind, values = tensor_type(node), operands(node)
        for index, value in enumerate(node.args if node.target in POINTWISE else node.args[:1]):
            if not isinstance(value, fx.Node) or shape(value) != kind.shape or not _is_dense(value):
                continue
            # An op may read the element that it writes, but not that memory in another arrangement.
            twins = [other for other in values if bases[other] is bases[value]]
            if (
                (len(twins) == 1 or (node.target in POINTWISE and set(twins) == {value}))
                and all(tensor_type(other).dtype == kind.dtype for other in values)
                and _is_last_reader(node, value, bases, readers)
            ):
                update(node, overwrites=index)
                break


def _is_dense(value: fx.Node) -> bool:
    """Whether the value is surely all of a block of memory that the program made, with no element twice."""
    while value.target in REARRANGEMENTS:
        value = value.all_input_nodes[0]
    if is_getitem(value):
        return value.all_input_nodes[0].target is collectives.wait
    return is_pointwise(value) or value.target in _MAKERS or effect_of(value.target) == "mutates"


def _donate(graph: fx.Graph, bases: dict[fx.Node, fx.Node], readers: _Readers) -> None:
    for start in graph.find_nodes(op="call_function", target=collectives.start):
        exchange = info(start).exchange
        assert exchange
        if exchange.collective.peer is None:
            pairs = zip(exchange.tensor_specs, operands(start), strict=not exchange.collective.ragged)
            tensor_specs = tuple(
                replace(tensor_spec, donated=_is_last_reader(start, value, bases, readers))
                for tensor_spec, value in pairs
            )
            update(start, exchange=replace(exchange, tensor_specs=tensor_specs))


def _donate_to_kernels(graph: fx.Graph, bases: dict[fx.Node, fx.Node], readers: _Readers) -> None:
    """Let third-party kernels write to operands that nothing reads later, instead of to copies."""
    for node in body(graph):
        if (kernel := KERNELS.get(node.target)) and kernel.written:
            values = operands(node)
            donated = [
                index
                for index in kernel.written
                if readers[bases[values[index]]].count(node) == 1
                and _is_last_reader(node, values[index], bases, readers)
            ]
            node.kwargs = {"donated": donated}


def _is_last_reader(
    reader: fx.Node, value: fx.Node, bases: dict[fx.Node, fx.Node], readers_by_base: _Readers
) -> bool:
    base, readers = bases[value], readers_by_base[bases[value]]
    if base.op == "placeholder" or tensor_type(base).nbytes != tensor_type(value).nbytes:
        return False
    if not all(_in_graph_order(other, reader) for other in readers):
        return False
    # A value that was made once must serve every microbatch that reads it.
    if len(microbatches := section(reader).microbatches) > 1 and section(base).microbatches != microbatches:
        return False
    # Another collective may still be reading after it has started.
    return readers[-1] is reader and all(
        other.target not in (collectives.start, markers.emit) for other in readers[:-1]
    )


def _in_graph_order(one: fx.Node, other: fx.Node) -> bool:
    """Whether the graph says which of two nodes runs first. A schedule mixes microbatches and stages."""
    first, second = section(one), section(other)
    if first.microbatches != second.microbatches:
        return False
    if first.task == second.task:
        return True
    return not (first.shift or second.shift) and (first.stage == second.stage or second.kind not in SCHEDULED)
