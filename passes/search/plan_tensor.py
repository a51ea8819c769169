"""Find tensor parallelism's layouts from the graph, by trying splits with the rules that propagation uses.

Each weight in turn, unless a split has reached it already, proposes the dim that becomes its product's
columns. The split is kept if it runs into no op that needs it unsplit, and soon ends in a sum at another
weight, as in Megatron's pairs. Whatever it reaches on the way is split too: keys and values, a gate, biases,
adapters. A split that ends in the loss is a vocabulary's. If much is still replicated, products without a
partner are split along their contraction.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import fx

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir.edit import ancestors, copy_graph
from shardfx.compiler.ir.graph import (
    body,
    info,
    outputs,
    phase,
    placeholders,
    remove_dead,
    shape,
    tensor_type,
)
from shardfx.compiler.ir.layout import Split, chunk
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.queries import Dependencies, is_cast, is_view, parameter_behind, parameter_under
from shardfx.compiler.rules import expansion_for
from shardfx.compiler.rules.experts import EXPERT
from shardfx.passes.prepare.decompose import expand
from shardfx.passes.sharding.propagate.state import Op, PropagationState, Rules
from shardfx.passes.sharding.propagate.worklist import Worklist, propagate_best

_AXIS = "tp"
# A projection and its adapter. A split with sums at more weights than this has run into the residual stream.
_MOST_SUMS = 2
# Of the FLOPs: so much may stay replicated before products without a partner are split.
_REPLICATED_FRACTION = 0.25
# An embedding with so many elements is split to save memory, even if it is no product's vocabulary.
_LARGE_TABLE = 2**24


@dataclass(frozen=True)
class TensorPlan:
    dims: dict[str, int]  # by parameter: the dim to split
    positions: frozenset[int]  # of the forward ops that are then split, and so of their backward ops
    summed_bytes: int  # what forward must all-reduce
    summing_layers: tuple[str, ...]  # where those sums are


def plan_tensor(
    prepared: fx.Graph, size: int, device: torch.device, hardware: Hardware, fixed: Collection[str] = ()
) -> TensorPlan:
    """Choose the parameters' dims to split over a tensor axis of `size` ranks, leaving `fixed` unsplit."""
    graph = forward_graph(prepared, device)
    params = [
        node for node in placeholders(graph) if node.users and parameter_behind(node) not in (None, *fixed)
    ]
    params.sort(key=lambda node: min(node.users))
    trials = _Trials(graph, size, hardware)
    for param in params:
        trials.pair(param)
    if trials.replicated_fraction() > _REPLICATED_FRACTION:
        for param in params:
            trials.split_alone(param)
    dims = {
        str(parameter_behind(param)): dim for param in params if (dim := trials.dim_of(param)) is not None
    }
    split = (
        op
        for op in trials.state.ops
        if op.uses(_AXIS) or any(parameter_behind(operand) in dims for operand in op.operands)
    )
    return TensorPlan(
        dims,
        frozenset(info(op.node).origin.position for op in split),
        sum(tensor_type(node).nbytes for node in trials.sums),
        tuple(dict.fromkeys(filter(None, (info(node).layer for node in trials.sums)))),
    )


class _Trials:
    def __init__(self, graph: fx.Graph, size: int, hardware: Hardware) -> None:
        # The FLOPs that a rank must save for each element that it sends, for a split to pay within a host.
        self._paying_flops = hardware.tflops * 1e3 / hardware.link_gb_per_s
        self.state = PropagationState(graph, Mesh((_AXIS,), (size,)), Rules())
        self.dependencies = Dependencies.of(graph)
        self.sums: list[fx.Node] = []  # the values that forward must all-reduce
        self._size = size
        self._flops = {node: count for node in body(graph) if (count := flops(node))}
        self._before_a_product = ancestors(
            (operand for node in self._flops for operand in node.all_input_nodes), lambda node: True
        )
        # A smaller head, like a classifier's, is not worth its collectives.
        self._usual_flops = statistics.median(self._flops.values() or [0])
        self._vocabularies: set[int] = set()
        self._by_expert: set[str | None] = set()
        self._yields: list[float] = []  # of each pair: FLOPs saved for an element sent

    def pair(self, param: fx.Node) -> None:
        for op, dim, split in self._proposals(param, columns=True):
            worklist = propagate_best(self.state, self.dependencies, param, dim, split)
            sums = _sums(worklist)
            if op.node not in self._before_a_product and self._flops[op.node] >= self._usual_flops:
                self._vocabularies.add(shape(param)[dim])
            elif not (0 < len(sums) <= _MOST_SUMS and _gets_through(worklist, info(op.node).layer)):
                worklist.undo()
            else:
                largest = max(sums, key=lambda values: sum(map(_numel, values)))
                self.sums += largest
                self._yields.append(self._saved(worklist) / (2 * sum(map(_numel, largest))))
                # A fused width is not stored as it is split, so each step would send the experts' weights.
                if (
                    all(factor_split.split != split for factor_split in op.factor_splits)
                    and shape(param)[0] % self._size == 0
                ):
                    self._by_expert.update(_expert_tables(worklist))

    def split_alone(self, param: fx.Node) -> None:
        """Try a row-parallel split of `param` without a partner, and keep it if it pays.

        An all-reduce replicates the result again, and backward gathers the gradient of the other operand.
        """
        wanted = min(self._paying_flops, statistics.median(self._yields or [0]))
        for op, dim, split in self._proposals(param, columns=False):
            worklist = Worklist(self.state, self.dependencies).to_users(param, dim, split).run()
            sums = [value for values in _sums(worklist) for value in values]
            gathered = sum(map(_numel, filter(self.dependencies.is_activation, op.operands)))
            sent = sum(map(_numel, sums)) + len(sums) * gathered
            if worklist.blocked or not sums or self._saved(worklist) < wanted * sent:
                worklist.undo()
            else:
                self.sums += sums

    def replicated_fraction(self) -> float:
        replicated = sum(self._flops.get(op.node, 0) for op in self.state.ops if not op.uses(_AXIS))
        return replicated / (sum(self._flops.values()) or 1)

    def dim_of(self, param: fx.Node) -> int | None:
        dims = {0} if parameter_behind(param) in self._by_expert else self._wanted(param)
        return dims.pop() if len(dims) == 1 else None

    def _wanted(self, value: fx.Node) -> set[int]:
        dims = set()
        for op, index in self.state.users[value]:
            own = {dim for dim, _ in op.splits(op.rule.operands[index])}
            dims |= self._wanted(op.node) if is_cast(op.node) else own
            if op.node.target is torch.ops.aten.embedding.default and (
                shape(value)[0] in self._vocabularies or (not own and _numel(value) >= _LARGE_TABLE)
            ):
                dims.add(0)
        return dims

    def _proposals(self, param: fx.Node, columns: bool) -> Iterator[tuple[Op, int, Split]]:
        """Yield each unsplit matmul that uses `param`, with a dim of `param` and its split.

        With `columns` that is the output dim, and otherwise the contracted dim.
        """
        sizes = shape(param)
        for op, index, dims in _products(self.state, param, {dim: dim for dim in range(len(sizes))}):
            others = {
                name for at, places in enumerate(op.rule.operands[:2]) if at != index for name in places
            }
            for name, place in op.rule.operands[index].items():
                kept, dim = name in op.rule.results[0], dims.get(place.dim)
                if dim is not None and (kept, name in others) == (columns, not columns):
                    if not op.uses(_AXIS) and sizes[dim] >= self._size:
                        yield op, dim, chunk(self.state.mesh, (_AXIS,), sizes[dim])[0]
                    break

    def _saved(self, worklist: Worklist) -> float:
        """Return the FLOPs that the splits in `worklist` save the busiest rank."""
        return sum(
            self._flops.get(op.node, 0) * (1 - max(factor_split.split.shard_sizes) / factor_split.split.size)
            for op, factor_split, _ in worklist.taken
        )


def forward_graph(prepared: fx.Graph, device: torch.device) -> fx.Graph:
    """A copy of the forward pass in which no bias stops a product's contraction from being split."""
    graph = copy_graph(prepared)
    graph.output_node().args = (tuple(node for node in outputs(graph) if phase(node) == "forward"),)
    remove_dead(graph)
    expand(graph, [node for node in body(graph) if flops(node) and expansion_for(node)], device)
    return graph


def _products(
    state: PropagationState, weight: fx.Node, dims: dict[int, int]
) -> Iterator[tuple[Op, int, dict[int, int]]]:
    """Yield each matmul that uses `weight`, the operand's index, and a map of its dims to the parameter's."""
    for op, index in state.users[weight]:
        if is_view(op.node) or is_cast(op.node):
            for at, value in op.results.items():
                own, result = op.rule.operands[index], op.rule.results[at]
                shared = [name for name, place in own.items() if name in result and place.dim in dims]
                yield from _products(state, value, {result[name].dim: dims[own[name].dim] for name in shared})
        elif flops(op.node):
            yield op, index, dims


def _sums(worklist: Worklist) -> list[list[fx.Node]]:
    """Return the results of the matmuls whose contracted dim is now split, grouped by weight."""
    by_weight = defaultdict(list)
    for op, factor_split, _ in worklist.taken:
        for index, value in op.results.items():
            if flops(op.node) and factor_split.factor not in op.rule.results[index]:
                by_weight[next(filter(None, map(parameter_under, op.operands)), value)].append(value)
    return list(by_weight.values())


def _gets_through(worklist: Worklist, layer: str) -> bool:
    """Whether the split is blocked by nothing but norms within `layer`.

    A norm between the two weights of a pair only adds an all-reduce of its statistics.
    """
    norms = [proposal.op.node for proposal in worklist.blocked]
    reached = (op.node for op, _, _ in worklist.taken if flops(op.node))
    return not norms or (
        all(map(expansion_for, norms)) and all(info(node).layer == layer != "" for node in (*norms, *reached))
    )


def _expert_tables(worklist: Worklist) -> Iterator[str | None]:
    for op, _, _ in worklist.taken:
        for value, places in zip(op.operands, op.rule.operands, strict=True):
            if EXPERT in places:
                yield parameter_under(value)


def _numel(value: fx.Node) -> int:
    return math.prod(shape(value))
