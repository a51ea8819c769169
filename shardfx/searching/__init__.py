"""Let the compiler write the spec: `tensor AXIS`, `memory SIZE`, `mesh auto` and `search`.

It searches specs and not layouts of ops, so the result is a file that a person can read, and its numbers are
one process's like those of any spec.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import CompileError, SpecError
from shardfx.compiler.ir.printing import bytes_text
from shardfx.compiler.quantized import with_weights_taken_apart
from shardfx.compiler.spec import Pipeline, Spec, load_spec
from shardfx.compiler.spec.values import AUTO_AXES
from shardfx.compiler.torch_private import unwrap_compiled
from shardfx.eager.discovery import largest_part, whole_or_parts
from shardfx.frontend import Arguments, Compiler, Options, split_example
from shardfx.passes.request import Backend
from shardfx.passes.search.plan_candidates import Candidate, candidates
from shardfx.passes.search.plan_estimates import Estimate, estimate
from shardfx.passes.search.plan_profile import profile
from shardfx.passes.search.plan_rows import plan_rows
from shardfx.plans import Plan, planned_device
from shardfx.searching import budget, statements
from shardfx.searching.candidate_queue import CandidateQueue
from shardfx.searching.traced_model import TracedModel

# Full plans are made of about so many nodes in all. Counting nodes and not seconds keeps the ranks agreed.
_PLANNED_NODES = 50_000
_FEWEST_PLANS, _MOST_PLANS = 3, 12


@with_weights_taken_apart(lasting=False)
def search(
    model: nn.Module,
    spec: Spec | str | os.PathLike[str] = "mesh auto",
    *,
    example: tuple[Any, ...] | Mapping[str, Any],
    world_size: int,
    loss: Callable[..., Any] | None = None,
    hardware: Hardware | str | None = None,
    device: torch.device | str = "cuda",
    per_rank: bool = False,
    autograd: bool = False,
    backend: str = "eager",
) -> list[Plan]:
    """Return plans that fit `hardware`, the fastest first. Each has its complete spec as `plan.spec`.

    The statements in `spec` are kept. `example` is the global batch. With `per_rank` it is one data shard's,
    and plans are ranked by samples a second. The example and the model may be on the meta device.
    """
    model, spec = unwrap_compiled(model), load_spec(spec)
    options = Options(
        loss, planned_device(device), Hardware.of(hardware), Backend.named(backend), autograd, per_rank
    )
    world_size = spec.build_mesh(world_size).world_size
    return Search(TracedModel(model, spec, split_example(example), options), world_size).best()


def complete(
    model: nn.Module, spec: Spec, example: Arguments | None, options: Options, world_size: int | None
) -> Spec:
    """Return `spec` with ordinary statements in place of `mesh auto`, `tensor` and `memory`."""
    if spec.is_complete:
        return spec
    statement = spec.mesh if spec.mesh.auto else spec.tensor or spec.memory or spec.mesh
    if example is None:
        raise statement.span.error(
            f"`{statement}` needs an example, because it is worked out from the model's graph",
            "Pass one batch: shardfx.compile(model, spec, example=batch).",
        )
    from_trace = functools.partial(_complete_from_trace, model, spec, example, options, world_size)
    if not options.per_rank or spec.mesh.auto or spec.memory:
        return from_trace()
    compiler = Compiler(model, replace(spec, pipeline=None), options, world_size)
    return whole_or_parts(compiler, from_trace, functools.partial(_split_largest, compiler, spec, example))


def _complete_from_trace(
    model: nn.Module, spec: Spec, example: Arguments, options: Options, world_size: int | None
) -> Spec:
    mesh, traced = spec.build_mesh(world_size), TracedModel(model, spec, example, options)
    if spec.mesh.auto:
        return Search(traced, mesh.world_size).best()[0].spec
    spec = traced.with_tensor_layouts(mesh.size(spec.tensor.axis)) if spec.tensor else spec
    if spec.memory is None:
        return spec
    hardware = budget.within(spec.memory, traced.hardware, traced.device.type)
    plan = budget.fit(replace(spec, memory=None), lambda trial: traced.plan(trial, world_size), hardware)
    if not plan.fits(hardware):
        raise budget.failure(spec.memory, plan, hardware)
    return plan.spec


def _split_largest(whole: Compiler, spec: Spec, example: Arguments, reason: str) -> Spec:
    """Return `spec` with `tensor` applied to the largest module that can be traced."""
    assert spec.tensor
    part, arguments = largest_part(whole, whole.bind_example(example), reason)
    traced = TracedModel(part.model, replace(part.spec, tensor=spec.tensor), arguments, part.options)
    size = whole.mesh.size(spec.tensor.axis)
    by_name = {part.first_names[name]: entries for name, entries in traced.tensor_dims(size).items()}
    return replace(spec, tensor=None, params=statements.layouts(by_name, whole.storage) + spec.params)


class Search:
    def __init__(self, traced: TracedModel, world_size: int, progress: Callable[[str], object] = str) -> None:
        self._traced, self._world_size = traced, world_size
        self._hardware = budget.within(traced.spec.memory, traced.hardware, traced.device.type)
        self._progress = progress
        self._inputs = {name: shape for name, shape in traced.input_shapes.items() if shape}
        self._rows, tensor = plan_rows(traced.graph, self._inputs, traced.device), traced.tensor_plan(2)
        narrowed = {*tensor.dims, *(name for name, is_split in traced.stated.items() if is_split)}
        measured = profile(traced.graph, self._rows.size, tensor, narrowed, traced.hardware, traced.device)
        self._profile = replace(measured, per_shard=traced.call.per_rank)
        self._mixes_samples = False
        self.planned: list[Plan] = []  # whether they fit or not
        self._refusal: Exception | None = None

    def best(self) -> list[Plan]:
        queue = CandidateQueue(self._estimates(self._world_size), self._hardware, self._profile.per_shard)
        wanted = max(_FEWEST_PLANS, min(_MOST_PLANS, _PLANNED_NODES // len(self._traced.graph.nodes)))
        for attempt in range(1, 2 * wanted + 1):
            # The second plan is of what most people would write, so that the result is never worse.
            chosen = queue.next(self._is_usual if attempt == 2 else None)
            if chosen is None or (attempt > wanted and queue.fitting):
                break
            # A large model's plans are slow to make, so a third candidate must promise to be the fastest.
            fastest = min(map(self._seconds_a_batch, queue.fitting), default=math.inf)
            if attempt == wanted == _FEWEST_PLANS and queue.expected_seconds(chosen) >= fastest:
                break
            if plan := self._plan(chosen, attempt):
                queue.learn(chosen, plan)
            else:
                queue.drop(functools.partial(self._shares_the_fault, chosen))
        # Candidates treat all layers alike and offload nothing, so the best is refined layer by layer.
        leanest = min(self.planned, key=Plan.needed_bytes, default=None)
        rough = min(queue.fitting, key=self._seconds_a_batch) if queue.fitting else leanest
        if rough and (not queue.fitting or rough.spec.recompute != self._traced.spec.recompute):
            self._refine(rough)
        if not (fitting := [plan for plan in self.planned if plan.fits(self._hardware)]):
            raise self._failure(queue)
        return sorted(fitting, key=self._seconds_a_batch)

    def _refine(self, rough: Plan) -> None:
        self._progress(f"Choosing what each layer recomputes and offloads: {rough.spec.mesh}")
        spec = replace(rough.spec, recompute=self._traced.spec.recompute)
        known = {plan.spec: plan for plan in self.planned}
        plan = budget.fit(spec, lambda trial: known.get(trial) or self._traced.plan(trial), self._hardware)
        if plan.spec not in known:
            self.planned.append(plan)

    def _seconds_a_batch(self, plan: Plan) -> float:
        data_shards = plan.spec.build_mesh(self._world_size).size(*plan.spec.data_axes)
        return plan.step_seconds(self._hardware) / (data_shards if self._profile.per_shard else 1)

    def _is_usual(self, candidate: Candidate) -> bool:
        """Whether this is FSDP over all ranks."""
        return candidate.dp * candidate.ep == self._world_size and candidate.stage == 3

    def _estimates(self, world_size: int) -> dict[Candidate, Estimate]:
        fixed = _settled(self._traced.spec, world_size, self._traced.module_names)
        token_dim = 1 - self._rows.dim
        if (self._profile.tokens,) not in (dims[token_dim : token_dim + 1] for dims in self._inputs.values()):
            fixed.setdefault("cp", 1)  # the tokens are no dim of an input, as for an image's patches
        # Microbatches are cut from dim 0. They save no memory if all forwards run before any backward.
        if self._rows.dim or self._mixes_samples or self._traced.call.mode == "autograd":
            fixed.setdefault("microbatches", 1)
        possible = candidates(self._profile, world_size, self._hardware, fixed)
        return {candidate: estimate(candidate, self._profile, self._hardware) for candidate in possible}

    def _plan(self, candidate: Candidate, attempt: int) -> Plan | None:
        traced, model = self._traced, self._profile
        experts = {name: 0 for name in model.expert_names if candidate.ep > 1 and name not in traced.stated}
        by_axis = {"ep": experts, "tp": traced.tensor_plan(candidate.tp).dims if candidate.tp > 1 else {}}
        inputs = statements.input_dims(candidate, self._inputs, self._rows, model.tokens)
        layers = statements.patterns(dict.fromkeys(model.layer_names), traced.module_names)
        spec = statements.write(
            candidate,
            traced.spec,
            statements.input_layouts(inputs, self._inputs),
            statements.layouts(statements.param_dims(traced.shapes, by_axis), traced.shapes),
            [pattern for pattern, _ in layers],
        )
        spec = traced.with_split_tokens(spec, "tp", candidate.tp)
        self._progress(f"Planning candidate {attempt}: {spec.mesh}")
        try:
            self.planned.append(traced.plan(spec))
        except (CompileError, SpecError) as error:
            self._refusal = self._refusal or error
            self._mixes_samples |= isinstance(error, CompileError) and error.mixes_samples
            return None
        return self.planned[-1]

    def _shares_the_fault(self, refused: Candidate, other: Candidate) -> bool:
        """Whether `other` would be refused for the same reason as `refused`.

        A model that mixes samples allows no microbatches, and one with few modules allows no long pipeline.
        """
        if self._mixes_samples and refused.microbatches > 1:
            return other.microbatches > 1
        return other.mesh == refused.mesh

    def _failure(self, queue: CandidateQueue) -> Exception:
        if not self.planned:
            return self._refusal or self._traced.spec.mesh.span.error(
                f"there is no way to split {self._profile.rows} rows over {self._world_size} ranks "
                "with these statements",
                "Use a larger batch, or another number of ranks.",
            )
        leanest = min(self.planned, key=Plan.needed_bytes)
        usable, least = self._hardware.usable_bytes, leanest.needed_bytes()
        if self._traced.spec.memory:
            return budget.failure(self._traced.spec.memory, leanest, self._hardware)
        if least <= usable:  # but it offloads more than the host can take
            least = int(queue.least_bytes)
        if not (spec := self._traced.spec).mesh.auto and None not in spec.mesh.sizes:
            advice = "Write a larger mesh, or mesh auto"
        elif size := self._fewest_ranks(queue):
            advice = f"By estimate {size} ranks would do"
        else:
            advice = "More ranks would not help this batch"
        return CompileError(
            f"No spec fits {self._world_size} rank{'s' * (self._world_size > 1)}. The leanest found needs "
            f"{bytes_text(least)} a rank with AdamW, which is {bytes_text(least - usable)} too much.\n"
            f"{advice}. Shorter rows "
            f"{'' if spec.precision else 'or `precision compute=bf16` '}need less."
        )

    def _fewest_ranks(self, queue: CandidateQueue) -> int | None:
        """Return the smallest larger world size that is likely to fit, or None.

        It tries every size within one host, and beyond that eight sizes for each doubling, in whole hosts.
        """
        size, host = self._world_size, self._hardware.ranks_per_host
        while size < 256 * self._world_size:
            step = 1 if size < host else host * max(1, (1 << (size // host).bit_length()) // 16)
            size += step - size % step
            with contextlib.suppress(SpecError):  # the mesh cannot have this size
                if queue.would_fit(self._estimates(size)):
                    return size
        return None


def _settled(spec: Spec, world_size: int, modules: Sequence[str]) -> dict[str, object]:
    """Return the choices that the spec has made already."""
    fixed: dict[str, object] = {}
    if not spec.mesh.auto:
        mesh = spec.build_mesh(world_size)
        if mesh.axes != tuple(axis for axis in AUTO_AXES if axis in mesh.axes):
            raise spec.mesh.span.error(
                "the search needs its own names for the axes, in its own order",
                f"Write mesh auto, or name them from {', '.join(AUTO_AXES)}, in this order.",
            )
        fixed |= dict.fromkeys(AUTO_AXES, 1) | dict(zip(mesh.axes, mesh.sizes, strict=True))
    for statement, axis, meant in (spec.pipeline, "pp", "stages"), (spec.tensor, "tp", "tensor parallelism"):
        if statement and statement.axis != axis:
            raise statement.span.error(f"the search keeps {meant} on the axis {axis}", f"Write {axis} here.")
    if spec.inputs:  # an axis that they leave out would have nothing to split
        fixed |= {axis: 1 for axis in ("rep", "dp", "cp", "ep") if axis not in {*fixed, *spec.named_axes}}
    if spec.fsdp:
        fixed["stage"] = spec.fsdp_stage
    if spec.microbatches.stated or spec.microbatches.count > 1:
        fixed["microbatches"] = spec.microbatches.count
    if spec.pipeline:
        fixed["schedule"] = spec.pipeline.schedule
    if spec.pipeline and spec.pipeline.split and spec.mesh.auto:
        fixed["pp"] = _pipeline_ranks(spec.pipeline, world_size, modules)
    if spec.recompute:
        fixed["recomputed"] = "matmuls" if spec.recompute[-1].keeps_matmuls else "all"
    return fixed


def _pipeline_ranks(pipeline: Pipeline, world_size: int, modules: Sequence[str]) -> int:
    stages = 1 + len({name for pattern in pipeline.split for name in pattern.select(modules, "module")})
    if stages % pipeline.chunks or world_size % (stages // pipeline.chunks):
        raise pipeline.span.error(
            f"split makes {stages} stages, which {world_size} ranks cannot share with {pipeline.chunks} each",
            "Leave split out, or change it or the number of ranks.",
        )
    return stages // pipeline.chunks
