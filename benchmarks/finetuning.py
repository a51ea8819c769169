"""The wall time of a whole LoRA run on real text, compiles included, beside FSDP2's. It downloads the model.

python -m benchmarks.finetuning [--steps 200]
"""

from __future__ import annotations

import argparse
import itertools
import random
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardfx
from benchmarks.launch import launch
from examples.families import LoRA

SPEC = "mesh dp=*\ninput ** (dp, ...)\nfsdp dp\npad {input_ids,attention_mask} 0\npad labels -100"


def _own_batches(options: argparse.Namespace) -> list[dict[str, torch.Tensor]]:
    """Paragraphs of Python's language reference. Each rank pads its own, as a collator does."""
    paragraphs = [" ".join(it.split()) for topic in topics.values() for it in topic.split("\n\n")]
    encoded = AutoTokenizer.from_pretrained(options.model)(paragraphs)["input_ids"]
    rows = [torch.tensor(ids) for ids in encoded if 16 <= len(ids) <= options.seq]
    random.Random(0).shuffle(rows)
    own, batches = itertools.cycle(rows[dist.get_rank() :: dist.get_world_size()]), []
    for _ in range(options.steps):
        labels = pad_sequence(list(itertools.islice(own, options.rows)), batch_first=True, padding_value=-100)
        mask = (labels >= 0).long()
        batches.append({"input_ids": labels * mask, "attention_mask": mask, "labels": labels})
    return batches


def _train(device: torch.device, name: str, options: argparse.Namespace) -> dict:
    batches = _own_batches(options)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_cache=False)
    model.train().requires_grad_(False)
    torch.manual_seed(0)
    for layer in model.model.layers:
        layer.self_attn.q_proj = LoRA(layer.self_attn.q_proj, rank=8)
        layer.self_attn.v_proj = LoRA(layer.self_attn.v_proj, rank=8)
    dist.barrier()
    began, ends, plans, losses = time.perf_counter(), [], [], []
    if name == "shardfx":
        model = shardfx.compile(model, SPEC, local_inputs=True, device=device)
    else:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=1e-4, fused=True)
    for batch in batches:
        if name == "shardfx":
            loss = model.forward_backward(**batch)
            plans += [model.plan] * (model.plan not in plans)
        else:
            (loss := model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        ends.append(time.perf_counter() - began)
    return {"ends": ends, "compiles": len(plans), "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rows", type=int, default=2, help="of each rank in a step")
    parser.add_argument("--seq", type=int, default=128, help="longer paragraphs are left out")
    parser.add_argument("--only", choices=("shardfx", "FSDP2"))
    options = parser.parse_args()
    print(f"{'':<10}{'wall s':>9}{'first 4 steps s':>18}{'compiles':>10}{'mean loss':>11}")
    for name in [options.only] if options.only else ("shardfx", "FSDP2"):
        by_rank = launch(2, "cpu", _train, name, options)
        ends, losses = by_rank[0]["ends"], torch.tensor([rank["losses"] for rank in by_rank])
        figures = f"{ends[-1]:>9.1f}{ends[:4][-1]:>18.1f}{by_rank[0]['compiles']:>10}{losses.mean():>11.3f}"
        print(f"{name:<10}{figures}", flush=True)


if __name__ == "__main__":
    main()
