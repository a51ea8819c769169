"""Memory and host traffic of full AdamW training at real sizes, on null devices, beside FSDP2's offloading.

It needs the CUDA build of torch that `make test-cuda` installs. The allocator's figures are real, and nothing
is timed. Each case runs as rank 0, in a process of its own.
"""

from __future__ import annotations

import tests.cuda.null.library  # noqa: F401 (before torch)

# isort: split
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers.models.llama import modeling_llama

from tests.cuda import large
from tests.cuda.jobs import one_rank_of

EXAMPLES = Path(__file__).parents[1] / "examples/large"
HEADLINES = (("Llama-3-8B", 1, "llama3_8b_22gib.shard"), ("Llama-3-70B", 8, "llama3_70b_72gib.shard"))
# A model, its layers, the ranks, a backend, and budgets in GiB.
BUDGETS = (
    ("Llama-3-8B", 6, 8, "eager", (10, 12, 16)),
    ("Qwen3-1.7B", 12, 1, "eager", (8, 12, 20)),
    ("GPT-2-large", 12, 2, "eager", (3, 6, 10)),
    ("Llama-3-8B", 6, 8, "inductor", (11, 14)),
    ("Qwen3-1.7B", 12, 1, "inductor", (10,)),
)
GIB = 2**30


def ours(name: str, layers: int | None, ranks: int, spec: str, backend: str) -> dict[str, Any]:
    with one_rank_of(ranks):
        return large.train_sharded(large.on_meta(name, layers), spec, large.text(ranks), backend=backend)


def peer(name: str, ranks: int) -> dict[str, Any]:
    """Each layer is a unit, and is recomputed."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)
    model = large.on_meta(name)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    options = {
        "mesh": init_device_mesh("cuda", (ranks,)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(),
    }
    with (
        # Neither side touches its weights' memory, or builds a causal mask.
        mock.patch.object(
            torch.Tensor, "pin_memory", lambda tensor, *_, **__: torch.empty_like(tensor, pin_memory=True)
        ),
        mock.patch.object(modeling_llama, "create_causal_mask", lambda **_: None),
    ):
        for unit in (model.model.embed_tokens, *model.model.layers, model.lm_head, model):
            fully_shard(unit, **options)
        model.to_empty(device="cpu").model.rotary_emb.cuda()
        batch = {key: tokens.cuda() for key, tokens in large.text(1).items()}
        return large.train(model.parameters(), lambda: model(**batch).loss.backward())


def apart(function: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def headlines() -> None:
    print(
        f"\n{'GiB a rank':<32}{'allocated':>10}{'reserved':>10}{'copied':>10}"
        f"{'over FSDP2':>12}{'early waits':>13}"
    )
    for name, ranks, file in HEADLINES:
        own = apart(ours, name, None, ranks, (EXAMPLES / file).read_text(), "eager")
        sides = {"shardfx": own, "FSDP2": apart(peer, name, ranks)}
        for side, figures in sides.items():
            sizes = "".join(f"{figures[key] / GIB:>10.1f}" for key in ("allocated", "reserved", "copied"))
            ratio = figures["copied"] / sides["FSDP2"]["copied"]
            print(f"  {f'{name} on {ranks}, {side}':<30}{sizes}{ratio:>12.2f}{figures['early waits']:>13}")
        print(f"    planned {own['planned'] / GIB:.1f} GiB, compiled in {own['compile seconds']:.0f} CPU s:")
        print(*(f"      {statement}" for statement in own["choices"]), sep="\n", flush=True)


def budgets() -> None:
    """The column `unreserved` has the same choices without `memory`, so that nothing is reserved up front."""
    print(f"\n{'Budgets':<44}{'GiB':>4}{'allocated':>11}{'reserved':>11}{'unreserved':>11}{'planned':>9}")
    for name, layers, ranks, backend, sizes in BUDGETS:
        title = f"{name}, {layers} layers, on {ranks}, {backend}"
        spec = f"mesh dp={ranks}\ninput ** (dp, ...)\nprecision compute=bf16 params=bf16\n"
        spec += "fsdp dp\n" * (ranks > 1)
        for size in sizes:
            figures = apart(ours, name, layers, ranks, f"{spec}memory {size}GiB", backend)
            unreserved = apart(ours, name, layers, ranks, spec + "\n".join(figures["choices"]), backend)
            peaks = figures["allocated"], figures["reserved"], unreserved["reserved"]
            of_budget = "".join(f"{nbytes / GIB / size:>11.1%}" for nbytes in peaks)
            of_allocated = figures["planned"] / figures["allocated"]
            print(f"  {title:<42}{size:>4}{of_budget}{of_allocated:>9.3f}", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("headlines", "budgets"):
        {"headlines": headlines, "budgets": budgets}[part]()
