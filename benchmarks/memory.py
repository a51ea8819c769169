"""Peak resident memory of a rank, each contestant in fresh processes."""

from __future__ import annotations

import torch

import shardfx
from benchmarks.contestants import CONTESTANTS, SPECS, Job, Size
from benchmarks.launch import launch, process_figure
from shardfx.compiler.cost.memory import memory

NAMES = (
    *("DDP", "shardfx dp"),
    *("FSDP2", "shardfx fsdp", "shardfx fsdp, recompute"),
    *("DTensor tp", "shardfx tp"),
    *("pipelining 1F1B", "shardfx 1f1b"),
)
STEPS = 8


def _train(device: torch.device, name: str, size: Size) -> tuple[int, int]:
    """The resident bytes after imports, and at their peak."""
    before = process_figure("status", "VmRSS")
    step = CONTESTANTS[name](Job(size, device))
    for _ in range(STEPS):
        step()
    return 1024 * before, 1024 * process_figure("status", "VmHWM")


def _planned_activation_bytes(spec: str, size: Size) -> int:
    job = Job(size, torch.device("cpu"))
    example = next(job.batches())
    plan = shardfx.plan(job.model(), spec, example=example, world_size=2)
    return memory(plan._partition.program(0), pairwise=True).activation_bytes


def measure(title: str, size: Size) -> None:
    print(
        f"\n{title:<30}{'peak RSS MB':>13}{'over FSDP2':>12}{'imports MB':>12}{'planned activations MB':>24}"
    )
    found = {name: max(launch(2, "cpu", _train, name, size), key=lambda it: it[1]) for name in NAMES}
    for name, (imports, peak) in found.items():
        spec = SPECS.get(name.removeprefix("shardfx "))
        planned = f"{_planned_activation_bytes(spec, size) / 1e6:.0f}" if spec else ""
        ratio = peak / max(found["FSDP2"][1], 1)
        print(f"  {name:<28}{peak / 1e6:>13.0f}{ratio:>12.2f}{imports / 1e6:>12.0f}{planned:>24}", flush=True)
