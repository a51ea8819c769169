"""Choose the ops that run in two halves, and the factor of each that is cut.

A cut starts at a collective of activations, and follows the ops' rules in both directions. It stops
at an op that cannot be cut that way, such as attention along its tokens or a norm over the batch. Of the cuts
that a collective allows, the one that reaches the most arithmetic wins: the samples if a rank has several,
and otherwise the tokens between one attention and the next. Any choice gives the right numbers.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import fx

from shardfx.compiler.cost.op_cost import flops, is_compute
from shardfx.compiler.ir import markers
from shardfx.compiler.ir.collectives import Collective
from shardfx.compiler.ir.edit import ancestors, descendants
from shardfx.compiler.ir.graph import body, info, is_getitem, operands, phase, shape
from shardfx.compiler.ir.layout import DimSplit, even_sizes, normalize_splits
from shardfx.compiler.ir.mesh import HALF, Axes
from shardfx.compiler.ir.queries import REARRANGEMENTS, Dependencies, is_cast, is_pointwise, results_of
from shardfx.compiler.ir.rule import Assignment, FactorSplit, Places, Rule
from shardfx.compiler.ir.sizes import hint
from shardfx.compiler.ops.attention import ATTENTION_OPS
from shardfx.compiler.ops.head import HEAD, HEAD_BACKWARD
from shardfx.compiler.ops.kernels import KERNELS
from shardfx.compiler.ops.routing import COMBINE, DISPATCH
from shardfx.passes.communication.plan_times import Times, carried_bytes, shard_bytes
from shardfx.passes.experts.send_routes import sending_axes
from shardfx.passes.sharding.expert_regions import ExpertRegion, find_regions

Halved = dict[fx.Node, FactorSplit]
# Of a collective's time, the part that halves hide and that nothing would hide without them.
_HIDDEN_FRACTION = 0.7


@dataclass(frozen=True)
class Halving:
    """How an op's tensors relate, and which factors are split already."""

    rule: Rule
    held: tuple[FactorSplit, ...]
    operands: tuple[tuple[fx.Node, Places], ...]
    results: tuple[tuple[fx.Node, Places], ...]

    @staticmethod
    def of(node: fx.Node) -> Halving | None:
        """Return None for a node that cannot be cut at all."""
        node_info, values = info(node), operands(node)
        if node_info.collective and node_info.collective.role != "activation":
            return None
        if node.target in (HEAD, HEAD_BACKWARD):  # halves would each hold a gradient of the large weight
            return None
        if node.target in KERNELS:  # the halves of a Function's context could not be joined
            return None
        if node_info.assignment:
            rule, held = node_info.assignment.rule, node_info.assignment.factor_splits
        elif node.target in (markers.communicate, markers.shard) or is_pointwise(node) or is_cast(node):
            # A step of a reshard, which has a layout on either side.
            sides = [Assignment.elementwise(shape(node), info(side).layout) for side in (node, *values)]
            rule, held = sides[0].rule, tuple(split for side in sides for split in side.factor_splits)
            rule = Rule(rule.sizes, rule.operands * len(values), rule.results)
        else:
            return None
        results = tuple((value, rule.results[index]) for index, value in results_of(node))
        return Halving(rule, held, tuple(zip(values, rule.operands, strict=True)), results)


def plan_halves(graph: fx.Graph, times: Times, forced: bool, data_axes: Axes) -> Halved:
    """Choose the ops to cut into two halves. Unless `forced`, cut only where that is estimated to save time.

    `data_axes` are those of the per-rank view. Its shards have other sizes, and must still run the same
    collectives with each other. So only a `forced` training step cuts those, and only for experts.
    """
    regions = find_regions(graph)
    transfers = {
        node: collective
        for node in graph.find_nodes(op="call_function", target=markers.communicate)
        if (collective := info(node).collective) and collective.role == "activation" and shape(node)
    }
    barred = {node for node, sent in transfers.items() if not set(data_axes).isdisjoint(sent.axes)}
    for region in regions:
        if axes := sending_axes(region, times.mesh, data_axes):
            sends = (*region.calls(DISPATCH), *region.calls(COMBINE))
            transfers |= dict.fromkeys(sends, Collective("all_to_all", axes))
            if set(axes) & set(data_axes) and not (forced and phase(sends[-1]) == "backward"):
                barred.update(region.ops)
    transfers = {node: sent for node, sent in transfers.items() if node not in barred}
    if not (transfers and (forced or any(_saving(times, *entry) > 0 for entry in transfers.items()))):
        return {}
    return _Planner(graph, times, regions, transfers, barred).plan(forced)


def _saving(times: Times, node: fx.Node, collective: Collective) -> float:
    """Return the most that cutting a collective can save. Its latency is paid twice."""
    latency = times.transfer(collective, 0)
    sending = times.transfer(collective, carried_bytes(node)) - latency
    return _HIDDEN_FRACTION * sending - latency


class _Planner:
    def __init__(
        self,
        graph: fx.Graph,
        times: Times,
        regions: list[ExpertRegion],
        transfers: Mapping[fx.Node, Collective],
        barred: set[fx.Node],
    ) -> None:
        self._times, self._transfers, self._barred = times, transfers, barred
        self._all_regions = regions
        self._regions = {node: region for region in regions for node in region.ops}
        self._dependencies = Dependencies.of(graph)
        self._flops = {node: count for node in body(graph) if (count := flops(node))}
        self._ops = {node: op for node in body(graph) if (op := Halving.of(node))}

    def plan(self, forced: bool) -> Halved:
        halved: Halved = {}
        # Nothing waits for a collective that only leads to an output.
        for seed in sorted(ancestors(self._flops).intersection(self._transfers)):
            if seed not in self._barred and (best := self._best(seed)):
                self._barred.update(best)
                self._trim(best)
                if forced or self._pays(best):
                    halved |= best
        if halved:
            self._add_constants(halved)
        return halved

    def _best(self, seed: fx.Node) -> Halved:
        tried: set[tuple[fx.Node, DimSplit]] = set()
        options = (self._propagate(*start, tried) for start in self._starts(seed) if start not in tried)
        return max(
            (option for option in options if seed in option),
            key=lambda option: sum(self._flops.get(node, 0) for node in option),
            default={},
        )

    def _starts(self, seed: fx.Node) -> Iterator[tuple[fx.Node, DimSplit]]:
        """Yield each way to halve a rank's shard of the seed. Its reshapes show where samples begin."""

        def keeps_values(node: fx.Node) -> bool:
            return node in self._ops and (node.target in REARRANGEMENTS or not info(node).assignment)

        source = seed.all_input_nodes[0]
        near = ancestors([source], keeps_values) | descendants([seed, *seed.users], keeps_values)
        near |= {source, seed, *(value for node in near for value in node.all_input_nodes)}
        values = sorted(filter(self._dependencies.is_activation, near))
        for value in sorted(values, key=lambda value: -len(shape(value))):
            for dim, size in enumerate(shape(value)):
                run = min((split.stride for split in info(value).layout.of_dim(dim)), key=hint, default=size)
                if hint(run) > 1:
                    (split,) = normalize_splits(self._times.mesh, (HALF,), even_sizes(run, 2))
                    yield value, (dim, split)

    def _propagate(self, start: fx.Node, start_cut: DimSplit, tried: set[tuple[fx.Node, DimSplit]]) -> Halved:
        halved: Halved = {}
        cuts, queue = {start: start_cut}, deque([start])
        while queue:
            value = queue.popleft()
            for node in (_maker(value), *value.users):
                if node in halved or node in self._barred or (op := self._ops.get(node)) is None:
                    continue
                tensors = (*op.operands, *op.results)
                places = next(places for other, places in tensors if other is value)
                if (factor := op.rule.factor_split(places, *cuts[value])) and self._admits(node, factor):
                    halved[node] = factor
                    for other, places in tensors:
                        cut = other not in cuts and factor.on(places)
                        if cut and self._dependencies.is_activation(other):
                            cuts[other] = cut
                            queue.append(other)
        tried.update(cuts.items())
        for region in self._all_regions:
            if not halved.keys().isdisjoint(region.ops) and not self._is_cut_alike(region, halved):
                halved = {node: cut for node, cut in halved.items() if self._regions.get(node) is not region}
        return halved

    def _admits(self, node: fx.Node, factor: FactorSplit) -> bool:
        op, name = self._ops[node], factor.factor
        if not all(held.split.fits_with(factor.split) for held in op.held if held.factor == name):
            return False
        if node.target in ATTENTION_OPS and name in ("query", "key"):
            return False
        if any(name in places and self._dependencies.is_weight(value) for value, places in op.operands):
            return False
        # A half that reads all of an activation would have to wait for the other half.
        if any(
            name not in places and len(places) > 1 and self._dependencies.is_activation(value)
            for value, places in op.operands
        ):
            return False
        sums = [value for value, places in op.results if name not in places]
        if not sums or node in self._regions:
            return True
        # Two gradients of an embedding would cost more than joining its operands. A matmul adds in place.
        joined_bytes = sum(shard_bytes(value) for value, places in op.operands if name in places)
        is_cheap = node.target is torch.ops.aten.mm.default or sum(map(shard_bytes, sums)) <= joined_bytes
        return op.rule.reduction == "sum" and is_cheap

    def _is_cut_alike(self, region: ExpertRegion, halved: Halved) -> bool:
        """Whether all of the region is cut one way. Each half sorts its own routes, so they cannot meet."""
        if not all(node in halved for node in region.ops):
            return False
        result_cuts = {
            value: halved[node].on(places) for node in region.ops for value, places in self._ops[node].results
        }
        return all(
            halved[node].on(places) == result_cuts[value]
            for node in region.ops
            for value, places in self._ops[node].operands
            if value in region.values
        )

    def _trim(self, halved: Halved) -> None:
        """Do not cut the views and casts at the borders, where later passes look for patterns."""
        unary = [
            node
            for node in sorted(halved)
            if len(self._ops[node].operands) == 1 and node not in self._regions and not info(node).collective
        ]
        for node in unary:
            if _maker(node.all_input_nodes[0]) not in halved:
                del halved[node]
        for node in reversed(unary):
            results = [value for value, _ in self._ops[node].results]
            grows = sum(map(_numel, results)) >= _numel(node.all_input_nodes[0])
            if grows and not any(user in halved for value in results for user in value.users):
                halved.pop(node, None)

    def _add_constants(self, halved: Halved) -> None:
        """Also halve masks and random bits that only halves read, so that they fuse with their readers."""
        for node, op in reversed(self._ops.items()):
            if node in self._dependencies.params or not info(node).assignment or op.results[0][0] is not node:
                continue
            wishes = {
                halved[user].on(places) if user in halved else None
                for user in node.users
                for value, places in (self._ops[user].operands if user in halved else [(node, {})])
                if value is node
            }
            if len(wishes) == 1 and (cut := wishes.pop()) and node not in self._barred:
                factor = op.rule.factor_split(op.results[0][1], *cut)
                if factor and self._admits(node, factor):
                    halved[node] = factor

    def _pays(self, halved: Halved) -> bool:
        times, hardware = self._times, self._times.hardware
        saving = sum(_saving(times, node, sent) for node, sent in self._transfers.items() if node in halved)
        extra_bytes = launches = 0
        for node, factor in halved.items():
            op = self._ops[node]
            if is_compute(node) and not info(node).collective:
                launches += 1
                # Both halves read an operand that is not cut. Their terms of a sum are written, and added.
                extra_bytes += sum(shard_bytes(x) for x, places in op.operands if factor.factor not in places)
            for value, places in op.results:
                if factor.factor not in places or not all(user in halved for user in value.users):
                    extra_bytes += 2 * shard_bytes(value)
        hidden = min(saving, _HIDDEN_FRACTION * sum(map(times.compute, halved)))
        extra_seconds = times.traffic(extra_bytes) * (1 + hardware.packing)
        return hidden > extra_seconds + launches * hardware.launch_us * 1e-6


def _maker(value: fx.Node) -> fx.Node:
    return value.all_input_nodes[0] if is_getitem(value) else value


def _numel(value: fx.Node) -> int:
    return math.prod(map(hint, shape(value)))
