"""The cost model beside runs that others have published.

A: the benchmarks folder of pytorch/torchtitan, whose H100s have 96 GB and 2.4 TB/s. It recomputes some
matmuls too. B: docs/performance-summary.mdx of NVIDIA-NeMo/Automodel. C: table 5 of arXiv 2205.05198, from
before flash attention. A plan describes the eager backend, so runs under torch.compile are left out.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import transformers
from torch import nn

import shardfx

H100, A100 = shardfx.Hardware.named("h100"), shardfx.Hardware.named("a100")
SLOWER_MEMORY = replace(H100, memory_gb=102, memory_gb_per_s=H100.memory_gb_per_s * 2400 / 3350)
MIXED = "precision compute=bf16 params=bf16 reduce=fp32\n"
FSDP = f"mesh dp=*\ninput ** (dp, ...)\nfsdp dp\n{MIXED}recompute model.layers.* keep=matmuls"
MEGATRON = "tensor tp\nrecompute transformer.h.*\n"


def llama(layers: int, hidden: int, intermediate: int) -> nn.Module:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": hidden // 128}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=layers, num_key_value_heads=8, vocab_size=128256
    )
    return transformers.LlamaForCausalLM(config)


def qwen3_30b_a3b() -> nn.Module:
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128)
    return transformers.Qwen3MoeForCausalLM(config)


def gpt(layers: int, hidden: int, heads: int) -> nn.Module:
    config = transformers.GPT2Config(
        vocab_size=51200,
        n_positions=2048,
        n_embd=hidden,
        n_layer=layers,
        n_head=heads,
        activation_function="gelu",
    )
    return transformers.GPT2LMHeadModel._from_config(config, dtype=torch.float16, attn_implementation="eager")


@dataclass(frozen=True)
class Run:
    name: str
    model: Callable[[], nn.Module]
    spec: str
    ranks: int
    batch: tuple[int, int]
    hardware: shardfx.Hardware
    seconds: float
    peak_gib: float | None = None


LLAMA_8B = functools.partial(llama, 32, 4096, 14336)
RUNS = (
    Run("A: Llama 8B", LLAMA_8B, FSDP, 8, (16, 8192), SLOWER_MEMORY, 2 * 8192 / 5762, 82.4),
    Run("A: Llama 8B", LLAMA_8B, FSDP, 128, (256, 8192), SLOWER_MEMORY, 2 * 8192 / 5605, 67.0),
    Run(
        "B: Llama 70B",
        functools.partial(llama, 80, 8192, 28672),
        f"mesh dp=32 cp=2\ninput ** (dp, cp)\nfsdp (dp, cp)\nmicrobatches 4\n{MIXED}recompute model.layers.*",
        64,
        (128, 8192),
        H100,
        18.90,
    ),
    Run(
        "B: Qwen3-30B-A3B",
        qwen3_30b_a3b,
        "mesh ep=8\ninput ** (ep, ...)\nparam **.experts.* (ep, ...)\nfsdp ep\nmicrobatches 16\n"
        f"{MIXED}recompute model.layers.*",
        8,
        (512, 4096),
        H100,
        21.77,
    ),
    Run(
        "C: GPT 22B", functools.partial(gpt, 48, 6144, 64), f"mesh tp=8\n{MEGATRON}", 8, (4, 2048), A100, 1.42
    ),
    Run(
        "C: GPT 175B",
        functools.partial(gpt, 96, 12288, 96),
        f"mesh pp=8 tp=8\n{MEGATRON}microbatches 64\npipeline pp schedule=interleaved chunks=3",
        64,
        (64, 2048),
        A100,
        18.13,
    ),
)


def report() -> None:
    print("\nrun                GPUs  published s  planned s  error  published GiB  planned GiB")
    errors = []
    for run in RUNS:
        with torch.device("meta"):
            model, tokens = run.model().train(), torch.zeros(run.batch, dtype=torch.long)
        example = {"input_ids": tokens, "labels": tokens, "use_cache": False}
        plan = shardfx.plan(model, run.spec, example=example, world_size=run.ranks)
        seconds, peak_gib = plan.step_seconds(run.hardware), plan.needed_bytes() / 2**30
        errors.append(seconds / run.seconds - 1)
        times = f"{run.seconds:13.2f}{seconds:11.2f}{errors[-1]:+7.0%}"
        print(f"{run.name:<18}{run.ranks:5}{times}{run.peak_gib or '':>15}{peak_gib:13.1f}", flush=True)
    mean, worst = statistics.mean(map(abs, errors)), max(map(abs, errors))
    print(f"Step time is off by {mean:.0%} on average, and {worst:.0%} at worst.")
