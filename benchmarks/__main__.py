"""Times shardfx beside DDP, FSDP2, DTensor's tensor parallelism and pipelining, on two Gloo ranks."""

from __future__ import annotations

import argparse
import itertools
import os
import platform

import torch
import transformers

from benchmarks import compiling, lengths, memory, planning, steps
from benchmarks.contestants import SIZES

CHOICES = {
    "parts": ("steps", "lengths", "memory", "compiling", "planning"),
    "models": tuple(SIZES),
    "modes": ("eager", "compiled"),
    "strategies": tuple(steps.HEATS),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices, help="default: all")
    parser.add_argument("--rounds", type=int, help="steps of each contestant (default: 60 small, 10 medium)")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 2:
        parser.error("--rounds must be at least 2, to give a spread")
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{versions}, {platform.machine()} with {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    if "steps" in options.parts:
        for model, mode in itertools.product(options.models, options.modes):
            steps.heading(f"{model} Llama, {mode}")
            rounds = options.rounds or (60 if model == "small" else 10)
            for strategy in options.strategies:
                steps.race(strategy, SIZES[model], mode == "compiled", rounds)
    if "lengths" in options.parts:
        for mode in options.modes:
            steps.heading(f"small Llama, new lengths, {mode}")
            for strategy in options.strategies:
                lengths.race(strategy, SIZES["small"], mode == "compiled", options.rounds)
    if "memory" in options.parts:
        memory.measure(f"{options.models[-1]} Llama, eager", SIZES[options.models[-1]])
    if "compiling" in options.parts:
        compiling.measure(f"{options.models[0]} Llama, fsdp", SIZES[options.models[0]])
    if "planning" in options.parts:
        print()
        planning.main()


if __name__ == "__main__":
    main()
