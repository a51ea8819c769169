"""The list of passes, and the loop that runs, times, verifies and dumps them.

The first passes work on one graph of full tensors, and are the same on every rank. `unroll` makes the graph
of one rank of the pipeline, and `localize` that of a single rank. Nothing here needs a process group, and
only `localize` looks at a rank's neighbours, so the cost hardly grows with the mesh.
"""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from torch import fx

from shardfx.compiler.guards.graph_hash import lift_numbers
from shardfx.compiler.ir.dtypes import DTYPES
from shardfx.compiler.ir.edit import bind_sizes
from shardfx.compiler.ir.graph import body
from shardfx.compiler.ir.verify import Dialect, verify_graph
from shardfx.compiler.ops import DECOMPOSITIONS
from shardfx.compiler.rules import STRIDED_OPS
from shardfx.passes.communication.bucket import bucket
from shardfx.passes.communication.halve import halve
from shardfx.passes.communication.interleave import interleave
from shardfx.passes.communication.overlap_weight_grads import hide_last_reductions, overlap
from shardfx.passes.communication.plan_halves import plan_halves
from shardfx.passes.communication.plan_times import Times
from shardfx.passes.communication.prefetch import prefetch
from shardfx.passes.communication.reuse_gathers import reuse_gathers
from shardfx.passes.experts.per_rank import only_experts_are_split, split_experts
from shardfx.passes.experts.route import route_experts
from shardfx.passes.experts.send_routes import send_routes
from shardfx.passes.memory.mark_offloaded import mark_offloaded
from shardfx.passes.pipeline.assign_stages import assign_stages
from shardfx.passes.pipeline.follow_schedule import follow_schedule
from shardfx.passes.pipeline.hand_over_totals import hand_over_totals
from shardfx.passes.prepare.cast_parameters import cast_parameters
from shardfx.passes.prepare.decompose import decompose_unruled, expand
from shardfx.passes.prepare.find_layers import find_layers
from shardfx.passes.prepare.inexact_microbatches import join_microbatches
from shardfx.passes.prepare.prune_backward import prune
from shardfx.passes.prepare.recompute import (
    recompute_modules,
    recompute_unpacked_weights,
    recompute_weight_views,
)
from shardfx.passes.prepare.simplify import simplify
from shardfx.passes.prepare.structure_masks import structure_masks
from shardfx.passes.prepare.tile_head import tile_head
from shardfx.passes.rank.compute_on_host import compute_on_host
from shardfx.passes.rank.flatten_buckets import flatten_buckets
from shardfx.passes.rank.fold_constants import fold
from shardfx.passes.rank.fuse import fuse
from shardfx.passes.rank.group_repeats import group_repeats
from shardfx.passes.rank.localize import localize, skips_ops
from shardfx.passes.rank.merge_casts import merge_casts
from shardfx.passes.rank.peephole import peephole
from shardfx.passes.rank.recompute_pointwise import recompute_pointwise
from shardfx.passes.rank.reuse_memory import reuse_memory
from shardfx.passes.rank.share_kv_heads import share_kv_heads
from shardfx.passes.rank.tile_logits import tile_logits
from shardfx.passes.request import Context
from shardfx.passes.sharding.annotate import add_emits, annotate, start_layouts
from shardfx.passes.sharding.connect_data_shards import connect_data_shards
from shardfx.passes.sharding.insert_reshards import insert_reshards
from shardfx.passes.sharding.lower_reshards import Lowering, lower
from shardfx.passes.sharding.propagate import Propagated, propagate
from shardfx.passes.sharding.propagate.place_experts import TokenDispatchPolicy
from shardfx.passes.sharding.split_results import split_results
from shardfx.passes.sharding.sync_replicas import sync_replicas
from shardfx.passes.sharding.unroll_rings import unroll_rings

# How often a pass runs: for each trace, before guards compare it; once for a step, before and after the mesh
# has a say; for each rank of the pipeline; for each rank.
Scope = Literal["trace", "model", "mesh", "stage", "rank"]
# Called after each pass, with its name and the graph.
Observer = Callable[[str, fx.Graph], None]

_LOG = logging.getLogger("shardfx.passes")


@dataclass(frozen=True)
class Pass:
    name: str
    scope: Scope
    leaves: Dialect
    run: Callable[[fx.Graph, Context], fx.Graph | None]  # rewrites in place, or gives a new graph
    # Such a pass is left out of a plan.
    needs_device: bool = False


def _precision(graph: fx.Graph, context: Context) -> None:
    request = context.request
    dtypes = {name: stored.dtype for name, stored in request.storage.items()}
    for trace in {id(trace): trace for trace in request.pieces or [request.trace]}.values():
        cast_parameters(trace.graph, trace.outputs, dtypes)


def _join(graph: fx.Graph, context: Context) -> fx.Graph | None:
    pieces, batch = context.request.pieces, context.request.batch
    return join_microbatches(pieces, batch.pieces, batch.batched) if pieces else None


def _bind_sizes(graph: fx.Graph, context: Context) -> None:
    if context.request.sizes:
        bind_sizes(graph, context.request.sizes)


def _prune(graph: fx.Graph, context: Context) -> None:
    request, ports = context.request, context.request.trace.outputs
    add_emits(graph, prune(graph, ports, request.used, request.device) if request.used else ports)


def _simplify(graph: fx.Graph, context: Context) -> None:
    request = context.request
    # First, while every tensor still has the strides that it was traced with.
    expand(graph, [node for node in body(graph) if node.target in STRIDED_OPS], request.device)
    simplify(graph, request.device)
    decompose_unruled(graph, request.device)


def _results(graph: fx.Graph, context: Context) -> None:
    if context.request.like_ddp:
        context.result_grads = split_results(
            graph, context.request.mesh_with_microbatches, context.request.batch
        )


def _long_context(graph: fx.Graph, context: Context) -> None:
    request = context.request
    axes = {axis for dims in request.batch.dims.values() for axes in dims for axis in axes}
    tile_head(graph, request.mesh.size(*axes) * request.batch.microbatches, request.device)
    # Elsewhere this waits for `localize`, since ranks can split repeated heads in more ways than shared ones.
    if any(any(dims[1:]) for dims in request.batch.dims.values()):
        share_kv_heads(graph)


def _recompute(graph: fx.Graph, context: Context) -> None:
    recompute_modules(graph, context.request.recomputed)
    recompute_unpacked_weights(graph)
    if context.request.regathers:
        recompute_weight_views(graph)


def _stages(graph: fx.Graph, context: Context) -> None:
    if context.request.stages:
        assign_stages(graph, context.request.stages)


def _annotate(graph: fx.Graph, context: Context) -> None:
    request = context.request
    annotate(graph, request.mesh_with_microbatches, request.storage, request.trace.constraints, request.batch)


def _propagate(graph: fx.Graph, context: Context) -> None:
    request, mesh, batch = context.request, context.request.mesh_with_microbatches, context.request.batch
    dispatch_policy = TokenDispatchPolicy.on(
        request.hardware, request.spec.experts, request.replayed, batch.manual_axes
    )
    method = request.spec.attention.method if request.spec.attention else None

    def run(experts: Collection[str]) -> Propagated:
        starts = functools.partial(
            start_layouts, graph, mesh, request.storage, batch, context.result_grads, experts
        )
        return propagate(graph, mesh, starts, request.device, request.hardware, method, dispatch_policy)

    experts = split_experts(graph, request.storage, batch.manual_axes)
    context.propagated = run(experts)
    if experts and not only_experts_are_split(graph, batch.manual_axes):
        context.propagated = replace(run(()), gathered_experts=tuple(experts))


def _per_rank(graph: fx.Graph, context: Context) -> None:
    request = context.request
    if data_axes := request.batch.manual_axes:
        connect_data_shards(graph, request.mesh_with_microbatches, data_axes, request.averages)


def _lower(graph: fx.Graph, context: Context) -> None:
    request, spec = context.request, context.request.spec
    reduce_dtype = DTYPES[spec.precision.reduce] if spec.precision and spec.precision.reduce else None
    lower(
        graph,
        Lowering(
            request.mesh_with_microbatches, spec.fsdp_stage >= 2, reduce_dtype, request.batch.manual_axes
        ),
    )


def _halve(graph: fx.Graph, context: Context) -> fx.Graph | None:
    request, asked = context.request, context.request.spec.overlap
    if asked and not asked.on:
        return None
    times = Times(request.mesh_with_halves, request.hardware)
    halved = plan_halves(graph, times, asked is not None, request.batch.manual_axes)
    context.halved = bool(halved)
    return halve(graph, halved) if halved else None


def _interleave(graph: fx.Graph, context: Context) -> None:
    if context.halved:
        request = context.request
        interleave(graph, Times(request.mesh_with_halves, request.hardware), request.batch.manual_axes)
        if request.spec.overlap:
            hide_last_reductions(graph)


def _unroll(graph: fx.Graph, context: Context) -> fx.Graph:
    assert context.pipeline_plan
    return follow_schedule(
        context.pipeline_plan,
        context.request.pipeline_rank(context.rank),
        context.request.pipeline_axis or "",
    )


def _bucket(graph: fx.Graph, context: Context) -> None:
    request = context.request
    bucket(graph, request.spec.bucket, request.device.type == "cuda", request.offloaded_parameters)


def _send_routes(graph: fx.Graph, context: Context) -> None:
    send_routes(graph, context.request.mesh_with_halves, context.request.batch.manual_axes)


def _sync_replicas(graph: fx.Graph, context: Context) -> None:
    request, mesh = context.request, context.request.mesh
    apart = (request.pipeline_axis, *request.batch.manual_axes)
    axes = tuple(axis for axis in mesh.axes if mesh.size(axis) > 1 and axis not in apart)
    sync_replicas(graph, axes, gradients=not request.rounds_alike)


def _localize(graph: fx.Graph, context: Context) -> fx.Graph:
    context.same_ops = not skips_ops(graph)
    return localize(graph, context.request.mesh_with_halves, context.rank, context.request.device)


def _tiles(graph: fx.Graph, context: Context) -> None:
    tile_logits(graph, context.request.mesh, context.rank, context.request.device, context.same_ops)


def _on_host(graph: fx.Graph, context: Context) -> None:
    if context.backend and context.request.device.type != "cpu":
        compute_on_host(graph, context.backend.replayed)


def _fold(graph: fx.Graph, context: Context) -> None:
    context.constants = fold(graph, context.request.device)


def _recompute_pointwise(graph: fx.Graph, context: Context) -> None:
    if context.fused and context.same_ops:
        recompute_pointwise(graph)


def _offload(graph: fx.Graph, context: Context) -> None:
    mark_offloaded(graph, context.request.offloaded_modules, context.request.offloaded_parameters)


def _merge_casts(graph: fx.Graph, context: Context) -> None:
    if context.backend and context.backend.fused and context.request.device.type != "cpu":
        merge_casts(graph)


def _fuse(graph: fx.Graph, context: Context) -> fx.Graph | None:
    return (
        fuse(graph, context.request.device, DECOMPOSITIONS)
        if context.backend and context.backend.fused
        else None
    )


PASSES = (
    Pass("precision", "trace", Dialect.CAPTURED, _precision),
    Pass("join", "trace", Dialect.CAPTURED, _join),
    Pass(
        "lift", "model", Dialect.CAPTURED, lambda graph, context: lift_numbers(graph, context.request.lifted)
    ),
    Pass("bind_sizes", "model", Dialect.CAPTURED, _bind_sizes),
    Pass("prune", "model", Dialect.CAPTURED, _prune),
    Pass("simplify", "model", Dialect.CANONICAL, _simplify),
    Pass(
        "masks",
        "model",
        Dialect.CANONICAL,
        lambda graph, context: structure_masks(graph, context.request.device),
    ),
    Pass(
        "route",
        "model",
        Dialect.CANONICAL,
        lambda graph, context: route_experts(graph, context.request.device),
    ),
    Pass("layers", "model", Dialect.CANONICAL, lambda graph, context: find_layers(graph)),
    Pass("results", "mesh", Dialect.CANONICAL, _results),
    Pass("long_context", "mesh", Dialect.CANONICAL, _long_context),
    Pass("recompute", "mesh", Dialect.CANONICAL, _recompute),
    Pass("stages", "mesh", Dialect.STAGED, _stages),
    Pass("annotate", "mesh", Dialect.STAGED, _annotate),
    Pass("propagate", "mesh", Dialect.ASSIGNED, _propagate),
    Pass(
        "reshard",
        "mesh",
        Dialect.RESHARDED,
        lambda graph, context: insert_reshards(graph, context.request.regathers),
    ),
    Pass("per_rank", "mesh", Dialect.RESHARDED, _per_rank),
    Pass("lower", "mesh", Dialect.LOWERED, _lower),
    Pass("halve", "mesh", Dialect.LOWERED, _halve),
    Pass("send_routes", "mesh", Dialect.LOWERED, _send_routes),
    Pass("sync_replicas", "mesh", Dialect.LOWERED, _sync_replicas),
    Pass(
        "totals",
        "mesh",
        Dialect.LOWERED,
        lambda graph, context: hand_over_totals(graph, context.request.schedule()),
    ),
    Pass("rings", "mesh", Dialect.LOWERED, lambda graph, context: unroll_rings(graph)),
    Pass("unroll", "stage", Dialect.SCHEDULED, _unroll),
    Pass("reuse", "stage", Dialect.SCHEDULED, lambda graph, context: reuse_gathers(graph)),
    Pass("overlap", "stage", Dialect.SCHEDULED, lambda graph, context: overlap(graph)),
    Pass("interleave", "stage", Dialect.SCHEDULED, _interleave),
    Pass("bucket", "stage", Dialect.ASYNC, _bucket),
    Pass(
        "prefetch",
        "stage",
        Dialect.ASYNC,
        lambda graph, context: prefetch(graph, context.request.spec.prefetch),
    ),
    Pass("localize", "rank", Dialect.LOCAL, _localize),
    Pass("share_kv_heads", "rank", Dialect.LOCAL, lambda graph, context: share_kv_heads(graph)),
    Pass("tiles", "rank", Dialect.LOCAL, _tiles),
    Pass("tidy", "rank", Dialect.LOCAL, lambda graph, context: peephole(graph, context.same_ops)),
    Pass(
        "flatten",
        "rank",
        Dialect.LOCAL,
        lambda graph, context: flatten_buckets(graph, context.request.device, context.same_ops),
    ),
    Pass("on_host", "rank", Dialect.LOCAL, _on_host, needs_device=True),
    Pass("fold", "rank", Dialect.LOCAL, _fold, needs_device=True),
    Pass("recompute_pointwise", "rank", Dialect.LOCAL, _recompute_pointwise),
    Pass("merge_casts", "rank", Dialect.LOCAL, _merge_casts, needs_device=True),
    Pass("group", "rank", Dialect.LOCAL, lambda graph, context: group_repeats(graph)),
    Pass("reuse_memory", "rank", Dialect.OWNED, lambda graph, context: reuse_memory(graph, context.same_ops)),
    Pass("offload", "rank", Dialect.OWNED, _offload),
    Pass("fuse", "rank", Dialect.OWNED, _fuse, needs_device=True),
)
# What a dump has, and what a plan can draw.
PASS_NAMES = ("capture", *(graph_pass.name for graph_pass in PASSES))


def run_passes(
    graph: fx.Graph, scopes: Iterable[Scope], context: Context, observe: Observer | None = None
) -> fx.Graph:
    """The first pass of the scopes `stage` and `rank` makes a new graph. The others change `graph`."""
    for graph_pass in (candidate for candidate in PASSES if candidate.scope in scopes):
        began = time.perf_counter()
        if context.backend or not graph_pass.needs_device:
            graph = graph_pass.run(graph, context) or graph
        _LOG.debug(
            "%s took %.3f s and left %d nodes", graph_pass.name, time.perf_counter() - began, len(graph.nodes)
        )
        if context.request.verified:
            verify_graph(graph, graph_pass.leaves, f"after {graph_pass.name}")
        if observe:
            observe(graph_pass.name, graph)
    return graph
