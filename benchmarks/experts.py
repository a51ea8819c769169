"""A Mixtral on two Gloo ranks: CPU time a rank, and step times beside transformers' expert parallelism."""

from __future__ import annotations

import functools
import statistics
import tempfile
import time

import torch
import transformers
from transformers.distributed import DistributedConfig

import shardfx
from benchmarks import steps
from benchmarks.contestants import Job, Size, Step, stepping, training
from benchmarks.launch import launch

SIZE = Size(hidden=256, intermediate=512, vocabulary=2048, batch=8, seq=128, layers=4)
EP = "mesh ep=2\ninput ** (ep, ...)\nparam **.experts.* (ep, ...)\n"
SPECS = {
    "shardfx unsplit": "mesh copies=2",
    "shardfx dp": "mesh dp=2\ninput ** (dp, ...)",
    "shardfx pipeline": "mesh pp=2\npipeline pp\nmicrobatches 4",
    "shardfx ep": EP,
    "shardfx ep, gather": EP + "experts method=gather",
}
# With tp_size both ranks take the whole batch, and with fsdp_size each takes half.
PEERS = {
    "transformers ep": {"tp_size": 2, "tp_plan": {}},
    "transformers ep, all-reduce": {"tp_size": 2, "tp_plan": {}, "ep_implementation": "all_reduce"},
    "transformers ep and fsdp": {"fsdp_size": 2},
}


def _model(size: Size) -> transformers.MixtralForCausalLM:
    config = transformers.MixtralConfig(
        hidden_size=size.hidden,
        intermediate_size=size.intermediate,
        vocab_size=size.vocabulary,
        num_hidden_layers=size.layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        num_local_experts=8,
        num_experts_per_tok=2,
        use_cache=False,
    )
    torch.manual_seed(0)
    return transformers.MixtralForCausalLM(config)


def ours(spec: str, job: Job) -> Step:
    batch = next(job.batches())
    sharded = shardfx.compile(_model(job.size), spec, example=batch, device=job.device)
    return stepping(sharded, lambda: sharded.forward_backward(**batch))


def _peer(options: dict, job: Job, folder: str) -> Step:
    config = DistributedConfig(ep_size=2, **options)
    model = transformers.MixtralForCausalLM.from_pretrained(folder, distributed_config=config).train()
    return training(model, model, job.batches(own="fsdp_size" in options))


def _heat(device: torch.device, names: list[str], size: Size, folder: str, rounds: int) -> dict:
    transformers.logging.disable_progress_bar()
    job, cpu_seconds = Job(size, device), {name: [] for name in names}

    def make(name: str) -> Step:
        step = ours(SPECS[name], job) if name in SPECS else _peer(PEERS[name], job, folder)

        def counted() -> torch.Tensor | None:
            began = time.process_time()
            loss = step()
            cpu_seconds[name].append(time.process_time() - began)
            return loss

        return counted

    figures = steps.take_turns({name: functools.partial(make, name) for name in names}, device, rounds)
    return {name: figures[name] | {"cpu": statistics.median(cpu_seconds[name][-rounds:])} for name in names}


def measure(rounds: int = 10, names: tuple[str, ...] = (*PEERS, *SPECS)) -> None:
    with tempfile.TemporaryDirectory() as folder:
        transformers.logging.disable_progress_bar()
        _model(SIZE).save_pretrained(folder)
        by_rank = launch(2, "cpu", _heat, list(names), SIZE, folder, rounds)
    steps.heading("Mixtral, 8 experts, top 2", over="ep")
    steps.report(by_rank, ["shardfx ep"])
    print(f"\n{'CPU time of a step':<30}{'ms, rank 0':>12}{'rank 1':>9}{'slower rank over unsplit':>27}")
    unsplit = statistics.mean(rank["shardfx unsplit"]["cpu"] for rank in by_rank)
    for name in names:
        first, second = (rank[name]["cpu"] for rank in by_rank)
        print(f"  {name:<28}{1e3 * first:>12.0f}{1e3 * second:>9.0f}{max(first, second) / unsplit:>27.2f}")
