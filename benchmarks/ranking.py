"""Whether the cost model, given measured hardware, puts first a spec that is really among the fastest."""

from __future__ import annotations

import functools
import operator
import statistics
from dataclasses import asdict

import torch

import shardfx
from benchmarks import steps
from benchmarks.contestants import DP, SPECS, Job, Size, ours
from benchmarks.launch import launch

_LAYERS = "\nrecompute model.layers.*"
CANDIDATES = SPECS | {
    "dp, 4 microbatches": DP + "microbatches 4",
    "dp, recompute": DP + _LAYERS,
    "dp, recompute but matmuls": DP + _LAYERS + " keep=matmuls",
    "fsdp stage 1": DP + "fsdp dp stage=1",
    "fsdp, 2 microbatches": DP + "fsdp dp\nmicrobatches 2",
    "tensor tp": "mesh tp=*\ntensor tp",
    "cp": "mesh cp=*\ninput ** (_, cp)",
    "gpipe, 2 microbatches": "mesh pp=*\nmicrobatches 2\npipeline pp schedule=gpipe",
    "mesh auto": "mesh auto",
}


def heat(device: torch.device, specs: dict[str, str], size: Size, rounds: int) -> dict:
    hardware, job = shardfx.measure_hardware(device), Job(size, device)
    options = {"example": next(job.batches()), "world_size": 2, "device": device}
    plans = {
        name: shardfx.search(job.model(), hardware=hardware, **options)[0]
        if spec == "mesh auto"
        else shardfx.plan(job.model(), spec, **options)
        for name, spec in specs.items()
    }
    makers = {name: functools.partial(ours, str(plan.spec), job) for name, plan in plans.items()}
    timed = steps.take_turns(makers, device, rounds)
    planned = {name: plan.step_seconds(hardware) for name, plan in plans.items()}
    return {"hardware": asdict(hardware), "timed": timed, "planned": planned}


def measure(title: str, size: Size, rounds: int) -> None:
    by_rank = launch(2, "cpu", heat, CANDIDATES, size, rounds)
    planned = by_rank[0]["planned"]
    rounds = {name: steps.Result.of([rank["timed"][name] for rank in by_rank]).seconds for name in planned}
    # Against each round's own pace, since the cores' speed drifts.
    paces = [statistics.mean(times) for times in zip(*rounds.values(), strict=True)]
    timed = {
        name: statistics.median(paces) * statistics.median(map(operator.truediv, times, paces))
        for name, times in rounds.items()
    }
    print(f"\n{title:<30}{'planned ms':>12}{'measured ms':>13}{'over the fastest':>18}")
    for name in sorted(planned, key=planned.get):
        figures = f"{1e3 * planned[name]:>12.0f}{1e3 * timed[name]:>13.0f}"
        print(f"  {name:<28}{figures}{timed[name] / min(timed.values()):>18.2f}")
    print("  " + " ".join(f"{name}={value:g}" for name, value in by_rank[0]["hardware"].items()), flush=True)
