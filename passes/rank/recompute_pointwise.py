"""Compute cheap forward values again in backward, where a fusing backend gets them for free.

Needs a localized graph. A fused kernel is bound by memory, so it does
better to repeat a few pointwise ops on what it reads anyway than to have forward write their result out.

    s = silu(g); ...; mul(dy, s), silu_backward(dz, g)   =>   ...; mul(dy, silu(g)), silu_backward(dz, g)
"""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch import fx

from shardfx.compiler.ir.build import copy_call
from shardfx.compiler.ir.graph import TensorType, body, info, phase, remove_dead, tensor_type
from shardfx.compiler.ir.queries import is_cast, is_pointwise
from shardfx.compiler.ir.sizes import hint

_DEPTH = 3


def recompute_pointwise(graph: fx.Graph) -> None:
    for node in reversed(body(graph)):
        readers = [user for user in node.users if user.op != "output" and phase(user) == "backward"]
        if phase(node) == "backward" or not (readers and _is_cheap(node) and all(map(_fuses, readers))):
            continue
        first = min(readers)
        if any(_place(reader) != _place(first) for reader in readers):
            continue
        kept_bytes, chain = _cheapest(node, first, _DEPTH)
        if kept_bytes < hint(tensor_type(node).nbytes):
            copy = _repeat(chain, first)
            for reader in readers:
                reader.replace_input_with(node, copy)
    remove_dead(graph)


def _cheapest(node: fx.Node, reader: fx.Node, depth: int) -> tuple[int, set[fx.Node]]:
    """To compute `node` again for `reader`: the bytes that must newly be kept, and the calls to repeat."""
    total, chain = 0, {node}
    for value in node.all_input_nodes:
        if not _is_kept_anyway(value, reader):
            kept_bytes = hint(tensor_type(value).nbytes)
            if depth and _is_cheap(value) and (deeper := _cheapest(value, reader, depth - 1))[0] < kept_bytes:
                kept_bytes = deeper[0]
                chain |= deeper[1]
            total += kept_bytes
    return total, chain


def _repeat(chain: set[fx.Node], reader: fx.Node) -> fx.Node:
    near, copies = info(reader), dict[fx.Node, fx.Node]()
    with reader.graph.inserting_before(reader):
        for node in sorted(chain):
            node_info = info(node).but(moved_to=near.phase, layer=near.layer, section=near.section)
            copies[node] = copy_call(reader.graph, node, lambda value: copies.get(value, value), node_info)
    return copies[max(chain)]


def _is_kept_anyway(value: fx.Node, reader: fx.Node) -> bool:
    """Whether the value lives on until the reader's part of backward in any case."""
    return value.op == "placeholder" or any(
        user.op != "output" and (user > reader or _place(user) == _place(reader)) for user in value.users
    )


def _is_cheap(node: fx.Node) -> bool:
    seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return _fuses(node) and not seeded and isinstance(info(node).type, TensorType)


def _fuses(node: fx.Node) -> bool:
    return is_pointwise(node) or is_cast(node)


def _place(node: fx.Node) -> Hashable:
    return phase(node), info(node).section, info(node).layer
