"""Runs a job's checks in child processes, and goes on after one fails, crashes or hangs."""

from __future__ import annotations

import faulthandler
import json
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from benchmarks.gpu_check.check import Check, Run
from benchmarks.gpu_check.suite import Job
from benchmarks.launch import launch

_LISTED_FAILURES, _TRACEBACK_LINES = 8, 30


@dataclass(frozen=True)
class Outcome:
    name: str
    status: Literal["ok", "FAILED", "CRASHED"]
    seconds: float
    closest: float = 0.0  # the largest error, as a share of its tolerance
    details: str = ""

    def __str__(self) -> str:
        margin = f"{self.closest:.0%} of tolerance" if self.status == "ok" else ""
        line = f"  {self.status:<8}{self.name:<48}{self.seconds:5.0f} s  {margin}".rstrip()
        return "\n      ".join([line, *self.details.splitlines()])


def run_job(job: Job, device_type: str, timeout: float) -> Iterator[Outcome]:
    """Yield and print the outcome of each check. `timeout` is the seconds that one check may take."""
    remaining = job.checks
    while remaining:
        with tempfile.TemporaryDirectory() as name:
            folder, crash, start = Path(name), None, time.monotonic()
            (folder / "outcomes").touch()
            try:
                launch(job.ranks, device_type, _run_checks, remaining, folder, timeout, **job.environment)
            except (ProcessRaisedException, ProcessExitedException) as error:
                stacks = [path.read_text().splitlines() for path in sorted(folder.glob("stack-*"))]
                stack = next(filter(None, stacks), [])[:_TRACEBACK_LINES]
                crash = "\n".join([*str(error).strip().splitlines()[-_TRACEBACK_LINES:], *stack])
            outcomes = [
                Outcome(**json.loads(line)) for line in (folder / "outcomes").read_text().splitlines()
            ]
        if crash is not None:
            # An exception may leave the GPU unusable or other ranks waiting, so the rest get new processes.
            name = remaining[len(outcomes)].name if len(outcomes) < len(remaining) else "shutting down"
            seconds = time.monotonic() - start - sum(outcome.seconds for outcome in outcomes)
            outcomes.append(Outcome(name, "CRASHED", seconds, details=crash))
            print(outcomes[-1], flush=True)
        yield from outcomes
        remaining = remaining[len(outcomes) :]


def _run_checks(device: torch.device, checks: Sequence[Check], folder: Path, timeout: float) -> None:
    # Left open, for a crash or a hang while the process shuts down.
    stack = (folder / f"stack-{dist.get_rank()}").open("w")
    faulthandler.enable(stack)
    control = dist.new_group(backend="gloo")  # so that reporting does not depend on what is being checked
    for number, check in enumerate(checks):
        faulthandler.dump_traceback_later(timeout, exit=True, file=stack)
        run, start = Run(device, folder / str(number)), time.monotonic()
        run.folder.mkdir(exist_ok=True)
        check.function(run)
        if device.type == "cuda":
            torch.cuda.synchronize()  # a kernel's error belongs to the check that launched it
        runs = [run] * dist.get_world_size()
        dist.all_gather_object(runs, run, control)
        if dist.get_rank() == 0:
            outcome = _outcome(check.name, runs, time.monotonic() - start)
            with (folder / "outcomes").open("a") as file:
                print(json.dumps(asdict(outcome)), file=file)
            print(outcome, flush=True)
        dist.barrier(control)


def _outcome(name: str, runs: Sequence[Run], seconds: float) -> Outcome:
    failures = list(dict.fromkeys(failure for run in runs for failure in run.failures))
    if len(failures) > _LISTED_FAILURES:
        failures[_LISTED_FAILURES:] = [f"and {len(failures) - _LISTED_FAILURES} more"]
    closest = max(run.closest for run in runs)
    return Outcome(name, "FAILED" if failures else "ok", seconds, closest, "\n".join(failures))
