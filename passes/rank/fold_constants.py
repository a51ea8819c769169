"""Compute once, on the rank's device, what depends on no input: positions, masks, index tables.

Small values become constants of the program. A mask that turns out to be causal, or to hide nothing, is
dropped whatever its size, because the fastest attention kernels take no mask.

    attention(q, k, v, where(rows >= columns, 0, -inf))   =>   attention(q, k, v, causal=True)
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir import bucket_ops, collectives, markers
from shardfx.compiler.ir.edit import ancestors
from shardfx.compiler.ir.graph import (
    Port,
    TensorType,
    argument,
    argument_names,
    body,
    info,
    remove_dead,
    set_info,
    shape,
)
from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD

# Every cached step keeps its constants for good.
_VALUE_LIMIT_BYTES = 2**20
_TOTAL_LIMIT_BYTES = 8 * 2**20


def fold(graph: fx.Graph, device: torch.device) -> dict[str, torch.Tensor]:
    """Gives the values of the new `constant` ports."""
    known = _known(graph, device)
    masks = [node for node in known if any(_mask_of(user) is node for user in node.users)]
    for node, value in _evaluate(masks):
        _drop_mask(node, value)
    remove_dead(graph)

    known, wanted, room = _known(graph, device), [], _TOTAL_LIMIT_BYTES
    for node in known:
        kind = info(node).type
        is_last = any(user not in known for user in node.users) and node.all_input_nodes
        if is_last and isinstance(kind, TensorType) and kind.nbytes <= min(room, _VALUE_LIMIT_BYTES):
            wanted.append(node)
            room -= kind.nbytes
    constants: dict[str, torch.Tensor] = {}
    for node, value in list(_evaluate(wanted)):
        port = Port("constant", f"folded {len(constants)}")
        constants[port.name] = value.clone(memory_format=torch.contiguous_format)
        with graph.inserting_before(next(iter(graph.nodes))):
            facts = replace(info(node), port=port, overwrites=None)
            node.replace_all_uses_with(set_info(graph.placeholder("folded"), facts))
    remove_dead(graph)
    return constants


def _known(graph: fx.Graph, device: torch.device) -> dict[fx.Node, None]:
    """The calls that give the same at every step, in order. A user's op might not, whatever its operands."""
    known: dict[fx.Node, None] = {}
    for node in body(graph):
        pure = getattr(node.target, "namespace", "aten") == "aten"
        pure &= torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ())
        pure &= node.target not in (*collectives.COMMUNICATION, markers.emit, bucket_ops.slot)
        elsewhere = getattr(node.kwargs.get("device"), "type", device.type) != device.type
        if pure and not elsewhere and all(value in known for value in node.all_input_nodes):
            known[node] = None
    return known


def _evaluate(wanted: list[fx.Node]) -> Iterator[tuple[fx.Node, torch.Tensor]]:
    """Each value in turn, holding no more memory than a step would."""
    order, chosen = sorted(ancestors(wanted, lambda node: True)), set(wanted)
    last_users = {value: node for node in order for value in node.all_input_nodes}
    values: dict[fx.Node, Any] = {}
    for node in order:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        assert callable(node.target)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            values[node] = node.target(*args, **kwargs)
        if node in chosen:
            yield node, values[node]
        for value in (node, *node.all_input_nodes):
            if last_users.get(value, node) is node:
                del values[value]


def _mask_of(node: fx.Node) -> fx.Node | None:
    mask: fx.Node | None = argument(node, "mask") if node.target in (ATTENTION, ATTENTION_BACKWARD) else None
    return mask


def _drop_mask(node: fx.Node, mask: torch.Tensor) -> None:
    users = [user for user in node.users if _mask_of(user) is node]
    if any(user.target is ATTENTION_BACKWARD and argument(user, "mask_grad") for user in users):
        return
    visible = mask if mask.dtype == torch.bool else mask == 0
    if mask.dtype != torch.bool and not bool((visible | (mask == -math.inf)).all()):
        return
    hides = not bool(visible.all())
    if hides and not bool((visible == visible.new_ones(mask.shape[2:]).tril()).all()):
        return
    for user in users:
        # A mask that is broadcast over queries or keys only looks causal.
        if not hides or tuple(shape(argument(user, name))[2] for name in ("query", "key")) == mask.shape[2:]:
            names = argument_names(user.target)
            user.update_arg(names.index("mask"), None)
            user.update_arg(names.index("causal"), hides or argument(user, "causal"))
