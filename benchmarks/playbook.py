"""The cost model beside runs that were not used to choose its constants.

The measurements are from Hugging Face's Ultra-Scale Playbook (Tazi et al., 2025), which trained Llamas with
nanotron on H100s, on 256 samples of 4,096 tokens. Of its 26 pairs of a model and a number of hosts, 11 were
set aside at random, and constants are fitted only on the other 15. Both samples here are from those 11, and
hold runs that take at most twice as long as their pair's fastest. To keep this a fair test, fit nothing to
them, and draw a new sample once one has prompted a change.
"""

from __future__ import annotations

import statistics
from dataclasses import replace
from typing import NamedTuple

import torch
import transformers

import shardfx
from shardfx.compiler.cost.op_cost import collective_seconds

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
# nanotron's ZeRO-1 copies each rank's piece of each parameter with an op of its own. The time is fitted.
PARAMETERS_A_LAYER, SECONDS_A_PIECE = 6, 8e-6


class Run(NamedTuple):
    model: str
    pp: int
    dp: int
    tp: int
    microbatches: int
    zero_stage: int
    seconds: float

    @property
    def ranks(self) -> int:
        return self.pp * self.dp * self.tp

    @property
    def spec(self) -> str:
        return (
            f"mesh pp={self.pp} dp={self.dp} tp={self.tp}\ninput ** (dp, ...)\noverlap off\n"
            f"precision compute=bf16 params=bf16 reduce=fp32\nmicrobatches {self.microbatches}\n"
            + TENSOR_PARALLEL * (self.tp > 1)
            + "pipeline pp\n" * (self.pp > 1)
            # nanotron's ZeRO-1 all-reduces all gradients at once, after backward. Without it, nanotron uses
            # DDP, whose buckets of 25 MiB are reduced in float32.
            + ("bucket 1000GB" if self.zero_stage else "bucket 50MiB")
        )


# Up to four runs of each pair that are not in DIAGNOSED, drawn with seed 2801 after the model was final.
UNSEEN = (
    Run("1B", 2, 4, 1, 64, 0, 3.45),
    Run("1B", 1, 2, 4, 8, 0, 3.901),
    Run("1B", 2, 2, 2, 128, 1, 6.256),
    Run("1B", 2, 4, 1, 16, 1, 3.37),
    Run("1B", 4, 1, 4, 16, 0, 2.392),
    Run("1B", 4, 4, 1, 16, 1, 1.967),
    Run("1B", 8, 2, 1, 128, 1, 2.856),
    Run("1B", 2, 2, 4, 16, 1, 2.252),
    Run("1B", 1, 32, 8, 1, 0, 0.1827),
    Run("1B", 1, 32, 8, 2, 0, 0.2253),
    Run("1B", 1, 256, 1, 1, 0, 0.2609),
    Run("1B", 1, 64, 4, 2, 1, 0.2779),
    Run("3B", 2, 2, 4, 16, 1, 5.307),
    Run("3B", 1, 4, 4, 32, 1, 5.245),
    Run("3B", 1, 2, 8, 8, 1, 5.6),
    Run("3B", 1, 2, 8, 8, 0, 5.552),
    Run("3B", 1, 16, 8, 1, 0, 0.7394),
    Run("3B", 4, 32, 1, 8, 0, 1.085),
    Run("3B", 1, 64, 2, 1, 1, 0.7538),
    Run("3B", 1, 16, 8, 2, 1, 0.876),
    Run("80B", 16, 4, 4, 64, 0, 7.733),
    Run("80B", 32, 2, 4, 128, 1, 6.932),
    Run("80B", 8, 8, 4, 32, 1, 7.509),
    Run("80B", 32, 2, 4, 128, 0, 7.082),
    Run("8B", 8, 2, 1, 128, 0, 9.927),
    Run("8B", 16, 1, 1, 256, 0, 12.08),
    Run("8B", 2, 4, 2, 64, 1, 10.12),
    Run("8B", 1, 2, 8, 16, 0, 10.21),
    Run("8B", 1, 16, 4, 4, 1, 2.727),
    Run("8B", 16, 2, 2, 64, 1, 3.463),
    Run("8B", 8, 2, 4, 32, 1, 3.269),
    Run("8B", 2, 4, 8, 8, 1, 3.408),
)
# The fastest run of each pair, and up to four random ones. Their errors prompted changes to the model.
DIAGNOSED = (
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
    plan = shardfx.plan(model.train(), run.spec, example=example)
    seconds = plan.seconds_by_cause(HARDWARE)
    if run.zero_stage and run.dp > 1:
        seconds["the optimizer"] /= run.dp
        seconds["gathering the weights"] = _gather_seconds(run, plan)
    return sum(seconds.values())


def _gather_seconds(run: Run, plan: shardfx.Plan) -> float:
    """Return the time of the gather that ends a step of nanotron's ZeRO-1. No spec describes it."""
    reduced_bytes = max(
        sum(collective.sent_bytes for collective in plan.collectives(rank) if collective.axes == ("dp",))
        for rank in range(0, run.ranks, run.dp * run.tp)
    )
    sent_bytes = reduced_bytes / 4  # one pass in bfloat16, where the all-reduce makes two in float32
    in_host = max(1, min(run.dp, HARDWARE.ranks_per_host // run.tp))
    pieces = PARAMETERS_A_LAYER * MODELS[run.model][0] / run.pp * run.dp
    seconds = collective_seconds("all_gather", sent_bytes, run.dp, in_host, HARDWARE, run.ranks)
    return seconds + pieces * SECONDS_A_PIECE


def report() -> None:
    planned: dict[Run, float] = {}
    for model, ranks in dict.fromkeys((run.model, run.ranks) for run in DIAGNOSED):
        print(f"\n{model} on {ranks} GPUs")
        pair = [run for run in UNSEEN + DIAGNOSED if (run.model, run.ranks) == (model, ranks)]
        for run in pair:
            planned[run] = planned_seconds(run)
            print(f"  {run}: planned {planned[run]:.3g} s, {planned[run] / run.seconds - 1:+.0%}", flush=True)
        for name, runs in (("the unseen runs", [run for run in pair if run in UNSEEN]), ("all", pair)):
            if len(runs) > 1:
                ratio = min(runs, key=planned.get).seconds / min(run.seconds for run in runs)
                print(f"  Among {name}, the layout ranked first takes {ratio:.2f} of the best time.")
    for name, runs in (("unseen", UNSEEN), ("diagnosed", DIAGNOSED)):
        errors = [abs(planned[run] / run.seconds - 1) for run in runs]
        print(
            f"On {len(runs)} {name} runs, step time is off by {statistics.mean(errors):.0%} on average, "
            f"{statistics.median(errors):.0%} at the median and {max(errors):.0%} at worst."
        )
