"""Follow dims of the inputs through the forward pass, by the op rules alone. Needs a canonical graph.

This says what a value's dims mean, where propagation says how they are best split. The spec has no say in it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping

import torch
from torch import fx

from shardfx.compiler.ir.graph import (
    Origin,
    argument,
    argument_names,
    body,
    info,
    is_getitem,
    operands,
    phase,
    result_types,
    shape,
    tensor_type,
)
from shardfx.compiler.ir.layout import REPLICATED, DimSplit, Layout, Split
from shardfx.compiler.ir.queries import Dependencies, is_cast, is_view, results_of
from shardfx.compiler.ir.rule import Rule
from shardfx.compiler.ir.sizes import hint
from shardfx.compiler.rules import rule_for
from shardfx.compiler.torch_private import OpOverload

aten = torch.ops.aten
_POSITIONAL = (
    *(aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int, aten.reshape.default),
    *(aten.flip.default, aten.roll.default),
)


def follow_rows(graph: fx.Graph, seeds: Mapping[fx.Node, Layout]) -> dict[fx.Node, Layout]:
    """Return, for each value that has the rows of `seeds`, the dims and factors in which they lie.

    Past an op that mixes rows, as BatchNorm does, a dim that kept its size is taken to have kept its meaning.
    If none did, a result has rows if its dim 0 is as long as an input's.
    """
    row_layouts = {node: layout for node, layout in seeds.items() if layout.splits}
    if not row_layouts:
        return {}
    by_size = {shape(node)[0]: layout for node, layout in reversed(row_layouts.items()) if layout.of_dim(0)}
    lost: set[fx.Node] = set()
    for node, index, result in _results(graph):
        values = operands(node)
        if info(node).port:
            guess = by_size.get(shape(node)[0]) if values[0] in lost and shape(node) else None
            layouts = [row_layouts.get(values[0], guess)]
        else:
            having = [
                (position, row_layouts[value])
                for position, value in enumerate(values)
                if value in row_layouts
            ]
            rule = rule_for(node) if having else None
            layouts = [_through(node, rule, index, position, layout) for position, layout in having]
        if known := [layout for layout in layouts if layout and layout.splits]:
            row_layouts[result] = known[0]
        elif None in layouts or not lost.isdisjoint(values):
            lost.add(result)
    return row_layouts


def find_use_of_positions(graph: fx.Graph, seeds: Mapping[fx.Node, Layout]) -> Origin | None:
    """Find the first op that depends on a row's position in the batch: it cuts, moves or indexes rows."""
    rows, activations = follow_rows(graph, seeds), Dependencies.of(graph).params
    for node in body(graph):
        value = next(iter(node.all_input_nodes), node)
        if phase(node) == "backward" or value not in rows:
            continue
        if (
            node.target in _POSITIONAL
            # Every other row is the same row on a rank and in the whole batch.
            or (node.target is aten.slice.Tensor and argument(node, "step") == 1)
            # Models read what all rows have in common, such as positions, from the first.
            or (node.target is aten.select.int and value in activations)
        ):
            rule = rule_for(node)
            # A batch of one row, such as the last of an epoch, has no order.
            ordered = [(dim, split) for dim, split in rows[value].splits if hint(split.size) > 1]
            if rule and not all(rule.factor_split(rule.operands[0], *entry) for entry in ordered):
                return info(node).origin
        indices = _indices(node)
        if any(dim in indices and _is_from_input(indices[dim]) for dim, _ in rows[value].splits):
            return info(node).origin
    return None


def _indices(node: fx.Node) -> Mapping[int, fx.Node]:
    """The index tensors of an op that indexes its first operand, by dim."""
    names = argument_names(node.target) if isinstance(node.target, OpOverload) else ()
    if node.target is aten.embedding.default:
        return {0: argument(node, "indices")}
    if "indices" in names and isinstance(indices := argument(node, "indices"), list):
        return {dim: index for dim, index in enumerate(indices) if index is not None}
    if "dim" in names and "index" in names and isinstance(index := argument(node, "index"), fx.Node):
        return {argument(node, "dim") % len(shape(node.all_input_nodes[0])): index}
    return {}


def _is_from_input(index: fx.Node) -> bool:
    """Whether the index is an integer input, or parts of one, and not positions that the graph computed."""
    while index.op != "placeholder" and (
        is_view(index) or is_cast(index) or index.target is aten.cat.default
    ):
        index = index.all_input_nodes[0]
    port = info(index).port
    return port is not None and port.kind == "input" and tensor_type(index).dtype != torch.bool


def follow_lengths(graph: fx.Graph, seeds: Mapping[fx.Node, list[DimSplit]]) -> dict[fx.Node, list[DimSplit]]:
    """Return where the dims in `seeds` lie in each value, also after a shift like `[:, 1:]` or a prefix."""
    places_of = dict(seeds)
    for node, index, result in _results(graph):
        having = [
            (position, place)
            for position, value in enumerate(operands(node))
            for place in places_of.get(value, ())
        ]
        rule = rule_for(node) if having and not info(node).port else None
        places: dict[tuple[int, int], DimSplit] = {}
        for position, place in having:
            layout = _through(node, rule, index, position, Layout((place,))) or _resized(
                node, position, *place
            )
            for dim, split in layout.splits:
                places.setdefault((dim, split.stride), (dim, split))
        places_of[result] = list(places.values())
    return places_of


def _results(graph: fx.Graph) -> Iterator[tuple[fx.Node, int, fx.Node]]:
    """Each call of forward, with the number and the node of each of its results."""
    for node in body(graph):
        if phase(node) == "forward" and not is_getitem(node):
            yield from ((node, index, result) for index, result in results_of(node))


def _through(node: fx.Node, rule: Rule | None, index: int, position: int, layout: Layout) -> Layout | None:
    """An operand's factors in the result `index`: none if the op reduces them, and None if they are lost."""
    splits = [rule and rule.factor_split(rule.operands[position], *entry) for entry in layout.splits]
    if rule and all(splits):
        placed = [entry for split in splits if split and (entry := split.on(rule.results[index]))]
        return Layout.of(placed) if len(placed) == len(splits) else REPLICATED
    kind, before = result_types(node)[index], shape(operands(node)[position])
    alike = kind and len(kind.shape) == len(before)
    return (
        layout if kind and alike and all(kind.shape[dim] == before[dim] for dim, _ in layout.splits) else None
    )


def _resized(node: fx.Node, position: int, dim: int, split: Split) -> Layout:
    """Return the layout of a dim that the op lengthens or shortens by a fixed amount, else `REPLICATED`."""
    before = shape(operands(node)[position])[dim]
    if node.target is aten.slice.Tensor:
        start, end, step = (hint(argument(node, name)) for name in ("start", "end", "step"))
        end = sys.maxsize if end is None else end
        follows = (start or 0) >= 0 and (end < 0 or end >= hint(before)) and step == 1
    elif node.target is aten.cat.default:
        follows = position == len(operands(node)) - 1
    else:
        follows = node.target is aten.constant_pad_nd.default
    if not follows or split.size != before:
        return REPLICATED
    return Layout(((dim, Split(split.axes, (shape(node)[dim],), 1)),))
