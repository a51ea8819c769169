"""`memory SIZE`: add the `recompute` and `offload` statements with which a spec fits, at the least cost.

Choices come from estimates, and each set of them is then planned in full. That plan decides whether they fit,
and corrects the estimates for the next round.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.memory import tensor_limit
from shardfx.compiler.errors import SpecError
from shardfx.compiler.ir.printing import bytes_text
from shardfx.compiler.spec import Pattern, Spec
from shardfx.compiler.spec.values import Budget, Offload, Recompute
from shardfx.passes.memory.plan_budget import Choice, Stage
from shardfx.passes.memory.plan_parts import Part, measure_parts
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
    stage_parts = {
        rank: measure_parts(plan._program(rank), hardware, request.recomputed)
        for rank in plan._fullest_of_each_stage()
    }
    all_parts = {name: part for parts in stage_parts.values() for name, part in parts.items()}
    # With one parameter on the host, torch's AdamW steps them one by one, and needs no temporaries.
    least = {
        _largest_trained(parts): Choice(offloads_params=True)
        for rank, parts in stage_parts.items()
        if request.budget_bytes and plan._optimizer_bytes(rank) > limit
    }

    def choose(host_limit: float) -> dict[str, Choice]:
        """Return new choices, from the latest plan. A layer on two stages gets the choices of both."""
        merged: dict[str, Choice] = {}
        for rank, parts in stage_parts.items():
            stage = Stage(plan._program(rank), parts, request.batch.microbatches, hardware)
            chosen = stage.choose(plan._memory(rank), choices, least, limit * (1 - margin), host_limit)
            for name, choice in chosen.items():
                merged[name] = Choice(*map(max, choice, merged.get(name, choice)))  # type: ignore[arg-type]
        return merged

    choices, margin, host_limit = dict[str, Choice](), _MARGIN, hardware.host_gb * 1e9
    tried, best, leanest = {spec}, None, plan
    for _ in range(_MOST_PLANS):
        chosen = choose(host_limit)
        if best is None and _with_choices(spec, chosen, all_parts) in tried:
            chosen = choose(host_limit := math.inf)  # so that the error can say how much the host lacks
        if (candidate := _with_choices(spec, chosen, all_parts)) in tried:
            break
        tried.add(candidate)
        plan, choices = make_plan(candidate), chosen
        limit = plan._limit_bytes(hardware)
        leanest = min(leanest, plan, key=lambda other: max(limit, other.needed_bytes()))
        if not plan.fits(hardware):
            margin *= 2 if len(tried) > 2 else 1
            continue
        best = min(best or plan, plan, key=lambda other: other.step_seconds(hardware))
        if plan.needed_bytes() >= limit * (1 - _CLOSE):
            break
    if best is None and leanest.needed_bytes() > limit:
        plan = make_plan(_with_choices(spec, dict.fromkeys(all_parts, Choice(2, True, True)), all_parts))
        leanest = min(leanest, plan, key=Plan.needed_bytes)
    return best or leanest


def _largest_trained(parts: Mapping[str, Part]) -> str:
    """Return the part with the largest gradients. Layers come first, and among equals the last."""
    layers = [name for name, part in parts.items() if part.is_layer and part.gradient_bytes]
    return max(reversed(layers or list(parts)), key=lambda name: parts[name].gradient_bytes)


def _with_choices(spec: Spec, choices: Mapping[str, Choice], parts: Mapping[str, Part]) -> Spec:
    def named(is_chosen: Callable[[Choice, Part], object]) -> Iterator[Pattern]:
        return ranges([name for name, choice in choices.items() if is_chosen(choice, parts[name])])

    but_matmuls = named(lambda choice, part: choice.recompute == 1 and part.kept_bytes[1:])
    entirely = named(lambda choice, part: choice.recompute == 2 and part.kept_bytes[1:])
    params = named(lambda choice, part: choice.offloads_params and part.parameter_bytes)
    activations = named(lambda choice, part: choice.offloads_activations and part.is_layer)
    recompute = (*map(Recompute, entirely), *(Recompute(layers, True) for layers in but_matmuls))
    offload = [Offload("params", pattern) for pattern in params]
    offload += [Offload("activations", pattern) for pattern in activations]
    return replace(spec, recompute=(*spec.recompute, *recompute), offload=(*spec.offload, *offload))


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
