"""Compares shardfx with plain PyTorch on this machine's GPUs, and writes one report of the results."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

import shardfx
from benchmarks.gpu_check.runner import run_job
from benchmarks.gpu_check.suite import jobs_for

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_MAX_CONNECTIONS", "PYTORCH_CUDA_ALLOC_CONF", "NCCL_ALGO")


def main() -> int:
    options = _parser().parse_args()
    gpus = 0 if options.rehearse else torch.cuda.device_count()
    if not (gpus or options.rehearse):
        sys.exit(f"No GPU found, so nothing was checked. {sys.executable} has torch {torch.__version__}.")
    if gpus and torch.version.hip:
        sys.exit("shardfx does not run on AMD GPUs, so nothing was checked.")
    if options.benchmark:
        from benchmarks.gpu_check.speed import benchmark  # only this needs transformers

        benchmark(gpus)
        return 0
    jobs = [
        replace(job, checks=[check for check in job.checks if options.only in check.name])
        for job in jobs_for(gpus, tuple(options.backends))
    ]
    if not any(job.checks for job in jobs):
        sys.exit(f"No check has {options.only!r} in its name.")
    options.report.parent.mkdir(parents=True, exist_ok=True)
    counts, start = Counter[str](), time.monotonic()
    with options.report.open("w", buffering=1) as report:

        def say(text: str) -> None:
            print(text, file=report)
            print(text, flush=True)

        say(describe_machine(gpus))
        for job in (job for job in jobs if job.checks):
            say(f"\n{job.title}")
            for outcome in run_job(job, "cuda" if gpus else "cpu", options.timeout):
                print(outcome, file=report)
                counts[outcome.status] += 1
        totals = ", ".join(f"{counts[status]} {status.lower()}" for status in ("ok", "FAILED", "CRASHED"))
        say(f"\n{totals}, in {time.monotonic() - start:.0f} s")
    print(f"The report is in {options.report}.")
    return int(counts["ok"] != counts.total())


def describe_machine(gpus: int) -> str:
    root = Path(__file__).parents[2]  # shardfx runs from the checkout, and need not be installed
    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    commit = _output("git", "-C", str(root), "describe", "--always", "--dirty")
    lines = [
        f"shardfx {shardfx.__version__} (commit {commit}), torch {torch.__version__}, "
        f"Triton {triton.version if triton else 'missing'}",
        f"Python {platform.python_version()} on {platform.platform()}",
    ]
    if not gpus:
        return "\n".join([*lines, "A rehearsal on the CPU. It says nothing about any GPU."])
    driver = _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    lines.append(
        f"CUDA {torch.version.cuda}, driver {driver}, cuDNN {torch.backends.cudnn.version()}, NCCL {nccl}"
    )
    devices = Counter(
        f"{gpu.name} (SM {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)"
        for gpu in map(torch.cuda.get_device_properties, range(gpus))
    )
    lines += [f"{count} x {device}" for device, count in devices.items()]
    return "\n".join(lines + [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ])


def _output(*command: str) -> str:
    """Return the first line that a program prints, or "unknown" if it is missing or fails."""
    result = shutil.which(command[0]) and subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout.partition("\n")[0] if result and not result.returncode else "unknown"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=("eager", "inductor"), default=["eager", "inductor"])
    parser.add_argument("--only", default="", metavar="TEXT", help="run the checks with TEXT in their name")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.txt"), metavar="FILE")
    parser.add_argument("--timeout", type=float, default=180, metavar="SECONDS", help="for each check")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--rehearse", action="store_true", help="run on the CPU, to try this script")
    instead.add_argument("--benchmark", action="store_true", help="time steps instead; needs transformers")
    return parser


if __name__ == "__main__":
    sys.exit(main())
