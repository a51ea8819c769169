"""How long planning Llama-3-8B for 512 ranks takes, and how that grows with microbatches, ranks and layers.

The yardstick is one forward and backward of the same model on fake tensors, which any tracer must pay.
Each case has a fresh process. Imports and building the model are left out, and the summary is included.
"""

from __future__ import annotations

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import LlamaConfig, LlamaForCausalLM

import shardfx

SEQ, ROUNDS = 8192, 3
SPEC = """\
mesh pp=4 dp=* tp=8
input ** (dp, ...)
param **.{embed_tokens,lm_head}.weight (tp, _)
param **.{q,k,v,gate,up}_proj.weight (tp, _)
param **.{o,down}_proj.weight (_, tp)
fsdp dp
pipeline pp
"""
# Layers, the size of dp, and microbatches.
CASES = ((32, 16, 8), (32, 16, 64), (32, 512, 8), (128, 16, 8))


def llama_3_8b(layers: int) -> LlamaForCausalLM:
    config = LlamaConfig(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        max_position_embeddings=SEQ,
    )
    return LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).train()


def fake_step(layers: int, dp: int, microbatches: int) -> Callable[[], object]:
    mode = FakeTensorMode()
    with mode:
        model, tokens = llama_3_8b(layers), torch.zeros(dp * microbatches, SEQ, dtype=torch.long)

    def run() -> None:
        with mode:
            model(input_ids=tokens, labels=tokens).loss.backward()

    return run


def planning(layers: int, dp: int, microbatches: int) -> Callable[[], object]:
    with torch.device("meta"):
        model, tokens = llama_3_8b(layers), torch.zeros(dp * microbatches, SEQ, dtype=torch.long)
    plan, spec = shardfx.plan, f"{SPEC}microbatches {microbatches}"
    return lambda: str(plan(model, spec, example={"input_ids": tokens, "labels": tokens}, world_size=32 * dp))


def _timed(make: Callable[..., Callable[[], object]], *case: int) -> tuple[float, int]:
    run, began = make(*case), time.process_time()
    run()
    return time.process_time() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(make: Callable[..., Callable[[], object]], *case: int) -> tuple[float, int]:
    """Seconds of CPU, and the peak of resident bytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_timed, make, *case).result()


def report() -> None:
    # The yardstick and the two cases that are held to it take turns, since a core's speed drifts.
    rounds = [
        [measure(fake_step, *CASES[0]), *(measure(planning, *it) for it in CASES[:2])] for _ in range(ROUNDS)
    ]
    (yardstick, _), *found = map(statistics.median_low, zip(*rounds, strict=True))
    found += [measure(planning, *it) for it in CASES[2:]]
    print(f"\nPlanning Llama-3-8B: sequence {SEQ}, mesh pp=4 dp=* tp=8, fsdp")
    print(f"One forward and backward on fake tensors takes {yardstick:.2f} CPU seconds.")
    print("layers   ranks  microbatches  CPU seconds  over the fake step  over the first  peak GB")
    for (layers, dp, microbatches), (seconds, peak_bytes) in zip(CASES, found, strict=True):
        times = f"{seconds:13.1f}{seconds / yardstick:20.2f}{seconds / found[0][0]:16.2f}"
        print(f"{layers:6}{32 * dp:8}{microbatches:14}{times}{peak_bytes / 1e9:9.2f}", flush=True)
