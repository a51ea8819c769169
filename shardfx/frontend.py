"""From a model, a spec and one call to its programs: trace, then the passes. It needs no process group."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from shardfx.compiler.capture import Call, bind, capture
from shardfx.compiler.capture.aliases import check_aliases, trainable_memory
from shardfx.compiler.capture.call import Loss
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import CompileError, warn
from shardfx.compiler.ir.edit import copy_graph
from shardfx.compiler.ir.graph import Origin, Port, TensorType, info, placeholders, shape
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ir.program import Program, Storage
from shardfx.compiler.ir.sizes import hint, varies
from shardfx.compiler.ir.trace import WITH_LOSS, Mode, Trace
from shardfx.compiler.report.dump import write_dump
from shardfx.compiler.spec import Spec, match_layouts
from shardfx.compiler.torch_private import unobserved
from shardfx.passes import disk_cache
from shardfx.passes.driver import PASS_NAMES, run_passes
from shardfx.passes.partition import Partitioned, prepare
from shardfx.passes.pipeline.assign_stages import Stages, plan_stages
from shardfx.passes.pipeline.plan_schedule import stage_owners
from shardfx.passes.prepare.inexact_microbatches import joined_constants
from shardfx.passes.prepare.prune_backward import likely_used
from shardfx.passes.request import Backend, CompileRequest, Context
from shardfx.passes.sharding.follow_dims import find_use_of_positions
from shardfx.passes.sharding.plan_batch import Batch, plan_batch
from shardfx.passes.sharding.plan_storage import plan_storage
from shardfx.passes.sharding.propagate import Propagated
from shardfx.passes.sharding.split_results import held_rows
from shardfx.runtime.model.members import parameters_of
from shardfx.shapes.padding import Padding

Arguments = tuple[Sequence[Any], Mapping[str, Any]]
# In the global view with `local_inputs`: how many samples each data shard passes of some inputs.
Rows = Mapping[str, tuple[int, ...]]


def split_example(example: object) -> Arguments:
    if isinstance(example, Mapping):
        return (), dict(example)
    if isinstance(example, tuple | list):
        return tuple(example), {}
    raise CompileError(
        "example must be a tuple of positional inputs or a dict of keyword inputs, not a "
        f"{type(example).__name__}. For one input, pass example=(x,)."
    )


@dataclass(frozen=True)
class Options:
    """What `compile`, `plan`, `search` and `verify` are told beside the model and the spec."""

    loss: Loss | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    hardware: Hardware | None = None
    backend: Backend = field(default_factory=Backend)
    autograd: bool = False
    per_rank: bool | None = None  # None is the global view, for a user who has not chosen one
    strict: bool = False
    dump: str | os.PathLike[str] | None = None
    verified: bool = False  # run the verifier after each pass
    plans_only: bool = False  # skip the checks that matter only to a step that is run again and again
    broadcast_buffers: bool = True
    budget_bytes: int | None = None  # of the `memory` statement that the spec was completed from

    def under(self, spec: Spec) -> Options:
        """Return these options with the budget of `spec`, which completing it takes out."""
        return replace(self, budget_bytes=spec.memory.nbytes) if spec.memory else self

    def example_mode(self, model: nn.Module) -> Mode:
        """The kind of call that `example` is for."""
        if not self.autograd or self.loss is not None:
            return "train"
        return "autograd" if any(parameter.requires_grad for parameter in model.parameters()) else "forward"


class RankProgram(NamedTuple):
    """A rank's program, and what else a job needs to know of the passes that made it."""

    program: Program
    outputs: tuple[Port, ...]  # of all stages
    stages: Stages | None
    propagated: Propagated
    idle_axes: Axes


class Compiler:
    """Compiles the calls of one model under one spec: `trace`, then `compile`, then a rank's `program`."""

    def __init__(self, model: nn.Module, spec: Spec, options: Options, world_size: int | None = None) -> None:
        self.model, self.spec, self.options = model, spec, options
        self.mesh, self.padding = (
            spec.build_mesh(world_size),
            Padding(spec.pads, must_match=not options.per_rank),
        )
        self.stages: Stages | None = None  # decided by the first compile, for all later ones
        self._observe = None if options.dump is None else self._write_dump
        self._modules = [name for name, _ in model.named_modules() if name]
        self._recomputed = {
            name: statement.keeps_matmuls
            for statement in spec.recompute
            for name in statement.pattern.select(self._modules, "module")
        }
        self._offloaded = frozenset(
            name
            for pattern in spec.offloaded("activations")
            for name in pattern.select(self._modules, "module")
        )
        if spec.eager and not options.per_rank:
            raise spec.eager[0].span.error(
                "eager code sees only its own rank's samples, so it needs the per-rank view",
                "Pass per_rank=True, or remove the statement.",
            )
        self.eager = {
            name for pattern in spec.eager for name in pattern.select(["", *self._modules], "module")
        }
        # Of a model with eager modules: the one that the pipeline cuts, and why it is not the whole model.
        self.pipelined: tuple[str, str] | None = None
        self._layouts = _plan_storage(model, spec, self.mesh)
        self._trainable = trainable_memory(model)
        # A later call may leave out an input that the spec names, and so may any data shard.
        self._must_match_inputs = not options.per_rank
        self._warned: set[str] = set()

    @property
    def allows_eager(self) -> bool:
        """Whether code that cannot be traced runs eagerly, instead of being refused."""
        return bool(self.options.per_rank) and not self.options.strict and self.spec.microbatches.exact

    @property
    def storage(self) -> Mapping[str, Storage]:
        """Where each parameter is stored, under its first name."""
        pipeline, stages = self.spec.pipeline, self.stages
        if pipeline is None or stages is None:
            return self._layouts
        owners = stage_owners(pipeline.schedule, self.mesh.size(pipeline.axis), pipeline.chunks)
        return self._layouts | {
            name: replace(self._layouts[name], owner=(pipeline.axis, owners[stage]))
            for name, stage in stages.params.items()
        }

    def bind(self, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        call = bind(self.model, self.options.loss, mode, args, kwargs)
        return replace(call, per_rank=True) if self.options.per_rank else call

    def bind_example(self, example: Arguments) -> Call:
        """Return the call that `example` stands for, padded as the spec says."""
        return self.padding.apply(self.bind(self.options.example_mode(self.model), *example))

    def partition(self, call: Call, rows: Rows | None = None, captured: Trace | None = None) -> Partitioned:
        """Trace and compile a call that needs no guards. `captured` is its trace, if there is one."""
        request = self.trace(call, rows, captured)
        if not request.batch.exact:
            self.decide_stages(call, captured)
        return self.compile(request)

    def trace(self, call: Call, rows: Rows | None = None, captured: Trace | None = None) -> CompileRequest:
        """Trace `call`, and return all that the passes need to know of it."""
        batch = self._plan_batch(call, call.shapes, rows or {})
        # A call with fixed sizes comes before one whose sizes vary, and has been checked.
        twice = not self.options.plans_only and not call.varying
        request = self._trace(call, batch, self.options.loss, twice, captured, observe=True)
        check_aliases(self.model, request.trace, self._trainable)
        if call.varying and batch.exact:
            # The model may have shown that two sizes are one, or that a size has a factor.
            return replace(request, batch=self._plan_batch(call, _input_shapes(request.trace), rows or {}))
        return request

    def retrace(self, call: Call, batch: Batch, loss: Loss | None, others: Mapping[str, object]) -> Trace:
        """Trace `call` again in the model's present state, with these arguments other than tensors."""
        return self._trace(replace(call, values={**call.tensors, **others}), batch, loss, twice=False).trace

    def decide_stages(self, call: Call, captured: Trace | None = None) -> None:
        """Under a pipeline, choose the stages from a trace of all of `call`'s batch."""
        if self.spec.pipeline and self.stages is None:
            with unobserved():
                self._choose_stages(
                    prepare(self._trace(call, Batch({}, {}), self.options.loss, False, captured))
                )

    def compile(self, request: CompileRequest) -> Partitioned:
        """Run the passes that are the same for all ranks."""
        with unobserved():
            prepared = prepare(request, self._observe)
            if self.spec.pipeline and self.stages is None:
                self._choose_stages(prepared)
                request = replace(request, stages=self.stages, storage=self.storage)
            if request.batch.rows and request.batch.exact and self.options.per_rank is None:
                _refuse(find_use_of_positions(prepared, held_rows(prepared, self.mesh, request.batch)))
            partition = Partitioned(request, self._observe, prepared)
        self._report(partition.propagated, partition.idle_axes)
        return partition

    def compile_rank(self, request: CompileRequest, rank: int) -> tuple[CompileRequest, RankProgram]:
        """Run all passes for `rank` or, under Inductor, load what they gave in an earlier process.

        The request that is returned has the pipeline's stages.
        """
        options, file, compiled = self.options, None, None
        if options.backend.fused and not request.verified and not self._observe:
            with unobserved():
                settings = rank, options.backend, options.per_rank, self.stages, self._modules
                file = disk_cache.cache_file(request, *settings)
                compiled = disk_cache.load(file) if file else None
        if compiled:
            if self.spec.pipeline and self.stages is None:
                self.stages = compiled.stages
                request = replace(request, stages=self.stages, storage=self.storage)
            self._report(compiled.propagated, compiled.idle_axes)
            return request, compiled
        partition = self.compile(request)
        program = replace(self.program(partition, rank), graph=fx.Graph())
        compiled = RankProgram(
            program, partition.outputs, self.stages, partition.propagated, partition.idle_axes
        )
        if file:
            with unobserved():
                disk_cache.save(file, compiled)
        return partition.request, compiled

    def program(self, partition: Partitioned, rank: int) -> Program:
        """Return what `rank` runs."""
        with unobserved():
            return partition.program(rank, self.options.backend, self._observe)

    def _choose_stages(self, prepared: fx.Graph) -> None:
        pipeline = self.spec.pipeline
        assert pipeline
        count = self.mesh.size(pipeline.axis) * pipeline.chunks
        self.stages = plan_stages(prepared, pipeline, count, self._modules, self._hardware)

    @property
    def _hardware(self) -> Hardware:
        return self.options.hardware or Hardware.usual(self.options.device.type)

    def _plan_batch(self, call: Call, shapes: Mapping[str, Shape], rows: Rows) -> Batch:
        # A plain forward may have other names than the loss.
        required = self._must_match_inputs and call.mode in (
            *WITH_LOSS,
            self.options.example_mode(self.model),
        )
        spec, values = self.spec, {**dict.fromkeys(call.values), **shapes}
        dims = match_layouts(spec.inputs, values, "input", required=required)
        self._must_match_inputs &= not required
        return plan_batch(self.mesh, spec.microbatches, shapes, dims, rows, spec.data_axes, call.per_rank)

    def _trace(
        self,
        call: Call,
        batch: Batch,
        loss: Loss | None,
        twice: bool,
        captured: Trace | None = None,
        observe: bool = False,
    ) -> CompileRequest:
        options, spec, mesh = self.options, self.spec, self.mesh

        def run(call: Call) -> Trace:
            return capture(
                self.model,
                call,
                loss=loss,
                spec=spec,
                mesh=mesh,
                device=options.device,
                twice=twice,
                one_sided=not self.allows_eager or spec.pipeline is not None,
            )

        by_rows = {rows: run(_microbatch(call, batch, rows)) for rows in dict.fromkeys(batch.pieces)}
        pieces = [by_rows[rows] for rows in batch.pieces]
        if pieces and pieces[0].skips:
            raise CompileError(
                f"{pieces[0].skips.modules[0]} is skipped at random, which exact=false cannot do separately "
                "for each microbatch. Remove exact=false, or set layerdrop to 0."
            )
        if pieces:
            trace = pieces[0]
        else:
            trace = replace(captured, graph=copy_graph(captured.graph)) if captured else run(call)
        request = CompileRequest(
            trace,
            spec,
            mesh,
            self.storage,
            batch,
            options.device,
            self._hardware,
            self.stages,
            self._recomputed,
            verified=options.verified or bool(os.environ.get("SHARDFX_VERIFY")),
            replayed=options.backend.replayed,
            like_ddp=options.autograd and call.mode not in WITH_LOSS,
            pieces=pieces,
            fused=options.backend.fused,
            budget_bytes=options.budget_bytes,
            offloaded_modules=self._offloaded,
        )
        observer = self._observe if observe else None
        if observer:
            observer("capture", trace.graph)
        graph = run_passes(trace.graph, ["trace"], Context(request), observer)
        trace = replace(trace, graph=graph, constants=joined_constants(pieces) if pieces else trace.constants)
        return replace(request, trace=trace, pieces=(), used=likely_used(trace))

    def _write_dump(self, pass_name: str, graph: fx.Graph) -> None:
        assert self.options.dump is not None
        write_dump(self.options.dump, PASS_NAMES.index(pass_name), pass_name, graph)

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def _report(self, propagated: Propagated, idle_axes: Axes) -> None:
        # In the per-rank view an op needs a rule only if a split reaches it.
        unruled = propagated.fallbacks if self.options.per_rank else propagated.unruled
        if self.options.strict and unruled:
            raise CompileError(
                f"{_list_ops(unruled)}\nAdd one with shardfx.register_rule, or pass strict=False to "
                "run such ops on full tensors."
            )
        if fresh := [origin for origin in propagated.fallbacks if origin.op not in self._warned]:
            self._warned.update(origin.op for origin in fresh)
            warn(
                f"{_list_ops(fresh)}\nSuch ops run on full tensors, which is right but slow. Add a rule "
                "with shardfx.register_rule."
            )
        if propagated.unrouted:
            self._warn_once(
                "experts",
                f"{propagated.unrouted[0]} runs on the global batch on every rank, which is right but slow. "
                "Its groups do not come from a sort of the routes, or a result depends on the sorted rows' "
                "order. docs/experts.md lists what is recognised.",
            )
        if propagated.gathered_experts:
            self._warn_once(
                "experts",
                f"Tokens cannot be sent to the experts of {propagated.gathered_experts[0]}, "
                "so every rank gathers their weights, which is right but slow. The weights are also used "
                "outside the experts' matmuls, or are split over an axis that does not split tokens.",
            )
        for axis in idle_axes:
            self._warn_once(
                f"axis {axis}",
                f"Every rank along the axis {axis} repeats the same compute. Split something over it, for "
                f"example the batch with `input ** ({axis}, ...)`.",
            )


def _plan_storage(model: nn.Module, spec: Spec, mesh: Mesh) -> dict[str, Storage]:
    types = {name: TensorType(tuple(tensor.shape), tensor.dtype) for name, tensor in model.named_parameters()}
    return plan_storage(
        spec, mesh, types, {name: member.names for name, member in parameters_of(model).items()}
    )


def _microbatch(call: Call, batch: Batch, rows: int) -> Call:
    shapes = call.shapes | {name: (rows, *call.shapes[name][1:]) for name in batch.batched}
    microbatch = call.with_tensors({name: call.tensors[name][: hint(rows)] for name in batch.batched})
    return replace(microbatch, varying={name: sizes for name, sizes in shapes.items() if varies(sizes)})


def _refuse(use_of_positions: Origin | None) -> None:
    if use_of_positions:
        raise CompileError(
            f"{use_of_positions} depends on the positions of samples in the batch, and each rank passes "
            "its own samples. Tell shardfx.compile which batch the code means:\n"
            "    per_rank=True    this rank's, as under DDP\n"
            "    per_rank=False   all ranks' samples, one data shard after another"
        )


def _input_shapes(trace: Trace) -> dict[str, Shape]:
    ports = ((info(node).port, node) for node in placeholders(trace.graph))
    return {port.name: shape(node) for port, node in ports if port and port.kind == "input"}


def _list_ops(origins: Sequence[Origin]) -> str:
    counts, firsts = (
        Counter(origin.op for origin in origins),
        {origin.op: origin for origin in reversed(origins)},
    )
    return "\n".join(
        f"{firsts[op]} has no sharding rule"
        + (f", here and in {count - 1} more places." if count > 1 else ".")
        for op, count in counts.items()
    )
