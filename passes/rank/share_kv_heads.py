"""Let attention share its key and value heads, where the model has copied each for its group of queries.

    attention(q, repeat(k), repeat(v))   =>   attention(q, k, v)

The backward op then sums over each group itself. Needs a localized graph.
"""

from __future__ import annotations

import operator
from dataclasses import replace

import torch
from torch import fx

from shardfx.compiler.ir.graph import (
    argument,
    argument_names,
    body,
    call,
    info,
    result_types,
    shape,
    tensor_type,
    update,
)
from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD

aten = torch.ops.aten


def share_kv_heads(graph: fx.Graph) -> None:
    """Leaves dead nodes."""
    for node in body(graph):
        if node.target in (ATTENTION, ATTENTION_BACKWARD):
            key, value = (_before_repeat(argument(node, name)) for name in ("key", "value"))
            if key is None or value is None or shape(key)[1] != shape(value)[1]:
                continue
            if node.target is ATTENTION or _take_over_sums(node, shape(key)[1]):
                for name, source in (("key", key), ("value", value)):
                    node.update_arg(argument_names(node.target).index(name), _four_dims(source, node))


def _before_repeat(node: fx.Node) -> fx.Node | None:
    """The [batch, heads, 1, seq, dim] tensor of which `node` has each head several times in a row."""
    if node.target is not aten.reshape.default or node.all_input_nodes[0].target is not aten.expand.default:
        return None
    expanded = node.all_input_nodes[0]
    if len(shape(expanded)) != 5 or 0 in shape(expanded):
        return None
    batch, heads, group, *rest = shape(expanded)
    source = expanded.all_input_nodes[0]
    fits = shape(node) == (batch, heads * group, *rest) and shape(source) == (batch, heads, 1, *rest)
    return source if fits else None


def _four_dims(source: fx.Node, user: fx.Node) -> fx.Node:
    sizes = (*shape(source)[:2], *shape(source)[3:])
    if source.target is aten.reshape.default and shape(source.all_input_nodes[0]) == sizes:
        return source.all_input_nodes[0]
    facts = replace(info(user), type=replace(tensor_type(source), shape=sizes, stride=None))
    with user.graph.inserting_before(user):
        return call(user.graph, aten.reshape.default, (source, list(sizes)), facts)


def _take_over_sums(backward: fx.Node, heads: int) -> bool:
    """If all that happens to the key's and the value's gradients is a sum over groups, give those sums."""
    sums = {result: _group_sum(result, heads) for result in backward.users if result.args[1] in (1, 2)}
    if not all(sums.values()):
        return False
    kinds = [
        replace(kind, shape=(kind.shape[0], heads, *kind.shape[2:])) if kind and index in (1, 2) else kind
        for index, kind in enumerate(result_types(backward))
    ]
    update(backward, type=tuple(kinds))
    for result, total in sums.items():
        index = result.args[1]
        assert total is not None and isinstance(index, int)
        with backward.graph.inserting_before(total):
            summed = call(
                backward.graph, operator.getitem, result.args, replace(info(result), type=kinds[index])
            )
            total.replace_all_uses_with(
                call(backward.graph, aten.reshape.default, (summed, list(shape(total))), info(total))
            )
    return True


def _group_sum(gradient: fx.Node, heads: int) -> fx.Node | None:
    batch, count, *rest = shape(gradient)
    grouped = _only_user(gradient, aten.reshape.default)
    total = grouped and _only_user(grouped, aten.sum.dim_IntList)
    if grouped is None or total is None or shape(grouped) != (batch, heads, count // heads, *rest):
        return None
    same_dtype = tensor_type(total).dtype == tensor_type(gradient).dtype
    return total if same_dtype and list(argument(total, "dim") or ()) == [2] else None


def _only_user(node: fx.Node, target: object) -> fx.Node | None:
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].target is target else None
