"""Find tensor parallelism's layouts from the graph, by trying splits with the rules that propagation uses.

Each weight in turn, unless a split has reached it already, offers the dim that becomes its product's columns.
The split is kept if it runs into no op that needs it whole, and soon ends in a sum at another weight, as in
Megatron's pairs. Whatever it reaches on the way is split too: keys and values, a gate, biases, adapters.
A split that ends in the loss is a vocabulary's. Between wide layers that were split, the tokens are split.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir.edit import ancestors, copy_graph
from shardfx.compiler.ir.graph import (
    body,
    info,
    outputs,
    phase,
    placeholders,
    remove_dead,
    result_types,
    shape,
    tensor_type,
)
from shardfx.compiler.ir.layout import chunk
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.queries import Dependencies, is_cast, is_view, parameter_behind
from shardfx.compiler.rules import expansion_for
from shardfx.passes.prepare.decompose import expand
from shardfx.passes.sharding.propagate.spread import Spread, spread_best
from shardfx.passes.sharding.propagate.state import Op, PropagationState

_AXIS = "tp"
# A projection and its adapter. A split with more sums than this has run into the residual stream.
_MOST_SUMS = 2
# Sequence parallelism sends the same bytes in twice the collectives, and splits the norms and the residual
# stream. The width decides whether that pays, because the next batch may have any number of tokens.
_SEQUENCE_WIDTH = 2048


@dataclass(frozen=True)
class TensorPlan:
    dims: dict[str, int]  # by parameter: the dim to split
    positions: frozenset[int]  # of the forward ops that are then split, and so of their backward ops
    summed_bytes: int  # what forward must all-reduce
    sequence_layers: tuple[str, ...]  # the layers whose output is best split by its tokens


def plan_tensor(
    prepared: fx.Graph, size: int, device: torch.device, fixed: Collection[str] = ()
) -> TensorPlan:
    """For an axis of `size` ranks. The parameters `fixed` have layouts already, and get no other."""
    graph = _forward(prepared, device)
    state, dependencies = PropagationState(graph, Mesh((_AXIS,), (size,)), {}), Dependencies.of(graph)
    products = {node: count for node in body(graph) if (count := flops(node))}
    before_a_product = ancestors((it for node in products for it in node.all_input_nodes), lambda node: True)
    params = [node for node in placeholders(graph) if parameter_behind(node) and node.users]
    params.sort(key=lambda node: min(node.users))
    # A smaller head, like a classifier's, is not worth its collectives.
    usual_flops = statistics.median(products.values() or [0])
    vocabularies, summed_bytes, summing = set(), 0, set[str]()
    for param in (it for it in params if parameter_behind(it) not in fixed):
        for op, dim in _columns(state, param, {dim: dim for dim in range(len(shape(param)))}):
            if op.uses(_AXIS) or shape(param)[dim] < size:
                continue
            (split,) = chunk(state.mesh, (_AXIS,), shape(param)[dim])
            spread = spread_best(state, dependencies, param, dim, split)
            sums = _sums(spread)
            if op.node not in before_a_product and products[op.node] >= usual_flops:
                vocabularies.add(shape(param)[dim])
            elif spread.blocked or not 0 < len(sums) <= _MOST_SUMS:
                spread.undo()
            else:
                summed_bytes += max(tensor_type(it).nbytes for it in sums)
                summing.update(info(it).layer for it in sums)
    dims = {
        str(parameter_behind(it)): found
        for it in params
        if (found := _dim_of(state, it, vocabularies)) is not None
    }
    positions = frozenset(info(op.node).origin.position for op in state.ops if op.uses(_AXIS))
    dims = {name: dim for name, dim in dims.items() if name not in fixed}
    return TensorPlan(dims, positions, summed_bytes, _wide_layers(graph, dependencies, summing - {""}))


def _wide_layers(graph: fx.Graph, dependencies: Dependencies, layers: Collection[str]) -> tuple[str, ...]:
    """Those of `layers` that hand on floats of (rows, tokens, width), and none of fewer than two dims."""
    inputs = (node for node in placeholders(graph) if (port := info(node).port) and port.kind == "input")
    rows = {shape(node)[:1] for node in inputs}
    handed_on: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    for node in filter(dependencies.is_activation, body(graph)):
        layer = info(node).layer
        if layer in layers and any(user.op == "output" or info(user).layer != layer for user in node.users):
            handed_on[layer] += [it.shape for it in result_types(node) if it and it.dtype.is_floating_point]
    return tuple(
        layer
        for layer, shapes in handed_on.items()
        if all(len(it) >= 2 for it in shapes)
        and any(len(it) == 3 and it[:1] in rows and it[2] >= _SEQUENCE_WIDTH for it in shapes)
    )


def _forward(prepared: fx.Graph, device: torch.device) -> fx.Graph:
    """A copy of the forward pass in which no bias stops a product's contraction from being split."""
    graph = copy_graph(prepared)
    graph.output_node().args = (tuple(node for node in outputs(graph) if phase(node) == "forward"),)
    remove_dead(graph)
    expand(graph, [node for node in body(graph) if flops(node) and expansion_for(node)], device)
    return graph


def _columns(state: PropagationState, weight: fx.Node, dims: dict[int, int]) -> Iterator[tuple[Op, int]]:
    """Each product with `weight`, and the parameter's dim that only its result has. `dims` maps to those."""
    for op, index in state.users[weight]:
        for at, value in op.results.items():
            own, result = op.rule.operands[index], op.rule.results[at]
            shared = {name: place.dim for name, place in own.items() if name in result and place.dim in dims}
            if is_view(op.node) or is_cast(op.node):
                yield from _columns(
                    state, value, {result[name].dim: dims[dim] for name, dim in shared.items()}
                )
            elif flops(op.node):
                others = [places for n, places in enumerate(op.rule.operands[:2]) if n != index]
                columns = [dims[dim] for name, dim in shared.items() if not any(name in it for it in others)]
                yield from ((op, dim) for dim in columns[:1])


def _sums(spread: Spread) -> list[fx.Node]:
    """The products whose contraction the split has reached."""
    return [
        value
        for op, factor_split, _ in spread.taken
        for index, value in op.results.items()
        if flops(op.node) and factor_split.factor not in op.rule.results[index]
    ]


def _dim_of(state: PropagationState, param: fx.Node, vocabularies: set[int]) -> int | None:
    def wanted(value: fx.Node) -> set[int]:
        found = set()
        for op, index in state.users[value]:
            found |= (
                wanted(op.node)
                if is_cast(op.node)
                else {dim for dim, _ in op.splits(op.rule.operands[index])}
            )
            if op.node.target is torch.ops.aten.embedding.default and shape(value)[0] in vocabularies:
                found.add(0)
        return found

    found = wanted(param)
    return found.pop() if len(found) == 1 else None
