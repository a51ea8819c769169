"""The result of a search, for people."""

from __future__ import annotations

from collections.abc import Sequence

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.ir.printing import bytes_text, seconds_text
from shardfx.plans import Plan


def table(planned: Sequence[Plan], hardware: Hardware) -> str:
    """A row for each plan, and then the best one's spec. At least one must fit."""
    plans = sorted(planned, key=lambda plan: (not plan.fits(hardware), plan.step_seconds(hardware)))
    rows = [("step", "memory", "spec", "")]
    for plan in plans:
        figures = seconds_text(plan.step_seconds(hardware)), bytes_text(plan.needed_bytes())
        rows.append((*figures, _outline(plan), _verdict(plan, plans[0], hardware)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(
        [*lines, "", "Both are estimates for one rank, with AdamW. The best spec:", "", str(plans[0].spec)]
    )


def _outline(plan: Plan) -> str:
    spec = plan.spec
    parts = [
        str(spec.mesh).removeprefix("mesh "),
        spec.fsdp and f"fsdp stage {spec.fsdp_stage}",
        spec.pipeline and spec.pipeline.schedule,
        spec.microbatches.count > 1 and str(spec.microbatches),
        spec.recompute and "recompute" + " but matmuls" * spec.recompute[-1].keeps_matmuls,
        spec.offload and "offload",
    ]
    return ", ".join(part for part in parts if isinstance(part, str))


def _verdict(plan: Plan, best: Plan, hardware: Hardware) -> str:
    if plan is best:
        return "the best"
    if plan.host_bytes() > hardware.host_gb * 1e9:
        return f"lacks {bytes_text(plan.host_bytes() - hardware.host_gb * 1e9)} on the host"
    if not plan.fits(hardware) and plan.needed_bytes() <= hardware.usable_bytes:
        return "exceeds the budget"
    if not plan.fits(hardware):
        return f"lacks {bytes_text(plan.needed_bytes() - hardware.usable_bytes)}"
    own, least = plan.seconds_by_cause(hardware), best.seconds_by_cause(hardware)
    cause = max(own, key=lambda cause: own[cause] - least[cause])
    return f"{seconds_text(own[cause] - least[cause])} more in {cause}"
