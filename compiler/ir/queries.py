"""Questions that several passes ask about nodes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir import bucket_ops, collectives, markers
from shardfx.compiler.ir.collectives import Collective
from shardfx.compiler.ir.constraint import CONSTRAIN
from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.ir.graph import (
    Port,
    info,
    is_getitem,
    section,
    tensor_type,
)
from shardfx.compiler.ir.schedule import PerMicrobatch, Section

aten = torch.ops.aten
REARRANGEMENTS = (aten.reshape.default, aten.permute.default)
_SOURCES = {"param": "param", "input": "input", "result_grad": "input"}


@dataclass(frozen=True)
class Dependencies:
    """Which kinds of graph input each value depends on."""

    params: frozenset[fx.Node]  # the nodes that depend on a parameter
    inputs: frozenset[fx.Node]  # the nodes that depend on an input

    @staticmethod
    def of(graph: fx.Graph) -> Dependencies:
        dependents: dict[str, set[fx.Node]] = {"param": set(), "input": set()}
        for node in graph.nodes:
            port = info(node).port if node.op == "placeholder" else None
            for kind, nodes in dependents.items():
                if (port and _SOURCES.get(port.kind) == kind) or not nodes.isdisjoint(node.all_input_nodes):
                    nodes.add(node)
        return Dependencies(frozenset(dependents["param"]), frozenset(dependents["input"]))

    def is_weight(self, node: fx.Node) -> bool:
        return node in self.params and node not in self.inputs

    def is_activation(self, node: fx.Node) -> bool:
        return node in self.params and node in self.inputs


def is_view(node: fx.Node) -> bool:
    """Whether the node's value may share memory with its first operand."""
    if is_getitem(node):
        return is_view(node.all_input_nodes[0])
    return effect_of(node.target) == "view"


def is_pointwise(node: fx.Node) -> bool:
    """Whether this is an op of torch's that makes each element from the same element of each operand."""
    tagged = getattr(node.target, "namespace", "") == "aten" and torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]
    return tagged and not is_view(node)


def is_cast(node: fx.Node) -> bool:
    return node.target is aten._to_copy.default


def port_of(node: fx.Node) -> Port:
    port = info(node).port
    assert port, f"{node} is neither an input nor an output"
    return port


def results_of(node: fx.Node) -> list[tuple[int, fx.Node]]:
    """Return the index and the node of each result that is used. An op with one result is its own."""
    getitems: list[tuple[Any, fx.Node]] = [(user.args[1], user) for user in node.users if is_getitem(user)]
    return getitems or [(0, node)]


def same_type(one: fx.Node, other: fx.Node) -> bool:
    """Whether two tensors have the same shape and dtype. Their strides may differ."""
    first, second = tensor_type(one), tensor_type(other)
    return (first.shape, first.dtype) == (second.shape, second.dtype)


def sum_terms(node: fx.Node) -> list[fx.Node]:
    """Return `[a, b]` if the node is `a + b` for two different tensors of one type, and else `[]`."""
    terms = node.all_input_nodes if node.target is aten.add.Tensor and not node.kwargs else []
    return terms if len(terms) == 2 and same_type(*terms) else []


def leads_out(node: fx.Node) -> bool:
    """Whether the value only has to be rearranged, cast or added to others to be a parameter's gradient."""
    while len(node.users) == 1:
        node = next(iter(node.users))
        if node.target not in (*REARRANGEMENTS, aten.add.Tensor, aten._to_copy.default):
            port = info(node).port if node.op != "output" else None
            return port is not None and port.kind == "grad"
    return False


def parameter_behind(node: fx.Node) -> str | None:
    """The parameter that `node` is, or is a cast of."""
    if is_cast(node):
        node = node.all_input_nodes[0]
    port = info(node).port
    return port.name if node.op == "placeholder" and port and port.kind == "param" else None


def collective_of(node: fx.Node) -> Collective:
    collective = info(node).collective
    assert collective, f"{node} does not communicate"
    return collective


def is_constraint(node: fx.Node) -> bool:
    return node.target is CONSTRAIN


def only_renames(node: fx.Node) -> bool:
    """Whether the node only gives another name or shape to memory that exists."""
    return is_getitem(node) or effect_of(node.target) == "view" or node.target is bucket_ops.slot


def memory_bases(graph: fx.Graph, through_writes: bool = False) -> dict[fx.Node, fx.Node]:
    """For each node, the node that may have allocated its memory.

    A bucket's slot and the result of a write count as memory of their own, unless `through_writes` is set.
    """
    bases: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        writes = through_writes and (node.target is bucket_ops.slot or effect_of(node.target) == "mutates")
        shares = node.op == "call_function" and (writes or is_view(node))
        bases[node] = bases[node.all_input_nodes[0]] if shares else node
    return bases


def block_place(node: fx.Node) -> tuple[Section, str, int] | None:
    """Return a key that is equal for neighbouring nodes of one block, or None for a node between blocks."""
    if is_getitem(node):
        return block_place(node.all_input_nodes[0])
    between = node.target in collectives.COMMUNICATION or node.target is markers.emit
    return None if between else (section(node), info(node).layer, info(node).tile)


def varies_by_microbatch(node: fx.Node) -> bool:
    """Whether the node takes a number from the host that differs between microbatches."""
    return any(isinstance(arg, PerMicrobatch) for arg in node.args)


def parameter_under(value: fx.Node) -> str | None:
    """The parameter that `value` is, or is a view or a cast of."""
    while value.op == "call_function" and (is_view(value) or is_cast(value)):
        value = value.all_input_nodes[0]
    return parameter_behind(value)
