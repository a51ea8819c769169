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

from shardfx.compiler import exchange
from shardfx.compiler.graph import Origin, Port, body, info, outputs, placeholders
from shardfx.compiler.mesh import MICROBATCH, Mesh
from shardfx.compiler.program import Program, Storage
from shardfx.compiler.rules import STRIDED_OPS
from shardfx.compiler.spec import Spec
from shardfx.compiler.trace import Trace
from shardfx.passes.annotate import add_emits, annotate, find_seeds
from shardfx.passes.batch import Batch
from shardfx.passes.bucket import bucket, collective_of
from shardfx.passes.check import check_order, events_of
from shardfx.passes.edit import copy_graph
from shardfx.passes.expand import expand, expand_unruled
from shardfx.passes.flatten import flatten_buckets
from shardfx.passes.heads import share_heads
from shardfx.passes.localize import localize, skips_ops
from shardfx.passes.lower import lower
from shardfx.passes.overlap import overlap
from shardfx.passes.ownership import settle_ownership
from shardfx.passes.prefetch import prefetch
from shardfx.passes.propagate import propagate
from shardfx.passes.recompute import recompute_modules, recompute_weight_views
from shardfx.passes.reshard import insert_reshards
from shardfx.passes.reuse import reuse_gathers
from shardfx.passes.schedules import make_schedule
from shardfx.passes.simplify import simplify
from shardfx.passes.stages import Stages, assign_stages
from shardfx.passes.tidy import tidy
from shardfx.passes.timing import plan_timing
from shardfx.passes.unroll import unroll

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
class Job:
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
class Partition:
    """A compiled call, from which any rank's program can be had."""

    job: Job = field(repr=False)
    lines: tuple[fx.Graph, ...] = field(repr=False)  # by pipeline rank
    fallbacks: tuple[Origin, ...]  # ops without a rule that a split ran into
    unruled: tuple[Origin, ...]  # those, and any others without a rule that depend on the batch
    idle_axes: tuple[str, ...]  # along which all ranks compute the same
    fingerprint: str
    _programs: dict[int, Program] = field(default_factory=dict, repr=False)

    @property
    def spec(self) -> Spec:
        return self.job.spec

    @property
    def mesh(self) -> Mesh:
        return self.job.mesh

    @property
    def storage(self) -> Mapping[str, Storage]:
        return self.job.storage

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

        partition(self.job, keep, rank)
        return found[pass_name]

    def _localize(self, rank: int, after: Observer = lambda name, graph: None) -> Program:
        job, own = self.job, self.lines[self.job.pipeline_rank(rank)]
        graph = localize(own, job.mesh_in_time, rank, job.device)
        after("localize", graph)
        share_heads(graph)
        same_ops = not skips_ops(own)
        tidy(graph, same_ops)
        flatten_buckets(graph, job.device, same_ops)
        settle_ownership(graph, same_ops)
        after("tidy", graph)
        starts = [
            (at, collective_of(node))
            for at, line in enumerate(self.lines)
            for node in line.find_nodes(op="call_function", target=exchange.start)
        ]
        return Program(
            job.mesh,
            rank,
            graph,
            inputs=_ports(placeholders(graph)),
            outputs=_ports(outputs(graph)),
            groups=tuple(sorted({start.axes for _, start in starts if start.peer is None})),
            links=tuple(sorted({(at, start.peer or 0) for at, start in starts if start.kind == "send"})),
            pipeline_axis=job.spec.pipeline.axis if job.spec.pipeline else None,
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
    expand_unruled(graph, device)
    return graph


def partition(job: Job, observe: Observer | None = None, rank: int = 0) -> Partition:
    spec, mesh, pipeline = job.spec, job.mesh_in_time, job.spec.pipeline
    regather = spec.fsdp_stage == 3

    def after(name: str, graph: fx.Graph) -> None:
        if observe:
            graph.lint()
            observe(name, graph)

    after("capture", job.trace.graph)
    graph = prepare(job.trace, job.device)
    after("simplify", graph)

    recompute_modules(graph, job.recomputed)
    if regather:
        recompute_weight_views(graph)
    after("recompute", graph)

    if job.stages:
        assign_stages(graph, job.stages)
    after("stages", graph)

    annotate(graph, mesh, job.storage, job.trace.constraints, job.batch)
    after("annotate", graph)

    outcome = propagate(graph, mesh, lambda: find_seeds(graph, mesh, job.storage, job.batch), job.device)
    after("propagate", graph)

    insert_reshards(graph, regather)
    after("reshard", graph)

    reduce_dtype = _DTYPES[spec.precision.reduce] if spec.precision and spec.precision.reduce else None
    lower(graph, mesh, spec.fsdp_stage >= 2, reduce_dtype)
    after("lower", graph)

    name, axis, chunks = (pipeline.schedule, pipeline.axis, pipeline.chunks) if pipeline else ("1f1b", "", 1)
    schedule = make_schedule(name, mesh.size(axis) if axis else 1, chunks, job.batch.microbatches)
    lines = unroll(graph, plan_timing(graph, regather), schedule, axis)
    watched = lines[job.pipeline_rank(rank)]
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
        *(at for dims in job.batch.dims.values() for axes in dims for at in axes),
    }
    idle = [at for at in job.mesh.axes if mesh.size(at) > 1 and at not in busy]
    result = Partition(
        job, tuple(lines), outcome.fallbacks, outcome.unruled, tuple(idle), _fingerprint(graph, job)
    )
    if observe:
        result._programs[rank] = result._localize(rank, after)
    return result


def _ports(nodes: list[fx.Node]) -> tuple[Port, ...]:
    return tuple(port for node in nodes if (port := info(node).port))


def _fingerprint(graph: fx.Graph, job: Job) -> str:
    """A digest of the lowered graph and the spec, which decide every rank's program between them."""
    numbers = {node: number for number, node in enumerate(graph.nodes)}

    def plain(value: object) -> object:
        if isinstance(value, fx.Node):
            return f"%{numbers[value]}"
        return value.type if isinstance(value, torch.device) else value

    digest = hashlib.sha256(f"{job.spec} {job.mesh}".encode())
    for node in placeholders(graph) + body(graph):
        facts = info(node)
        kind = (facts.type.shape, facts.type.dtype) if hasattr(facts.type, "shape") else None  # type: ignore[union-attr]
        arguments = fx.node.map_aggregate((node.args, node.kwargs), plain)  # type: ignore[arg-type]
        target = getattr(node.target, "__name__", "")
        digest.update(repr((target, arguments, kind, facts.port, facts.layout, facts.stage)).encode())
    return digest.hexdigest()
