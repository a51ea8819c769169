"""Give all ops on one layer's sorted rows the same split of tokens, and of experts.

Runs inside propagation, once the splits have reached all ops. Experts are split as their weights are. Where
one axis splits both tokens and experts, the tokens are sent, by one of two methods:

| method     | each rank                                                | sorted rows                    |
|------------|----------------------------------------------------------|--------------------------------|
| gather     | takes all tokens, and leaves a partial sum of its routes | all routes', its experts' first |
| all_to_all | is sent the routes of its experts                        | those, as many as they are     |
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.ir.edit import descendants
from shardfx.compiler.ir.graph import argument, info, shape, tensor_type
from shardfx.compiler.ir.layout import Layout, Split, axes_of, coarsened_to, fuse
from shardfx.compiler.ir.mesh import MICROBATCH, Axes, Mesh
from shardfx.compiler.ir.queries import REARRANGEMENTS, Dependencies, is_pointwise, parameter_behind
from shardfx.compiler.ir.rule import FactorSplit, Places, splits_of
from shardfx.compiler.ir.sizes import hint
from shardfx.compiler.ops.grouped import GROUPED_MM, GROUPED_OUTER
from shardfx.compiler.ops.routing import COMBINE, DISPATCH, EXPERT_SUMS, SORT_ROUTES
from shardfx.compiler.rules.builders import aten
from shardfx.compiler.rules.experts import EXPERT, is_routed
from shardfx.compiler.spec import ExpertMethod, Experts
from shardfx.passes.sharding.expert_regions import ExpertRegion, find_regions
from shardfx.passes.sharding.propagate.defer_sums import defer_sums
from shardfx.passes.sharding.propagate.state import Op, PropagationState
from shardfx.passes.sharding.propagate.worklist import Proposal, Worklist

Splits = tuple[Split, ...]
_HOST_SYNC_US = 90.0  # for the host to read the sizes and queue work again
_CHEAP = (*REARRANGEMENTS, aten.expand.default, aten._to_copy.default, aten.sum.dim_IntList)


class TokenDispatchPolicy(NamedTuple):
    """What decides how tokens reach their experts."""

    method: ExpertMethod | None  # as the spec asks
    # The memory traffic that takes as long as learning an all-to-all's sizes. Infinite if a step cannot wait.
    wait_bytes: float
    manual_axes: Axes  # along which each rank has tokens of its own, in the per-rank view

    @staticmethod
    def on(
        hardware: Hardware, asked: Experts | None, replayed: bool, manual_axes: Axes
    ) -> TokenDispatchPolicy:
        if asked and asked.method == "all_to_all" and replayed:
            raise asked.span.error(
                "an all-to-all learns its sizes from the device, which cuda_graphs=True cannot replay",
                "Write method=gather, or leave cuda_graphs out.",
            )
        wait_bytes = (_HOST_SYNC_US + hardware.latency_us) * 1e3 * hardware.memory_gb_per_s
        return TokenDispatchPolicy(
            asked.method if asked else None, math.inf if replayed else wait_bytes, manual_axes
        )


def place_experts(
    graph: fx.Graph,
    state: PropagationState,
    dependencies: Dependencies,
    params: Mapping[str, Layout],
    dispatch_policy: TokenDispatchPolicy,
) -> None:
    regions = find_regions(graph)
    if not regions:
        return
    ops = {op.node: op for op in state.ops}
    layers = [_Layer(region, ops, state, params, dispatch_policy.manual_axes) for region in regions]
    for layer in layers:
        layer.place(dispatch_policy.method, dispatch_policy.wait_bytes)
    # The gradients of experts are no longer partial sums over their axes, but split like the weights.
    defer_sums(state)
    worklist = Worklist(state, dependencies)
    for node in (node for region in regions for node in region.ops):
        if node.target in (GROUPED_OUTER, EXPERT_SUMS):
            for dim, split in ops[node].splits(ops[node].rule.results[0]):
                worklist.to_users(node, dim, split)
    worklist.run()


def unrouted(graph: fx.Graph, blocked: Iterable[Proposal]) -> set[fx.Node]:
    """The grouped matmuls that a split could not reach, because their routing was not recognised."""
    products = {
        node for node in graph.find_nodes(op="call_function", target=GROUPED_MM) if not is_routed(node)
    }
    stopped = (proposal.op.node for proposal in blocked if proposal.dim == 0)
    return products and products & descendants(stopped)


def _axes(splits: Iterable[Split]) -> set[str]:
    return set(axes_of(splits))


def _are_runs(splits: Splits, count: int, mesh: Mesh) -> bool:
    """Whether each rank has one run of the experts, in the order of the ranks."""
    run = fuse(splits) if splits else None
    return bool(run and run.extent == count and run.axes == mesh.ordered(set(run.axes) - {MICROBATCH}))


def _without(splits: Splits, axes: set[str], mesh: Mesh) -> Splits:
    """Return the parts of `splits` that use none of `axes`."""
    return tuple(coarse for split in splits for coarse in coarsened_to(split, set(mesh.axes) - axes, mesh))


class _Layer:
    def __init__(
        self,
        region: ExpertRegion,
        ops: Mapping[fx.Node, Op],
        state: PropagationState,
        params: Mapping[str, Layout],
        manual_axes: Axes,
    ) -> None:
        self._manual_axes = set(manual_axes)
        self.region, self._state = region, state
        self._ops = [ops[node] for node in region.ops]
        self._lead = max(region.calls(DISPATCH), key=lambda node: argument(node, "k"))
        self.experts: Splits = ()
        for node in region.calls(GROUPED_MM)[:1]:
            weights = argument(node, "matrices")
            name = parameter_behind(weights)
            layout = state.layout(weights) or (params[name] if name else Layout())
            if _are_runs(layout.of_dim(0), shape(weights)[0], state.mesh):
                self.experts = layout.of_dim(0)
        # An axis that splits the experts' features, as under sequence parallelism, cannot split rows too.
        grouped = (ops[node] for node in region.calls(GROUPED_MM))
        taken = _axes(split for op in grouped for split in splits_of(op.factor_splits, "k", "n"))
        lead = ops[self._lead]
        tokens = tuple(split for dim, split in lead.splits(lead.rule.results[0]) if dim == 0)
        self.tokens = tuple(
            split for split in tokens if MICROBATCH in split.axes or taken.isdisjoint(split.axes)
        )

    def place(self, method: ExpertMethod | None, wait_bytes: float) -> None:
        axes = _axes(self.experts)
        if axes & self._manual_axes:  # other shards' tokens are not in this graph, and cannot be gathered
            self._assign(self.tokens, self.experts if self._can_send() else ())
            return
        gathered = _without(self.tokens, axes, self._state.mesh)
        # Microbatches whose sizes differ between ranks are no factor of the gathered tokens.
        can_gather = (MICROBATCH in _axes(self.tokens)) == (MICROBATCH in _axes(gathered))
        wants_to_send = method == "all_to_all" or (not method and self._is_cheaper_to_send(wait_bytes))
        if self._can_send() and (wants_to_send or (not can_gather and wait_bytes < math.inf)):
            self._assign(self.tokens, self.experts)
        elif can_gather:
            self._gather(gathered)
        else:
            self._assign(self.tokens, ())

    def _is_cheaper_to_send(self, wait_bytes: float) -> bool:
        """Whether sending tokens to their experts costs less than gathering all tokens.

        With P ranks, gathering sends P / k times the bytes, and holds and passes over P times the rows.
        """
        mesh = self._state.mesh
        ranks = mesh.size(*_axes(self.experts))
        row_bytes = sum(
            hint(tensor_type(value).nbytes) for value in self.region.values if value in self._state.makers
        )
        # Each value is written once and read about twice.
        wasted_bytes = 3 * (ranks - 1) * row_bytes / mesh.size(*_axes(self.tokens))
        return wait_bytes < math.inf and (ranks > argument(self._lead, "k") or wasted_bytes > wait_bytes)

    def _can_send(self) -> bool:
        """Rows of unknown number may be summed over ranks, but not resharded or sent to another stage."""
        axes, makers = _axes(self.experts), self._state.makers
        stages = {info(op.node).stage for op in self._ops}
        if not axes or not axes <= _axes(self.tokens) | self._manual_axes or len(stages) > 1:
            return False

        def features(op: Op, places: Places) -> set[tuple[int, Split]]:
            return {(dim, split) for dim, split in op.splits(places) if dim and axes.isdisjoint(split.axes)}

        return all(
            features(op, places) == features(maker, maker.rule.results[index])
            for op in self._ops
            for value, places in zip(op.operands, op.rule.operands, strict=True)
            if value in self.region.values
            for maker, index in [makers[value]]
        )

    def _gather(self, tokens: Splits) -> None:
        axes, mesh = _axes(self.experts), self._state.mesh
        self._assign(tokens, self.experts)
        for op in self._weighting_ops():
            op.factor_splits = tuple(
                FactorSplit(factor, coarse)
                for factor, split in op.factor_splits
                for coarse in _without((split,), axes, mesh)
            )
            op.shares_sums = True

    def _assign(self, tokens: Splits, experts: Splits) -> None:
        taken, values = _axes(tokens + experts), self.region.values
        for op in self._ops:
            places = self._rows_of(op)
            rows = [op.rule.factor_split(places, 0, split) for split in tokens]
            assert all(rows), f"{op.node} cannot split its rows"
            names = {EXPERT, *(name for name, place in places.items() if place.dim == 0)}
            kept = [
                held
                for held in op.factor_splits
                if held.factor not in names and taken.isdisjoint(held.split.axes)
            ]
            op.factor_splits = (
                *kept,
                *filter(None, rows),
                *(FactorSplit(EXPERT, split) for split in experts),
            )
            # Sorted rows are not partial sums over experts, and their ends are not partial over tokens.
            inside = any(value in values for value in op.results.values())
            complete = taken if inside else (_axes(tokens) | self._manual_axes) & _axes(experts)
            op.rule = replace(op.rule, complete=frozenset(complete))
            op.placed, op.pins = True, {axis: set() for axis in self._state.mesh.axes}

    def _rows_of(self, op: Op) -> Places:
        """The places of one of the op's tensors that has a row for each route."""
        if op.node.target is SORT_ROUTES:
            return op.rule.operands[0]
        pairs = zip(op.operands, op.rule.operands, strict=True)
        return next(places for value, places in pairs if value in self.region.values)

    def _weighting_ops(self) -> set[Op]:
        """Return the ops that weight and sum each token's routes, and their derivatives.

        They go with the experts, so that what is sent has a row for each token and not for each route.
        """
        state, k = self._state, argument(self._lead, "k")
        tokens = shape(argument(self._lead, "tokens"))[0]

        def per_route(value: fx.Node) -> bool:
            sizes = shape(value)
            features = sizes[1:] if sizes[:1] == (tokens * k,) else sizes[2:] * (sizes[:2] == (tokens, k))
            return k > 1 and value not in self.region.values and any(size != 1 for size in features)

        border = [
            *self.region.calls(COMBINE),
            *(argument(dispatch, "tokens") for dispatch in self.region.calls(DISPATCH)),
        ]
        waiting, ops = list(filter(per_route, border)), set[Op]()
        while waiting:
            value = waiting.pop()
            makers = [state.makers[value]] if value in state.makers else []
            for op, _ in (*makers, *state.users[value]):
                node = op.node
                cheap = is_pointwise(node) or node.target in _CHEAP
                if cheap and op not in ops and not op.placed:
                    ops.add(op)
                    waiting += filter(per_route, (*op.operands, *op.results.values()))
        return ops
