"""Let the compiler write the spec: `tensor AXIS`, `mesh auto` and `search`.

It searches specs and not layouts of ops, so the result is a file that a person can read, and its numbers are
one process's like those of any spec.
"""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardfx.compiler.capture.call import Loss
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import CompileError, SpecError
from shardfx.compiler.ir.printing import bytes_text
from shardfx.compiler.ir.trace import Mode
from shardfx.compiler.spec import Spec, load_spec
from shardfx.compiler.spec.values import AUTO_AXES
from shardfx.frontend import Arguments, split_example
from shardfx.passes.search.plan_candidates import Candidate, Estimate, candidates, estimate
from shardfx.passes.search.plan_profile import profile
from shardfx.planning import Plan, planned_device
from shardfx.searching import statements
from shardfx.searching.subject import Subject

# Full plans are made of about so many nodes in all. Counting nodes and not seconds keeps the ranks agreed.
_PLANNED_NODES = 50_000
_FEWEST_PLANS, _MOST_PLANS = 3, 12
# A candidate whose estimate is this many times the memory is not worth a plan.
_HOPELESS = 1.3


def search(
    model: nn.Module,
    spec: Spec | str | os.PathLike[str] = "mesh auto",
    *,
    example: tuple[Any, ...] | Mapping[str, Any],
    world_size: int,
    loss: Callable[..., Any] | None = None,
    hardware: Hardware | str | None = None,
    device: torch.device | str = "cuda",
) -> list[Plan]:
    """Plans that fit `hardware`, the fastest first. Each has its complete spec as `plan.spec`.

    Whatever `spec` states is kept. `example` is a whole batch. It and the model may be on meta.
    """
    spec, hardware = load_spec(spec), Hardware.of(hardware)
    ranks = spec.build_mesh(world_size).world_size
    return Search(
        Subject(model, spec, split_example(example), loss, planned_device(device)), ranks, hardware
    ).best()


def complete(
    model: nn.Module,
    spec: Spec,
    example: Arguments | None,
    loss: Loss | None,
    world_size: int | None,
    device: torch.device,
    hardware: Hardware | None = None,
    mode: Mode = "train",
) -> Spec:
    """`spec` with ordinary statements in place of `mesh auto` and `tensor`."""
    if not (spec.mesh.auto or spec.tensor):
        return spec
    statement = spec.tensor if spec.tensor and not spec.mesh.auto else spec.mesh
    if example is None:
        raise statement.span.error(
            f"`{statement}` needs an example, because it is worked out from the model's graph",
            "Pass one batch: shardfx.compile(model, spec, example=batch).",
        )
    if spec.tensor and not spec.mesh.auto:
        size = spec.build_mesh(world_size).size(spec.tensor.axis)
        return Subject(model, spec, example, loss, device, mode).with_tensor_layouts(size)
    ranks = spec.build_mesh(world_size).world_size
    if mode == "autograd":  # every microbatch's forward runs before any backward, so they save no memory
        spec = replace(spec, microbatches=replace(spec.microbatches, stated=True))
    subject = Subject(model, spec, example, loss, device, mode)
    return Search(subject, ranks, Hardware.of(hardware)).best()[0].spec


class Search:
    def __init__(
        self,
        subject: Subject,
        world_size: int,
        hardware: Hardware,
        progress: Callable[[str], object] = str,
    ) -> None:
        self._subject, self._world_size, self._hardware = subject, world_size, hardware
        self._progress = progress
        self._inputs = {name: tuple(it.shape) for name, it in subject.call.tensors.items() if it.dim()}
        rows = Counter(sizes[0] for sizes in self._inputs.values() if sizes[0] > 1).most_common(1)
        self._profile = profile(subject.graph, rows[0][0] if rows else 1, subject.tensor_plan(2), hardware)
        self.planned: list[Plan] = []  # whether they fit or not
        self._refusal: Exception | None = None

    def best(self) -> list[Plan]:
        hardware, left = self._hardware, self._estimates(self._world_size)
        wanted = max(_FEWEST_PLANS, min(_MOST_PLANS, _PLANNED_NODES // len(self._subject.graph.nodes)))
        fitting, meshes = list[Plan](), Counter[tuple[int, ...]]()
        errors = dict[object, float]()  # a kind's plan over its estimate, where that has misled
        for attempt in range(1, 2 * wanted + 1):
            if not left or (attempt > wanted and fitting):
                break
            likely = _likely(left, errors, hardware)
            # The second plan is of what most people would write, so that the result is never worse. After
            # that, a mesh that has had a plan must promise more, so that other meshes get theirs.
            if usual := [it for it in likely if attempt == 2 and it.is_usual(self._world_size)]:
                chosen = min(usual, key=lambda it: left[it].seconds)
            elif likely:
                chosen = min(likely, key=lambda it: left[it].seconds * (1 + 0.05 * meshes[it[:6]]))
            else:
                chosen = min(left, key=lambda it: left[it].peak_bytes * errors.get(it.kind, 1.0))
                if fitting or (self.planned and left[chosen].peak_bytes > _HOPELESS * hardware.usable_bytes):
                    break
            guess, plan = left.pop(chosen), self._plan(chosen, attempt)
            meshes[chosen[:6]] += 1
            if plan is None:
                left = {it: left[it] for it in left if not _shares_the_fault(it, chosen)}
                continue
            fits, promised = plan.fits(hardware), bool(likely)
            if fits:
                fitting.append(plan)
            if fits != promised or not fitting:  # the advice for a failed search needs the errors too
                errors[chosen.kind] = plan.needed_bytes() / guess.peak_bytes
        if not fitting:
            raise self._failure(errors)
        return sorted(fitting, key=lambda plan: plan.step_seconds(hardware))

    def _estimates(self, world_size: int) -> dict[Candidate, Estimate]:
        fixed = _settled(self._subject.spec, world_size)
        if (self._profile.tokens,) not in (sizes[1:2] for sizes in self._inputs.values()):
            fixed.setdefault("cp", 1)  # the tokens are no dim of an input, as for an image's patches
        found = candidates(self._profile, world_size, self._hardware, fixed)
        return {it: estimate(it, self._profile, self._hardware) for it in found}

    def _plan(self, it: Candidate, attempt: int) -> Plan | None:
        subject, model = self._subject, self._profile
        experts = {name: 0 for name in model.expert_names if it.ep > 1 and name not in subject.fixed}
        by_axis = {"ep": experts, "tp": subject.tensor_plan(it.tp).dims if it.tp > 1 else {}}
        inputs = statements.input_dims(it, self._inputs, model.rows, model.tokens)
        layers = statements.patterns(dict.fromkeys(model.layer_names), subject.module_names)
        spec = statements.write(
            it,
            subject.spec,
            statements.layouts(inputs, self._inputs),
            statements.layouts(statements.param_dims(subject.shapes, by_axis), subject.shapes),
            [pattern for pattern, _ in layers],
        )
        spec = subject.with_split_tokens(spec, "tp", it.tp)
        self._progress(f"Planning candidate {attempt}: {spec.mesh}")
        try:
            self.planned.append(Plan(subject.partition(spec)))
        except (CompileError, SpecError) as error:
            self._refusal = self._refusal or error
            return None
        return self.planned[-1]

    def _failure(self, errors: Mapping[object, float]) -> Exception:
        if not self.planned:
            return self._refusal or self._subject.spec.mesh.span.error(
                f"there is no way to split {self._profile.rows} rows over {self._world_size} ranks "
                "with these statements",
                "Use a larger batch, or another number of ranks.",
            )
        usable, least = self._hardware.usable_bytes, min(plan.needed_bytes() for plan in self.planned)
        if not (spec := self._subject.spec).mesh.auto and None not in spec.mesh.sizes:
            advice = "Write a larger mesh, or mesh auto"
        elif size := self._fewest_ranks(errors):
            advice = f"By estimate {size} ranks would do"
        else:
            advice = "More ranks would not help this batch"
        return CompileError(
            f"No spec fits {self._world_size} rank{'s' * (self._world_size > 1)}. The leanest found needs "
            f"{bytes_text(least)} a rank with AdamW, which is {bytes_text(least - usable)} too much.\n"
            f"{advice}. Shorter rows "
            f"{'' if spec.precision else 'or `precision compute=bf16` '}need less."
        )

    def _fewest_ranks(self, errors: Mapping[object, float]) -> int | None:
        """Within a host it tries every number, and beyond that eight for each doubling, in whole hosts."""
        size, host = self._world_size, self._hardware.ranks_per_host
        while size < 256 * self._world_size:
            step = 1 if size < host else host * max(1, (1 << (size // host).bit_length()) // 16)
            size += step - size % step
            with contextlib.suppress(SpecError):  # the mesh cannot have this size
                if _likely(self._estimates(size), errors, self._hardware):
                    return size
        return None


def _likely(
    estimates: Mapping[Candidate, Estimate], errors: Mapping[object, float], hardware: Hardware
) -> list[Candidate]:
    """Those that promise to fit. A kind that has had no plan is trusted until two others have misled."""
    unknown = min(errors.values()) if len(errors) > 1 else 1.0
    needs = ((it, guess.peak_bytes * errors.get(it.kind, unknown)) for it, guess in estimates.items())
    return [it for it, needed in needs if needed <= hardware.usable_bytes]


def _settled(spec: Spec, world_size: int) -> dict[str, object]:
    """The choices that the spec makes itself."""
    fixed: dict[str, object] = {}
    if not spec.mesh.auto:
        mesh = spec.build_mesh(world_size)
        if mesh.axes != tuple(axis for axis in AUTO_AXES if axis in mesh.axes):
            raise spec.mesh.span.error(
                "the search needs its own names for the axes, in its own order",
                f"Write mesh auto, or name them from {', '.join(AUTO_AXES)}, in this order.",
            )
        fixed |= dict.fromkeys(AUTO_AXES, 1) | dict(zip(mesh.axes, mesh.sizes, strict=True))
    for statement, axis, meant in (
        (spec.pipeline, "pp", "stages"),
        (spec.tensor, "tp", "tensor parallelism"),
    ):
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
    if spec.recompute:
        fixed["recomputed"] = "matmuls" if spec.recompute[-1].keeps_matmuls else "all"
    return fixed


def _shares_the_fault(it: Candidate, refused: Candidate) -> bool:
    """A model that mixes samples refuses all microbatches, and one with few modules any long pipeline."""
    return it.microbatches > 1 if refused.microbatches > 1 else it[:6] == refused[:6]
