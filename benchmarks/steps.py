"""Step times of shardfx and its peers, which take turns step by step in the same processes."""

from __future__ import annotations

import resource
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from benchmarks.contestants import CONTESTANTS, Job, Size, Step
from benchmarks.launch import launch, process_figure

# The peers of each strategy, and shardfx's specs for it.
HEATS = {
    "dp": (("floor", "DDP"), ("shardfx dp",)),
    "fsdp": (("FSDP2",), ("shardfx fsdp",)),
    "tp": (("DTensor tp", "DTensor tp, shared inputs"), ("shardfx tp",)),
    "pp": (("pipelining 1F1B",), ("shardfx 1f1b", "shardfx zero_bubble", "shardfx zbv")),
}
WARM_UP_STEPS = 4
# Training magnifies rounding. After 100 rounds, torch's own tools have drifted apart by nearly 1%.
_COMPARED_ROUNDS = 40


@dataclass(frozen=True)
class Result:
    seconds: list[float]  # of each step, on its slowest rank
    start_seconds: float  # to set up and take the first step
    sent_bytes: float  # by a rank in a step, as the kernel counts them
    page_faults: float  # of a rank in a step
    loss: float  # after the last step that is compared

    @staticmethod
    def of(by_rank: Sequence[Mapping]) -> Result:
        return Result(
            [max(step) for step in zip(*(rank["seconds"] for rank in by_rank), strict=True)],
            max(rank["start"] for rank in by_rank),
            statistics.mean(statistics.median(rank["sent"]) for rank in by_rank),
            statistics.mean(statistics.median(rank["faults"]) for rank in by_rank),
            statistics.mean(rank["loss"] for rank in by_rank if rank["loss"] is not None),
        )


def take_turns(
    makers: Mapping[str, Callable[[], Step]], device: torch.device, rounds: int
) -> dict[str, dict]:
    """This rank's figures for each contestant."""

    def clock() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    steps, figures = {}, {}
    for name, make in makers.items():
        began = clock()
        steps[name] = make()
        steps[name]()
        figures[name] = {"start": clock() - began, "seconds": [], "sent": [], "faults": []}
    names = list(steps)
    for turn in range(-WARM_UP_STEPS, rounds):
        # Each round begins with another contestant, so that none always runs first.
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            dist.barrier()
            sent, faults, began = process_figure("io", "wchar"), _page_faults(), clock()
            loss = steps[name]()
            if turn >= 0:
                figures[name]["seconds"].append(clock() - began)
                figures[name]["sent"].append(process_figure("io", "wchar") - sent)
                figures[name]["faults"].append(_page_faults() - faults)
            if turn < _COMPARED_ROUNDS:
                figures[name]["loss"] = None if loss is None else float(loss)
    return figures


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _heat(device: torch.device, names: Sequence[str], size: Size, compiled: bool, rounds: int) -> dict:
    job = Job(size, device, compiled)
    return take_turns({name: lambda name=name: CONTESTANTS[name](job) for name in names}, device, rounds)


def race(
    strategy: str,
    size: Size,
    compiled: bool,
    rounds: int,
    ranks: int = 2,
    device_type: str = "cpu",
    over_floor: bool = False,
) -> None:
    peers, ours = HEATS[strategy]
    names = list(dict.fromkeys(["floor"] * over_floor + [*peers, *ours]))
    report(launch(ranks, device_type, _heat, names, size, compiled, rounds), ours, over_floor)


def heading(title: str, over: str = "ours") -> None:
    columns = f"{'ms (quartiles)':>24}{f'over {over} (quartiles)':>28}{'MB sent':>9}"
    columns += f"{'page faults':>13}{'start s':>9}{'loss':>9}"
    print(f"\n{title:<30}{columns}", flush=True)


def report(by_rank: Sequence[Mapping], ours: Sequence[str], over_floor: bool = False) -> None:
    """Print each contestant's time over that of our best, or of the floor, round by round."""
    results = {name: Result.of([rank[name] for rank in by_rank]) for name in by_rank[0]}
    best = min((results[name] for name in ours), key=lambda result: statistics.median(result.seconds))
    base = results["floor"] if over_floor else best
    for name, result in results.items():
        times = quartiles([1e3 * seconds for seconds in result.seconds], 1)
        ratios = quartiles([a / b for a, b in zip(result.seconds, base.seconds, strict=True)], 2)
        figures = f"{result.sent_bytes / 1e6:>9.1f}{result.page_faults:>13.0f}"
        figures += f"{result.start_seconds:>9.1f}{result.loss:>9.4f}"
        print(f"  {name:<28}{times:>24}{'' if result is base else ratios:>28}{figures}", flush=True)
    # The floor's processes train apart. All the others train the same model, or their times mean nothing.
    for name, result in results.items():
        if name != "floor" and not abs(result.loss - best.loss) <= 0.01 * best.loss:
            raise SystemExit(f"{name} reached a loss of {result.loss}, and shardfx one of {best.loss}.")


def quartiles(values: Sequence[float], digits: int) -> str:
    low, middle, high = statistics.quantiles(values, n=4)
    return f"{middle:.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"
