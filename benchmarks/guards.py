"""The share of a training run's CPU time that guards, the comparison of writes, and audits take."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable

import torch

import shardfx
from benchmarks.contestants import SPECS, Job, Size
from benchmarks.launch import launch
from shardfx.runtime.model import lineage


def _run(device: torch.device, size: Size, steps: int, annealed: bool) -> dict[str, float]:
    job, weight, spent = Job(size, device), 1.0, Counter()
    batch = (next(job.batches())["input_ids"],)

    def loss(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        return weight * model(tokens, labels=tokens).loss

    def timed(part: str, method: Callable) -> Callable:
        def call(*args: object) -> object:
            start = time.thread_time()
            result = method(*args)
            spent[part] += time.thread_time() - start
            spent[f"calls of {part}"] += 1
            return result

        return call

    sharded = shardfx.compile(job.model(), SPECS["fsdp"], loss=loss, example=batch, device=device)
    optimizer = torch.optim.AdamW(sharded.parameters(), fused=True)
    steps_of = sharded._steps
    for owner, name, part in (
        (steps_of.guards, "call_state", "guards"),
        (steps_of.cache, "valid", "guards"),
        (steps_of.guards, "adopt", "guards"),
        (steps_of.audits["train"], "run", "audits"),
        (steps_of.shards, "check", "writes"),
    ):
        setattr(owner, name, timed(part, getattr(owner, name)))
    lineage.record = timed("writes", lineage.record)
    start = time.thread_time()
    for step in range(steps):
        weight = 1 - step / steps * annealed
        sharded.forward_backward(*batch)
        optimizer.step()
        optimizer.zero_grad()
    return {**spent, "all": time.thread_time() - start, "compiles": sharded._steps.cache.compiles.total()}


def measure(title: str, size: Size, steps: int = 1000) -> None:
    columns = "".join(f"{it:>9}" for it in ("step ms", "guards", "writes", "audits", "audited", "compiles"))
    print(f"\n{f'{title}, {steps} steps':<34}{columns}")
    for annealed in (False, True):
        found = Counter(launch(2, "cpu", _run, size, steps, annealed)[0])
        shares = "".join(f"{found[part] / found['all']:>9.2%}" for part in ("guards", "writes", "audits"))
        name = "annealed loss weight" if annealed else "constant settings"
        counts = f"{found['calls of audits']:>9}{found['compiles']:>9}"
        print(f"  {name:<32}{found['all'] / steps * 1e3:>9.0f}{shares}{counts}", flush=True)
