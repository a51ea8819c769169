"""`python -m benchmarks.null_step shardfx|peer LAYERS TP` prints figures of rank 0's training step as JSON.

The model has Llama-3-8B's widths, with 8,192 tokens for each GPU and every layer recomputed. The peer is
torchtitan's recipe: FSDP2, DTensor's tensor and sequence parallelism, and `torch.compile` on each block.
"""

from __future__ import annotations

from tests.cuda.calls import Calls, logged  # loads the stand-in, so it comes before torch

# isort: split
import contextlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch.nn import functional

sys.modules["kernels"] = None  # where that package is installed, its wrappers stop torch.compile
from transformers import LlamaConfig, LlamaForCausalLM  # noqa: E402

AXIS, SEQ, STEPS = 8, 8192, 7
# What a rank sends in a ring, for each byte that NCCL is told of.
_SENT = {"all_gather": AXIS - 1, "reduce_scatter": AXIS - 1, "all_reduce": 2 * (AXIS - 1) / AXIS}
# Gives the module to optimize, and a function for forward, backward and clipping.
Side = Iterator[tuple[torch.nn.Module, Callable[[], object]]]


@contextlib.contextmanager
def _shardfx(model: LlamaForCausalLM, tp: int) -> Side:
    import shardfx
    from tests.cuda.jobs import one_rank_of

    spec = f"mesh dp={AXIS} tp={tp}\ninput ** (dp, ...)\nfsdp dp\nrecompute model.layers.*\n"
    spec += "precision compute=bf16 params=bf16 reduce=fp32\n" + "tensor tp\n" * (tp > 1)
    tokens = torch.zeros(AXIS * tp, SEQ, dtype=torch.long)
    batch = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    with one_rank_of(AXIS * tp):
        sharded = shardfx.compile(model, spec, example=batch, backend="inductor")
        yield sharded, lambda: (sharded.forward_backward(**batch), sharded.clip_grad_norm_(1.0))


@contextlib.contextmanager
def _peer(model: LlamaForCausalLM, tp: int) -> Side:
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor.parallel import loss_parallel

    # The stand-in cannot tell the size of a communicator that is split off, so each axis makes its own.
    dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=AXIS * tp)
    backends, inner = {"dp": "nccl", "tp": "nccl"}, model.model
    mesh = init_device_mesh("cuda", (AXIS, tp), mesh_dim_names=("dp", "tp"), backend_override=backends)
    if tp > 1:
        _split_tensors(model, mesh["tp"])
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)
    for index, layer in enumerate(inner.layers):
        inner.layers[index] = torch.compile(
            checkpoint_wrapper(layer, preserve_rng_state=False), fullgraph=True
        )
    for unit in (inner.embed_tokens, *inner.layers):
        fully_shard(unit, mesh=mesh["dp"], mp_policy=policy)
    fully_shard([inner.norm, model.lm_head], mesh=mesh["dp"], mp_policy=policy, reshard_after_forward=False)
    fully_shard(model, mesh=mesh["dp"], mp_policy=policy)
    on_host = torch.zeros(tp, SEQ, dtype=torch.long).pin_memory()

    @torch.compile(fullgraph=True)
    def criterion(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())

    def forward(tokens: torch.Tensor) -> torch.Tensor:
        """With no mask, so that attention is causal and the host never waits."""
        x = inner.embed_tokens(tokens)
        angles = inner.rotary_emb(x, torch.arange(SEQ, device="cuda")[None])
        for layer in inner.layers:
            x = layer(x, position_embeddings=angles)
        return model.lm_head(inner.norm(x))

    def step() -> None:
        tokens = on_host.cuda(non_blocking=True)
        with loss_parallel() if tp > 1 else contextlib.nullcontext():
            criterion(model(tokens), tokens).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)

    model.forward = forward
    yield model, step
    dist.destroy_process_group()


def _split_tensors(model: LlamaForCausalLM, mesh: dist.DeviceMesh) -> None:
    from torch.distributed.tensor import Replicate, Shard, parallel

    tokens, whole = Shard(1), Replicate()
    block = {name: parallel.SequenceParallel() for name in ("input_layernorm", "post_attention_layernorm")}
    block["self_attn"] = parallel.PrepareModuleInput(
        input_kwarg_layouts={"hidden_states": tokens}, desired_input_kwarg_layouts={"hidden_states": whole}
    )
    block["mlp"] = parallel.PrepareModuleInput(input_layouts=tokens, desired_input_layouts=whole)
    for name in ("self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"):
        block[f"{name}_proj"] = parallel.ColwiseParallel()
    for name in ("self_attn.o", "mlp.down"):
        block[f"{name}_proj"] = parallel.RowwiseParallel(output_layouts=tokens)
    for layer in model.model.layers:
        parallel.parallelize_module(layer, mesh, block)
    ends = {
        "model.embed_tokens": parallel.RowwiseParallel(input_layouts=whole, output_layouts=tokens),
        "model.norm": parallel.SequenceParallel(),
        "lm_head": parallel.ColwiseParallel(input_layouts=tokens, use_local_output=False),
    }
    parallel.parallelize_module(model, mesh, ends)


def measure(side: str, layers: int, tp: int) -> tuple[dict[str, float], Calls]:
    sizes = {"intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("cuda"):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes))
    clock = [time.process_time()]
    with {"shardfx": _shardfx, "peer": _peer}[side](model, tp) as (module, step):
        optimizer = torch.optim.AdamW(module.parameters(), fused=True)
        for index in range(STEPS):
            torch.cuda.reset_peak_memory_stats()
            with logged() if index == STEPS - 1 else contextlib.nullcontext() as calls:
                step()
                optimizer.step()
                optimizer.zero_grad()
            clock.append(time.process_time())
        # From the program's order, since the log does not show every wait for an asynchronous collective.
        planned = module.plan.collectives() if side == "shardfx" else []
    sent_bytes = sum(call.nbytes * _SENT.get(call.name, 1) for call in calls.of("nccl"))
    figures = {
        "GiB allocated": torch.cuda.max_memory_allocated() / 2**30,
        "Kernels": len(calls.of("kernel")),
        "GiB sent": sent_bytes / 2**30,
        "CPU ms of the host for a step": 1e3
        * statistics.median(clock[at + 1] - clock[at] for at in (3, 4, 5)),
        "CPU seconds for the first three steps": clock[3] - clock[0],
    }
    if planned:
        exposed_bytes = sum(collective.sent_bytes for collective in planned if not collective.overlap_flops)
        figures["GiB with no matmul beside them, by plan"] = exposed_bytes / 2**30
    return {name: round(figure, 2) for name, figure in figures.items()}, calls


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))[0]))
