"""The cost model beside runs that others have published.

A: pytorch/torchtitan's performance notes. B: docs/performance-summary.mdx of NVIDIA-NeMo/Automodel.
C: table 5 of arXiv 2205.05198, from before flash attention. docs/validation.md has the differences.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import transformers
from torch import nn
from torch.nn import functional

import shardfx

H100, A100 = shardfx.Hardware.named("h100"), shardfx.Hardware.named("a100")
# A's H100s have 96 GB of a slower memory, and are held to 500 W.
H100_500W = replace(H100, tflops=465, memory_gb=102, memory_gb_per_s=H100.memory_gb_per_s * 2400 / 3350)
MIXED = "precision compute=bf16 params=bf16 reduce=fp32\n"
SHARDED = f"mesh dp=*\ninput ** (dp, ...)\nfsdp dp\n{MIXED}"
FSDP = f"{SHARDED}recompute model.layers.*"
FSDP_TP = FSDP.replace("dp=*", "dp=* tp=8") + "\ntensor tp\noutput model.layers.* (dp, tp, _)"
SELECTIVE = f"{FSDP} keep=matmuls"
MEGATRON = "tensor tp\nrecompute transformer.h.*\n"


def llama(layers: int, hidden: int, intermediate: int, key_heads: int = 8, words: int = 128256) -> nn.Module:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": hidden // 128}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=layers, num_key_value_heads=key_heads, vocab_size=words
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


LLAMA_8B, LLAMA_70B = functools.partial(llama, 32, 4096, 14336), functools.partial(llama, 80, 8192, 28672)
LLAMA_2_13B = functools.partial(llama, 40, 5120, 13824, 40, 32000)
RUNS = (
    *(
        Run(f"A: Llama 8B{how}", LLAMA_8B, SELECTIVE, ranks, (2 * ranks, 8192), hardware, 16384 / rate, gib)
        for how, ranks, hardware, rate, gib in (
            (", eager", 8, replace(H100_500W, fusion=0), 5762, 82.4),
            ("", 8, H100_500W, 6667, 77.0),
            (", eager", 128, replace(H100_500W, fusion=0), 5605, 67.0),
            ("", 128, H100_500W, 6514, 62.0),
        )
    ),
    Run("A: Llama 70B", LLAMA_70B, FSDP_TP, 256, (512, 8192), H100_500W, 16384 / 597),
    Run(
        "A: Llama 405B, eager",
        functools.partial(llama, 126, 16384, 53248),
        FSDP_TP,
        128,
        (32, 8192),
        replace(H100_500W, fusion=0),
        2048 / 109,
    ),
    *(
        Run(name, model, spec, 64, batch, replace(A100, fusion=0), 8192 / rate)
        for name, model, spec, batch, rate in (
            ("A: Llama 8B, A100", LLAMA_8B, SELECTIVE, (64, 8192), 2973),
            ("A: Llama 70B, A100", LLAMA_70B, FSDP, (64, 8192), 323),
            ("A: Llama 2 13B, A100", LLAMA_2_13B, SHARDED, (128, 4096), 2162),
        )
    ),
    Run(
        "B: Llama 70B",
        LLAMA_70B,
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
    Run(
        "C: GPT 530B",
        functools.partial(gpt, 105, 20480, 128),
        f"mesh pp=35 tp=8\n{MEGATRON}microbatches 280\npipeline pp schedule=interleaved chunks=3",
        280,
        (280, 2048),
        A100,
        49.05,
    ),
    Run(
        "C: GPT 1T",
        functools.partial(gpt, 128, 25600, 160),
        f"mesh pp=64 tp=8\n{MEGATRON}microbatches 512\npipeline pp",
        512,
        (512, 2048),
        A100,
        94.42,
    ),
)


def _keeping_logits(model: nn.Module, input_ids: torch.Tensor, **others: object) -> torch.Tensor:
    """torchtitan holds all logits. Class weights keep shardfx from computing them in tiles."""
    logits = model(input_ids, use_cache=False).logits.flatten(0, 1).float()
    return functional.cross_entropy(logits, input_ids.flatten(), logits.new_ones(logits.shape[1]))


@functools.lru_cache(1)
def _plan(
    make: Callable[[], nn.Module], spec: str, ranks: int, batch: tuple[int, int], titan: bool
) -> shardfx.Plan:
    with torch.device("meta"):
        model, tokens = make().train(), torch.zeros(batch, dtype=torch.long)
    example = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    spec += "\noverlap off"  # none of these runs hides its activations' collectives that way
    return shardfx.plan(
        model, spec, example=example, loss=_keeping_logits if titan else None, world_size=ranks
    )


def report() -> None:
    print(f"\n{'run':<22}GPUs  published s  planned s  error  published GiB  planned GiB  error")
    errors = []
    for run in RUNS:
        plan = _plan(run.model, run.spec, run.ranks, run.batch, run.name.startswith("A"))
        seconds = plan.step_seconds(run.hardware)
        peak_gib = plan.needed_bytes(backend="inductor" if run.hardware.fusion else "eager") / 2**30
        errors.append(seconds / run.seconds - 1)
        times = f"{run.seconds:13.2f}{seconds:11.2f}{errors[-1]:+7.0%}"
        memory = (
            f"{run.peak_gib:15}{peak_gib:13.1f}{peak_gib / run.peak_gib - 1:+7.0%}" if run.peak_gib else ""
        )
        print(f"{run.name:<22}{run.ranks:4}{times}{memory}", flush=True)
    mean, worst = statistics.mean(map(abs, errors)), max(map(abs, errors))
    print(f"Step time is off by {mean:.0%} on average, and {worst:.0%} at worst.")
