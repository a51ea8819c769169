"""The changes to a spec that would shrink what is large at its peak of memory."""

from __future__ import annotations

from collections import Counter

from shardfx.compiler.report.figures import Figures

# Less than this fraction of the memory is not worth a change.
_LARGE = 0.2


def memory_advice(figures: Figures) -> list[str]:
    """Return what to try, starting with the changes for the kind of memory that is largest."""
    memory, by_kind = figures.fullest.memory, Counter[str]()
    for kinds in figures.memory_by_module.values():
        by_kind.update(kinds)
    keeps_gathered = figures.spec.fsdp_stage in (1, 2)
    parts = [
        (by_kind["activations"], _for_activations(figures)),
        (memory.parameter_bytes + memory.gradient_bytes + memory.adamw_bytes, _for_state(figures)),
        (by_kind["gathered weights"], ["fsdp stage=3" if keeps_gathered else "tensor parallelism"]),
    ]
    large = _LARGE * figures.fullest.total_bytes
    ranked = sorted(parts, key=lambda part: -part[0])
    advice = [change for nbytes, changes in ranked if nbytes >= large for change in changes]
    return advice or ["a smaller batch"]


def can_trade_time(figures: Figures) -> bool:
    """Return whether a budget would help: none is set, and much is on the device that could leave it."""
    memory, spec = figures.fullest.memory, figures.spec
    movable = memory.parameter_bytes + memory.gradient_bytes + memory.adamw_bytes
    movable += 0 if spec.recompute and spec.offloaded("activations") else memory.activation_bytes
    return not figures.budget_bytes and movable >= _LARGE * figures.fullest.total_bytes


def _for_activations(figures: Figures) -> list[str]:
    spec, changes = figures.spec, []
    if figures.budget_bytes:
        pass  # the compiler has recomputed all that helps
    elif not spec.recompute:
        changes.append("recompute")
    elif any(statement.keeps_matmuls for statement in spec.recompute):
        changes.append("recompute without keep=matmuls")
    # `loss.backward()` and GPipe keep the activations of all microbatches at once.
    if figures.autograd:
        changes += ["forward_backward with microbatches"] * (figures.rows_per_shard > 1)
    elif spec.pipeline and spec.pipeline.schedule == "gpipe":
        changes.append("schedule=1f1b")
    elif figures.rows_per_shard > spec.microbatches.count:
        changes.append("more microbatches")
    return changes or ["shorter rows", "tensor or context parallelism"]


def _for_state(figures: Figures) -> list[str]:
    spec = figures.spec
    sharded_over = spec.fsdp.axes if spec.fsdp else ()
    copies = [axis for axis in spec.data_axes if figures.mesh.size(axis) > 1 and axis not in sharded_over]
    if copies:
        return [f"fsdp over {' and '.join(copies)}" + " too" * bool(sharded_over)]
    return ["more ranks" if spec.fsdp else "fsdp over more ranks"]
