"""The cost model beside runs that were not used to choose its constants.

The measurements are from Hugging Face's Ultra-Scale Playbook (Tazi et al., 2025), which trained Llamas with
nanotron on H100s, on 256 samples of 4,096 tokens. Of its 26 pairs of a model and a number of hosts, 11 were
set aside at random before any fitting. Here is the fastest run of each, and a few random ones that take at
most twice as long. To keep this a fair test, fit nothing to them.
"""

from __future__ import annotations

import itertools
import statistics
from dataclasses import replace
from typing import NamedTuple

import torch
import transformers

import shardfx

HARDWARE = replace(shardfx.Hardware.named("h100"), fusion=0)  # nanotron is not compiled
# Layers, width, heads and the MLP's width. The two small models tie their embeddings.
MODELS = {
    "1B": (16, 2048, 32, 8192),
    "3B": (28, 3072, 32, 8192),
    "8B": (32, 4096, 32, 14336),
    "80B": (80, 8192, 64, 28672),
}
TENSOR_PARALLEL = """
param **.{q,k,v,gate,up}_proj.weight (tp, _)
param **.{o,down}_proj.weight (_, tp)
param **.{embed_tokens,lm_head}.weight (tp, _)
output model.layers.* (dp, tp, _)
"""


class Run(NamedTuple):
    model: str
    pp: int
    dp: int
    tp: int
    microbatches: int
    zero_stage: int
    seconds: float

    @property
    def spec(self) -> str:
        return (
            f"mesh pp={self.pp} dp={self.dp} tp={self.tp}\ninput ** (dp, ...)\noverlap off\n"
            f"precision compute=bf16 params=bf16 reduce=fp32\nmicrobatches {self.microbatches}\n"
            + TENSOR_PARALLEL * (self.tp > 1)
            + "fsdp dp stage=1\n" * self.zero_stage
            # nanotron gathers the weights after the optimizer's step, where nothing hides them. Its stages do
            # so all at once, while a pipeline that did not prefetch would gather one stage after another.
            + ("pipeline pp\n" if self.pp > 1 else "prefetch forward=0\n")
        )


RUNS = (
    Run("1B", 1, 8, 1, 16, 0, 3.265),
    Run("1B", 2, 2, 2, 32, 1, 3.738),
    Run("1B", 4, 2, 1, 4, 1, 6.054),
    Run("1B", 4, 1, 2, 32, 0, 3.803),
    Run("1B", 1, 8, 1, 32, 1, 3.36),
    Run("1B", 1, 16, 1, 8, 1, 1.687),
    Run("1B", 2, 4, 2, 8, 1, 2.022),
    Run("1B", 1, 2, 8, 32, 1, 2.695),
    Run("1B", 1, 2, 8, 32, 0, 2.673),
    Run("1B", 1, 2, 8, 8, 1, 2.369),
    Run("1B", 1, 64, 4, 1, 0, 0.1723),
    Run("1B", 1, 64, 4, 1, 1, 0.242),
    Run("1B", 1, 128, 2, 2, 0, 0.265),
    Run("1B", 1, 64, 4, 2, 0, 0.2472),
    Run("1B", 1, 32, 8, 1, 1, 0.2366),
    Run("3B", 1, 16, 1, 8, 1, 4),
    Run("3B", 16, 1, 1, 256, 0, 7.3),
    Run("3B", 1, 4, 4, 8, 1, 4.536),
    Run("3B", 2, 4, 2, 32, 1, 4.896),
    Run("3B", 1, 32, 4, 1, 0, 0.6142),
    Run("3B", 1, 64, 2, 4, 0, 0.7854),
    Run("3B", 1, 32, 4, 2, 1, 0.7671),
    Run("3B", 4, 32, 1, 8, 1, 0.8544),
    Run("3B", 1, 128, 4, 1, 1, 0.5063),
    Run("80B", 16, 1, 4, 256, 0, 24.64),
    Run("80B", 16, 4, 4, 64, 1, 6.899),
    Run("80B", 1, 16, 16, 8, 1, 9.883),
    Run("8B", 1, 4, 4, 16, 1, 8.989),
    Run("8B", 1, 1, 16, 16, 0, 14.71),
    Run("8B", 1, 2, 8, 64, 1, 11.85),
    Run("8B", 1, 4, 4, 32, 1, 9.596),
    Run("8B", 2, 32, 1, 8, 1, 2.499),
    Run("8B", 8, 8, 1, 32, 1, 2.834),
    Run("8B", 2, 16, 2, 8, 1, 2.626),
    Run("8B", 2, 8, 4, 16, 1, 4.622),
    Run("8B", 1, 128, 4, 1, 0, 0.6605),
    Run("8B", 1, 128, 4, 2, 1, 0.9497),
    Run("8B", 1, 128, 4, 1, 1, 1.285),
)


def planned_seconds(run: Run) -> float:
    layers, width, heads, intermediate = MODELS[run.model]
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        intermediate_size=intermediate,
        vocab_size=131072,
        tie_word_embeddings=run.model in ("1B", "3B"),
    )
    with torch.device("meta"):
        model, tokens = transformers.LlamaForCausalLM(config), torch.zeros(256, 4096, dtype=torch.long)
    example = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    return shardfx.plan(model.train(), run.spec, example=example).step_seconds(HARDWARE)


def report() -> None:
    errors = []
    for (model, ranks), runs in itertools.groupby(RUNS, lambda run: (run.model, run.pp * run.dp * run.tp)):
        planned = {run: planned_seconds(run) for run in runs}
        ratio = min(planned, key=planned.get).seconds / min(run.seconds for run in planned)
        print(f"\n{model} on {ranks} GPUs: the layout ranked first takes {ratio:.2f} of the best time")
        for run, seconds in planned.items():
            errors.append(seconds / run.seconds - 1)
            print(f"  {run}: planned {seconds:.3g} s, {errors[-1]:+.0%}", flush=True)
    mean, worst = statistics.mean(map(abs, errors)), max(map(abs, errors))
    print(f"Step time is off by {mean:.0%} on average, and {worst:.0%} at worst.")
