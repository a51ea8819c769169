"""Step times on padded batches whose length is new at every step."""

from __future__ import annotations

import random
import statistics
from collections.abc import Sequence
from dataclasses import replace

import torch

from benchmarks import steps
from benchmarks.contestants import CONTESTANTS, Job, Size, Step
from benchmarks.launch import launch

SHORTEST, MEAN = 41, 70
WARM_UP_STEPS = 4  # these count as the start
FIXED = "fixed"


def lengths(shortest: int = SHORTEST, mean: int = MEAN) -> tuple[int, ...]:
    """Each length once, in pairs that have the same mean."""
    short = random.Random(0).sample(range(shortest, mean), mean - shortest)
    return tuple(length for each in short for length in (each, 2 * mean - each))


def _warm(name: str, job: Job) -> Step:
    step = CONTESTANTS[name](job)
    for _ in range(WARM_UP_STEPS - 1):  # `take_turns` takes one more
        step()
    return step


def heat(
    device: torch.device, names: Sequence[str], size: Size, compiled: bool, each: tuple[int, ...], rounds: int
) -> dict:
    """The last of `names` also runs on one length, the mean."""
    job = Job(size, device, compiled, lengths=each)
    makers = {name: lambda name=name: _warm(name, job) for name in names}
    makers[FIXED] = lambda: _warm(names[-1], replace(job, lengths=(sum(each) // len(each),)))
    return steps.take_turns(makers, device, rounds)


def race(strategy: str, size: Size, compiled: bool, rounds: int | None = None) -> None:
    peers, (ours, *_) = steps.HEATS[strategy]
    unseen = len(lengths()) - WARM_UP_STEPS - steps.WARM_UP_STEPS
    names = (*(name for name in peers if name != "floor"), ours)
    by_rank = launch(2, "cpu", heat, names, size, compiled, lengths(), min(rounds or unseen, unseen))
    fixed = steps.Result.of([rank.pop(FIXED) for rank in by_rank])
    steps.report(by_rank, [ours])
    varying = steps.Result.of([rank[ours] for rank in by_rank])
    pairs = [slice(at, at + 2) for at in range(0, len(fixed.seconds) - 1, 2)]
    ratio = statistics.median(sum(varying.seconds[pair]) / sum(fixed.seconds[pair]) for pair in pairs)
    print(f"  {ours} takes {ratio:.3f} times as long as compiled for a length of {MEAN} alone", flush=True)
