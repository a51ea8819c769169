"""A one-layer Llama on one long row: CPU time and memory of a rank under `cp=2`, beside one plain process."""

from __future__ import annotations

import time
from collections.abc import Sequence

import torch
import transformers

import shardfx
from benchmarks.launch import launch, process_figure

SIZES = {
    "vocab_size": 16384,
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2**16,
}
SPEC = "mesh cp=2\ninput ** (_, cp)\n"
METHODS = ("gather", "ring", "all_to_all")
COMPARED_SEQ, OTHER_SEQS = 16384, (4096, 40960)


def _train(device: torch.device, spec: str | None, seq: int, steps: int) -> tuple[float, int]:
    """The least CPU seconds of a step, and how far the steps raise the resident bytes."""
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(SIZES["vocab_size"], (1, seq)))
    sharded = spec and shardfx.compile(model, spec, example=batch, device=device)
    before, seconds = process_figure("status", "VmRSS"), []
    for _ in range(steps):
        began = time.process_time()
        if sharded:
            sharded.forward_backward(**batch)
        else:
            model(**batch).loss.backward()
        seconds.append(time.process_time() - began)
        model.zero_grad()
    return min(seconds), 1024 * (process_figure("status", "VmHWM") - before)


def measure(steps: int = 2, methods: Sequence[str] = METHODS, seqs: Sequence[int] = OTHER_SEQS) -> None:
    heading = "long context, slower rank"
    print(f"\n{heading:<30}{'tokens':>8}{'CPU s':>8}{'over one process':>18}{'peak grows, MB':>16}")
    cases = [("one process", None, COMPARED_SEQ), ("cp=2", SPEC, COMPARED_SEQ)]
    cases += [(f"cp=2, {method}", f"{SPEC}attention method={method}", COMPARED_SEQ) for method in methods]
    cases += [("cp=2", SPEC, seq) for seq in seqs]
    alone = None
    for name, spec, seq in cases:
        seconds, grown = map(
            max, zip(*launch(2 if spec else 1, "cpu", _train, spec, seq, steps), strict=True)
        )
        alone = alone or seconds
        ratio = f"{seconds / alone:.2f}" if seq == COMPARED_SEQ else ""
        print(f"  {name:<28}{seq:>8}{seconds:>8.1f}{ratio:>18}{grown / 1e6:>16.0f}", flush=True)
