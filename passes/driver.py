"""The order of the passes.

The first passes work on one graph of whole tensors, and are the same on every rank. `unroll` makes a
graph for each rank of the pipeline, and `localize` one for a single rank. Nothing here needs a process
group, and only `localize` looks at a rank's neighbours, so the cost hardly grows with the mesh.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import fx

from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.edit import copy_graph
from shardfx.compiler.ir.graph import Origin, Port, body, info, outputs, placeholders
from shardfx.compiler.ir.mesh import MICROBATCH, Mesh
from shardfx.compiler.ir.program import Program, Storage
from shardfx.compiler.ir.queries import collective_of
from shardfx.compiler.ir.trace import Trace
from shardfx.compiler.rules import STRIDED_OPS
from shardfx.compiler.spec import Spec
from shardfx.passes.communication.bucket import bucket
from shardfx.passes.communication.check_deadlock import check_order, events_of
from shardfx.passes.communication.overlap_weight_grads import overlap
from shardfx.passes.communication.prefetch import prefetch
from shardfx.passes.communication.reuse_gathers import reuse_gathers
from shardfx.passes.pipeline.assign_stages import Stages, assign_stages
from shardfx.passes.pipeline.plan_repeats import plan_repeats
from shardfx.passes.pipeline.plan_schedule import make_schedule
from shardfx.passes.pipeline.unroll import unroll
from shardfx.passes.prepare.decompose import decompose_unruled, expand
from shardfx.passes.prepare.recompute import recompute_modules, recompute_weight_views
from shardfx.passes.prepare.simplify import simplify
from shardfx.passes.rank.flatten_buckets import flatten_buckets
from shardfx.passes.rank.localize import localize, skips_ops
from shardfx.passes.rank.peephole import peephole
from shardfx.passes.rank.reuse_memory import reuse_memory
from shardfx.passes.rank.share_kv_heads import share_kv_heads
from shardfx.passes.sharding.annotate import add_emits, annotate, start_layouts
from shardfx.passes.sharding.insert_reshards import insert_reshards
from shardfx.passes.sharding.lower_reshards import lower
from shardfx.passes.sharding.plan_batch import Batch
from shardfx.passes.sharding.propagate import propagate

PASS_NAMES = (
    "capture",
    "simplify",
    "recompute",
    "stages",
    "annotate",
    "propagate",
    "reshard",
    "lower",
    "unroll",
    "reuse",
    "overlap",
    "bucket",
    "prefetch",
    "localize",
    "tidy",
)
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

# Called after each pass, with its name and the graph of the rank being watched.
Observer = Callable[[str, fx.Graph], None]


@dataclass(frozen=True)
class CompileRequest:
    """All that the passes need to know."""

    trace: Trace
    spec: Spec
    mesh: Mesh
    storage: Mapping[str, Storage]
    batch: Batch
    device: torch.device
    stages: Stages | None = None
    recomputed: frozenset[str] = frozenset()  # module names

    @property
    def mesh_in_time(self) -> Mesh:
        return self.mesh.with_axis(MICROBATCH, self.batch.microbatches)

    def pipeline_rank(self, rank: int) -> int:
        return self.mesh.coordinates(rank)[self.spec.pipeline.axis] if self.spec.pipeline else 0


@dataclass(frozen=True)
class Partitioned:
    """A compiled call, from which any rank's program can be had."""

    request: CompileRequest = field(repr=False)
    lines: tuple[fx.Graph, ...] = field(repr=False)  # by pipeline rank
    fallbacks: tuple[Origin, ...]  # ops without a rule that a split ran into
    unruled: tuple[Origin, ...]  # those, and any others without a rule that depend on the batch
    idle_axes: tuple[str, ...]  # along which all ranks compute the same
    fingerprint: str
    _programs: dict[int, Program] = field(default_factory=dict, repr=False)

    @property
    def spec(self) -> Spec:
        return self.request.spec

    @property
    def mesh(self) -> Mesh:
        return self.request.mesh

    @property
    def storage(self) -> Mapping[str, Storage]:
        return self.request.storage

    def program(self, rank: int) -> Program:
        if rank not in self._programs:
            self._programs[rank] = self._localize(rank)
        return self._programs[rank]

    def graph_after(self, pass_name: str, rank: int) -> fx.Graph:
        """Passes rewrite in place, so this runs them again."""
        if pass_name == PASS_NAMES[-1]:
            return self.program(rank).graph
        found = {}

        def keep(name: str, graph: fx.Graph) -> None:
            if name == pass_name:
                found[name] = copy_graph(graph)

        partition(self.request, keep, rank)
        return found[pass_name]

    def _localize(self, rank: int, after: Observer = lambda name, graph: None) -> Program:
        request, own = self.request, self.lines[self.request.pipeline_rank(rank)]
        graph = localize(own, request.mesh_in_time, rank, request.device)
        after("localize", graph)
        share_kv_heads(graph)
        same_ops = not skips_ops(own)
        peephole(graph, same_ops)
        flatten_buckets(graph, request.device, same_ops)
        reuse_memory(graph, same_ops)
        after("tidy", graph)
        starts = [
            (at, collective_of(node))
            for at, line in enumerate(self.lines)
            for node in line.find_nodes(op="call_function", target=collectives.start)
        ]
        return Program(
            request.mesh,
            rank,
            graph,
            inputs=_ports(placeholders(graph)),
            outputs=_ports(outputs(graph)),
            groups=tuple(sorted({start.axes for _, start in starts if start.peer is None})),
            links=tuple(sorted({(at, start.peer or 0) for at, start in starts if start.kind == "send"})),
            pipeline_axis=request.spec.pipeline.axis if request.spec.pipeline else None,
            fingerprint=self.fingerprint,
            same_ops=same_ops,
        )


def prepare(trace: Trace, device: torch.device) -> fx.Graph:
    """A simplified copy of the captured graph, with an `emit` for each output."""
    graph = copy_graph(trace.graph)
    add_emits(graph, trace.outputs)
    # First, while every tensor still has the strides that it was traced with.
    expand(graph, [node for node in body(graph) if node.target in STRIDED_OPS], device)
    simplify(graph, device)
    decompose_unruled(graph, device)
    return graph


def partition(request: CompileRequest, observe: Observer | None = None, rank: int = 0) -> Partitioned:
    spec, mesh, pipeline = request.spec, request.mesh_in_time, request.spec.pipeline
    regather = spec.fsdp_stage == 3

    def after(name: str, graph: fx.Graph) -> None:
        if observe:
            graph.lint()
            observe(name, graph)

    after("capture", request.trace.graph)
    graph = prepare(request.trace, request.device)
    after("simplify", graph)

    recompute_modules(graph, request.recomputed)
    if regather:
        recompute_weight_views(graph)
    after("recompute", graph)

    if request.stages:
        assign_stages(graph, request.stages)
    after("stages", graph)

    annotate(graph, mesh, request.storage, request.trace.constraints, request.batch)
    after("annotate", graph)

    outcome = propagate(
        graph, mesh, lambda: start_layouts(graph, mesh, request.storage, request.batch), request.device
    )
    after("propagate", graph)

    insert_reshards(graph, regather)
    after("reshard", graph)

    reduce_dtype = _DTYPES[spec.precision.reduce] if spec.precision and spec.precision.reduce else None
    lower(graph, mesh, spec.fsdp_stage >= 2, reduce_dtype)
    after("lower", graph)

    name, axis, chunks = (pipeline.schedule, pipeline.axis, pipeline.chunks) if pipeline else ("1f1b", "", 1)
    schedule = make_schedule(name, mesh.size(axis) if axis else 1, chunks, request.batch.microbatches)
    lines = unroll(graph, plan_repeats(graph, regather), schedule, axis)
    watched = lines[request.pipeline_rank(rank)]
    after("unroll", watched)

    for line in lines:
        reuse_gathers(line)
    after("reuse", watched)

    for line in lines:
        overlap(line)
    after("overlap", watched)

    for line in lines:
        bucket(line, spec.bucket)
    after("bucket", watched)

    for line in lines:
        prefetch(line, spec.prefetch)
    after("prefetch", watched)

    check_order([events_of(line, at) for at, line in enumerate(lines)])
    # A batch too short to split is not the spec's fault.
    busy = {
        axis,
        *outcome.working_axes,
        *(at for dims in request.batch.dims.values() for axes in dims for at in axes),
    }
    idle = [at for at in request.mesh.axes if mesh.size(at) > 1 and at not in busy]
    result = Partitioned(
        request, tuple(lines), outcome.fallbacks, outcome.unruled, tuple(idle), _fingerprint(graph, request)
    )
    if observe:
        result._programs[rank] = result._localize(rank, after)
    return result


def _ports(nodes: list[fx.Node]) -> tuple[Port, ...]:
    return tuple(port for node in nodes if (port := info(node).port))


def _fingerprint(graph: fx.Graph, request: CompileRequest) -> str:
    """A digest of the lowered graph and the spec, which decide every rank's program between them."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def plain(value: object) -> object:
        if isinstance(value, fx.Node):
            return f"%{numbers[value]}"
        return value.type if isinstance(value, torch.device) else value

    digest = hashlib.sha256(f"{request.spec} {request.mesh}".encode())
    for node in placeholders(graph) + body(graph):
        facts = info(node)
        kind = (facts.type.shape, facts.type.dtype) if hasattr(facts.type, "shape") else None  # type: ignore[union-attr]
        arguments = fx.node.map_aggregate((node.args, node.kwargs), plain)  # type: ignore[arg-type]
        target = getattr(node.target, "__name__", "")
        digest.update(repr((target, arguments, kind, facts.port, facts.layout, facts.stage)).encode())
    return digest.hexdigest()
