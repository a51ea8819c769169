"""Step times against torch.compile on one GPU, and against torch's own tools on several."""

from __future__ import annotations

import functools

import torch

from benchmarks import contestants, steps
from benchmarks.gpu_check.training import DP
from benchmarks.launch import launch


def race_alone(device: torch.device, size: object, rounds: int, compiled: bool = True) -> dict:
    job = contestants.Job(size, device, compiled, torch.bfloat16)
    makers = {
        "torch.compile": functools.partial(contestants.alone, job),
        "shardfx": functools.partial(contestants.ours, DP, job),
        "reduce-overhead": functools.partial(contestants.alone, job, mode="reduce-overhead"),
        "shardfx, cuda_graphs": functools.partial(contestants.ours, DP, job, cuda_graphs=True),
    }
    return steps.take_turns(makers, device, rounds)


def benchmark(count: int) -> None:
    billion = contestants.Size(hidden=2048, intermediate=5632, vocabulary=32000, batch=2, seq=2048, layers=18)
    for model, size in (contestants.SIZES | {"1B": billion}).items():
        (figures,) = launch(1, "cuda", race_alone, size, 50)
        steps.heading(f"{model} Llama, bf16, one GPU")
        for pair in (("torch.compile", "shardfx"), ("reduce-overhead", "shardfx, cuda_graphs")):
            steps.report([{name: figures[name] for name in pair}], pair[1:])
        for compiled in (False, True) if count > 1 and size is not billion else ():
            steps.heading(f"{model} Llama, {'compiled' if compiled else 'eager'}")
            for strategy in steps.HEATS:
                # The model has 4 key heads, and the pipeline 4 microbatches.
                steps.race(strategy, size, compiled, 50, 4 if count >= 4 else 2, "cuda")
