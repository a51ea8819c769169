"""`memory SIZE`: add the `recompute` and `offload` statements with which a spec fits, at the least cost.

Choices come from estimates, and each set of them is then planned in full. That plan decides whether they fit,
and corrects the estimates for the next round.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.memory import tensor_limit
from shardfx.compiler.errors import SpecError
from shardfx.compiler.ir.printing import bytes_text
from shardfx.compiler.spec import Spec
from shardfx.compiler.spec.values import Budget, Offload, Recompute
from shardfx.passes.memory.plan_budget import Choice, Stage
from shardfx.passes.memory.plan_parts import Part, lifetimes, measure_parts
from shardfx.plans import Plan
from shardfx.searching.statements import ranges

_MOST_PLANS = 6
# Fractions of the limit: what the estimates leave free, and what a plan may leave free to be good enough.
_MARGIN, _CLOSE = 0.005, 0.03


def within(budget: Budget | None, hardware: Hardware, device_type: str) -> Hardware:
    """Return `hardware` with the most memory that tensors could take under a budget."""
    if budget is None:
        return hardware
    return replace(hardware, memory_gb=max(1.0, tensor_limit(budget.nbytes, 0, device_type)) / 1e9, slack=0)


def fit(spec: Spec, make_plan: Callable[[Spec], Plan], hardware: Hardware) -> Plan:
    """Return the fastest plan found that fits, or else the leanest. All statements of `spec` are kept."""
    plan = make_plan(spec)
    if plan.fits(hardware):
        return plan
    limit, request = plan._limit_bytes(hardware), plan._partition.request
    ranks = plan._fullest_of_each_stage()
    parts = [measure_parts(plan._program(rank), hardware, request.recomputed) for rank in ranks]
    least: dict[str, Choice] = {}
    for rank, own in zip(ranks, parts, strict=True):
        # With one parameter on the host, torch's AdamW steps them one by one, and needs no temporaries.
        if request.budget_bytes and plan._optimizer_bytes(rank) > limit:
            last = max(
                reversed(own),
                key=lambda name: (
                    own[name].is_layer and own[name].gradient_bytes > 0,
                    own[name].gradient_bytes,
                ),
            )
            least[last] = Choice(offloads_params=True)

    def choose(
        plan: Plan, made_with: Mapping[str, Choice], limit: float, host_limit: float
    ) -> dict[str, Choice]:
        merged: dict[str, Choice] = {}
        for rank, own in zip(ranks, parts, strict=True):
            memory = plan._memory(rank)
            stage = Stage(own, lifetimes(plan._program(rank), own), request.batch.microbatches, hardware)
            curve = [nbytes + memory.adamw_bytes for nbytes in memory.by_instruction]
            for name, choice in stage.choose(
                curve, memory.host_bytes, made_with, least, limit, host_limit
            ).items():
                merged[name] = Choice(*map(max, choice, merged.get(name, choice)))  # type: ignore[arg-type]
        return merged

    everything = {name: part for own in parts for name, part in own.items()}
    choices, margin, host_limit = dict[str, Choice](), _MARGIN, hardware.host_gb * 1e9
    tried, best, leanest = {spec}, None, plan
    for _ in range(_MOST_PLANS):
        chosen = choose(plan, choices, limit * (1 - margin), host_limit)
        if (candidate := _with_choices(spec, chosen, everything)) in tried and best is None:
            # So that the error can say how much of the host's memory would do.
            chosen = choose(plan, choices, limit * (1 - margin), host_limit := math.inf)
            candidate = _with_choices(spec, chosen, everything)
        if candidate in tried:
            break
        tried.add(candidate)
        plan, choices = make_plan(candidate), chosen
        limit = plan._limit_bytes(hardware)
        leanest = min(leanest, plan, key=lambda it: max(limit, it.needed_bytes()))
        if not plan.fits(hardware):
            margin *= 2 if len(tried) > 2 else 1
            continue
        best = min(best or plan, plan, key=lambda it: it.step_seconds(hardware))
        if plan.needed_bytes() >= limit * (1 - _CLOSE):
            break
    if best is None and leanest.needed_bytes() > limit:
        plan = make_plan(_with_choices(spec, dict.fromkeys(everything, Choice(2, True, True)), everything))
        leanest = min(leanest, plan, key=Plan.needed_bytes)
    return best or leanest


def _with_choices(spec: Spec, choices: Mapping[str, Choice], parts: Mapping[str, Part]) -> Spec:
    def named(is_chosen: Callable[[Choice, Part], object]) -> list[str]:
        return [name for name, choice in choices.items() if is_chosen(choice, parts[name])]

    but_matmuls = named(lambda choice, part: choice.recompute == 1 and part.kept_bytes[1:])
    entirely = named(lambda choice, part: choice.recompute == 2 and part.kept_bytes[1:])
    params = named(lambda choice, part: choice.offloads_params and part.parameter_bytes)
    activations = named(lambda choice, part: choice.offloads_activations and part.is_layer)
    return replace(
        spec,
        recompute=(
            *spec.recompute,
            *map(Recompute, ranges(entirely)),
            *(Recompute(it, True) for it in ranges(but_matmuls)),
        ),
        offload=(
            *spec.offload,
            *(Offload("params", pattern) for pattern in ranges(params)),
            *(Offload("activations", pattern) for pattern in ranges(activations)),
        ),
    )


def failure(budget: Budget, leanest: Plan, hardware: Hardware) -> SpecError:
    """Return the error for a budget that the leanest plan does not meet."""
    if (reserved := leanest.reserved_bytes()) > budget.nbytes:
        return budget.span.error(
            f"the step does not fit. With recomputing and offloading it still needs {bytes_text(reserved)} a "
            f"rank, which is {bytes_text(reserved - budget.nbytes)} too much",
            leanest._advice(hardware),
        )
    needed, available = leanest.host_bytes(), hardware.host_gb * 1e9
    return budget.span.error(
        f"to fit this, each rank must offload {bytes_text(needed)}, but has {bytes_text(available)} of host "
        f"memory, which is {bytes_text(needed - available)} too little",
        "Allow more device memory, shard over more hosts, or train fewer parameters.",
    )
