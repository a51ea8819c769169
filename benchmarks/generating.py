"""How long `generate` takes on a sharded model, beside the same call in plain PyTorch."""

from __future__ import annotations

import statistics
import time

import torch
import torch.distributed as dist

import shardfx
from benchmarks.contestants import SPECS, Job, Size
from benchmarks.launch import launch

NEW_TOKENS, PROMPT_TOKENS = 32, 16
PLAIN = "plain PyTorch"


def _run(device: torch.device, size: Size, rounds: int) -> dict[str, list[float]]:
    job = Job(size, device)
    models = {PLAIN: job.model().eval()}
    for strategy in ("dp", "fsdp"):
        models[f"shardfx, {strategy}"] = shardfx.compile(
            job.model().eval(), SPECS[strategy], device=device, local_inputs=True, autograd=True
        )
    generator = torch.Generator().manual_seed(dist.get_rank())
    prompt = torch.randint(size.vocabulary, (size.batch // 2, PROMPT_TOKENS), generator=generator).to(device)
    settings = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "do_sample": False, "use_cache": True}
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(1 + rounds):
        tokens = {}
        for name, model in models.items():
            dist.barrier()
            start = time.perf_counter()
            tokens[name] = model.generate(prompt, **settings).tolist()
            seconds[name].append(time.perf_counter() - start)
            assert tokens[name] == tokens[PLAIN], f"{name} generated other tokens than {PLAIN}"
    return seconds


def measure(title: str, size: Size, rounds: int) -> None:
    by_rank = launch(2, "cpu", _run, size, rounds)
    # A round ends when the slowest rank's does. The first round warms up.
    medians = {
        name: statistics.median(torch.tensor([rank[name][1:] for rank in by_rank]).amax(0).tolist())
        for name in by_rank[0]
    }
    heading = f"{title}, {NEW_TOKENS} new tokens"
    print(f"\n{heading:<34}{'ms':>12}{'ratio':>12}")
    for name, median in medians.items():
        print(f"  {name:<32}{median * 1e3:>12.0f}{median / medians[PLAIN]:>12.2f}")
