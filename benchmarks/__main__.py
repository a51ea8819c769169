"""Times shardfx beside DDP, FSDP2, DTensor's tensor parallelism and pipelining, on two Gloo ranks."""

from __future__ import annotations

import argparse
import itertools
import os
import platform
import subprocess
from collections.abc import Callable

import torch
import transformers

from benchmarks import (
    compiling,
    experts,
    generating,
    guards,
    lengths,
    long_context,
    loops,
    memory,
    null_devices,
    planning,
    playbook,
    porting,
    published,
    ranking,
    saving,
    slow_link,
    steps,
)
from benchmarks.contestants import SIZES

CUDA_PYTHON = os.path.join(os.environ.get("CUDA_VENV", ".venv-newest"), "bin/python")
SMALL, ROUNDS = SIZES["small"], 60


def _steps(options: argparse.Namespace) -> None:
    for model, mode in itertools.product(options.models, options.modes):
        steps.heading(f"{model} Llama, {mode}")
        rounds = options.rounds or (ROUNDS if model == "small" else 10)
        for strategy in options.strategies:
            steps.race(strategy, SIZES[model], mode == "compiled", rounds)


def _lengths(options: argparse.Namespace) -> None:
    for mode in options.modes:
        steps.heading(f"small Llama, new lengths, {mode}")
        for strategy in options.strategies:
            lengths.race(strategy, SMALL, mode == "compiled", options.rounds)


def _overlap(options: argparse.Namespace) -> None:
    steps.heading("small Llama, eager", over="the floor")
    for strategy in options.strategies:
        steps.race(strategy, SMALL, False, options.rounds or ROUNDS, over_floor=True)


def _slow_link(options: argparse.Namespace) -> None:
    rounds = ["--rounds", str(options.rounds)] if options.rounds else []
    slow_link.run("--parts", "overlap", "ranking", "--strategies", *options.strategies, *rounds)


def _offloading(options: argparse.Namespace) -> None:
    subprocess.run([CUDA_PYTHON, "-m", "benchmarks.offloading"], check=True)


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "steps": _steps,
    "overlap": _overlap,
    "ranking": lambda it: ranking.measure("small Llama, specs", SMALL, it.rounds or 20),
    "slow-link": _slow_link,  # the two above, again
    "waiting": lambda it: slow_link.measure_waiting(it.rounds or 12),
    "null-devices": lambda it: null_devices.measure(CUDA_PYTHON, it.layers),
    "lengths": _lengths,
    "loops": lambda it: loops.measure("small Llama, own loop", SMALL, it.rounds or ROUNDS),
    "porting": lambda it: porting.measure("small Llama, one-line port", SMALL, it.rounds or ROUNDS),
    "generating": lambda it: generating.measure("small Llama", SMALL, it.rounds or 10),
    "guards": lambda it: guards.measure("small Llama, fsdp", SMALL, it.rounds or 1000),
    "experts": lambda it: experts.measure(it.rounds or 10),
    "long-context": lambda it: long_context.measure(),
    "memory": lambda it: memory.measure(f"{it.models[-1]} Llama, eager", SIZES[it.models[-1]]),
    "offloading": _offloading,
    "saving": lambda it: saving.measure(
        f"{it.models[-1]} Llama, AdamW", SIZES[it.models[-1]], it.rounds or 5
    ),
    "compiling": lambda it: compiling.measure(f"{it.models[0]} Llama, fsdp", SIZES[it.models[0]]),
    "planning": lambda it: planning.report(),
    "published": lambda it: published.report(),
    "playbook": lambda it: playbook.report(),
}
CHOICES = {
    "parts": tuple(PARTS),
    "models": tuple(SIZES),
    "modes": ("eager", "compiled"),
    "strategies": tuple(steps.HEATS),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices, help="default: all")
    parser.add_argument("--rounds", type=int, help="steps of each contestant (default: 60 small, 10 medium)")
    parser.add_argument("--layers", type=int, default=32, help="of the model on null devices")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{versions}, {platform.machine()} with {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
