"""Comparable descriptions of a graph's calls, for every place that asks if two graphs compute the same."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import body, info, placeholders

_SMALL_CONSTANT = 4096  # elements; a larger one is known by its sum


def node_key(node: fx.Node, rename: Callable[[Any], Any], arguments: Any = None) -> tuple[Any, str]:
    """Return a node's op and the text of its arguments, after `rename` has replaced each argument's leaves.

    Text tells 1, 1.0 and True apart, which `==` does not. `arguments` stands in for the node's own.
    """
    arguments = (node.args, node.kwargs) if arguments is None else arguments
    op = node.target if node.op == "call_function" else None
    return op, repr(fx.node.map_aggregate(arguments, rename))


def by_node(name: Callable[[fx.Node], Any]) -> Callable[[Any], Any]:
    """Return a `rename` for `node_key` that replaces nodes, and leaves other arguments as they are."""
    return lambda argument: name(argument) if isinstance(argument, fx.Node) else argument


def expression_digests(
    nodes: Iterable[fx.Node], leaf: Callable[[fx.Node], Hashable | None]
) -> dict[fx.Node, int]:
    """Return digests that are equal, within a process, for nodes that apply the same ops to the same leaves.

    `leaf` describes a node whose operands do not count, such as an input, and gives None for any other.
    """
    digests: dict[fx.Node, int] = {}
    rename = by_node(digests.__getitem__)
    for node in nodes:
        description = leaf(node)
        digests[node] = hash(node_key(node, rename) if description is None else description)
    return digests


def constant_key(tensor: torch.Tensor) -> Hashable:
    """Describe a real tensor by its values. One that may be sharded is known by its identity."""
    if type(tensor) is not torch.Tensor:
        return id(tensor)
    if tensor.is_meta:
        return tensor.shape
    return tensor.shape, repr((tensor if tensor.numel() <= _SMALL_CONSTANT else tensor.sum()).tolist())


def graph_digest(graph: fx.Graph, context: str) -> str:
    """Return a digest of a graph, its layouts and stages, and `context`, which is equal across processes."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def rename(argument: object) -> object:
        if isinstance(argument, fx.Node):
            return f"%{numbers[argument]}"
        return argument.type if isinstance(argument, torch.device) else argument

    digest = hashlib.sha256(context.encode())
    for node in placeholders(graph) + body(graph):
        node_info = info(node)
        kind = (node_info.type.shape, node_info.type.dtype) if hasattr(node_info.type, "shape") else None  # type: ignore[union-attr]
        op, arguments = node_key(node, rename)
        name = getattr(op, "__name__", "")
        digest.update(
            repr((name, arguments, kind, node_info.port, node_info.layout, node_info.stage)).encode()
        )
    return digest.hexdigest()
