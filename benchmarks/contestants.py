"""One training step of the same Llama, by shardfx and by each of torch's own ways.

A contestant takes a `Job` and gives a function that runs one whole step, fused AdamW included, and returns
this rank's loss (None where a rank does not see it).
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

import shardfx

Step = Callable[[], torch.Tensor | None]
Batch = dict[str, torch.Tensor]
MICROBATCHES = 4


@dataclass(frozen=True)
class Size:
    hidden: int
    intermediate: int
    vocabulary: int
    batch: int
    seq: int
    layers: int = 8


SIZES = {"small": Size(256, 688, 2048, 8, 64), "medium": Size(512, 1376, 8192, 8, 128)}

DP = "mesh dp=*\ninput ** (dp, ...)\n"
SPECS = {
    "dp": DP,
    "fsdp": DP + "fsdp dp",
    "fsdp, recompute": DP + "fsdp dp\nrecompute model.layers.*",
    "tp": "mesh tp=*\nparam **.{q,k,v,gate,up}_proj.weight (tp, _)\nparam **.{o,down}_proj.weight (_, tp)",
    **{
        schedule: f"mesh pp=*\nmicrobatches {MICROBATCHES}\npipeline pp schedule={schedule}"
        for schedule in ("1f1b", "zero_bubble", "zbv")
    },
}


@dataclass(frozen=True)
class Job:
    size: Size
    device: torch.device
    compiled: bool = False
    dtype: torch.dtype = torch.float32
    lengths: tuple[int, ...] = ()  # of padded batches, one a step, in place of one batch of `size.seq`

    def model(self) -> LlamaForCausalLM:
        config = LlamaConfig(
            hidden_size=self.size.hidden,
            intermediate_size=self.size.intermediate,
            vocab_size=self.size.vocabulary,
            num_hidden_layers=self.size.layers,
            num_attention_heads=8,
            num_key_value_heads=4,
            use_cache=False,
        )
        torch.manual_seed(0)
        return LlamaForCausalLM(config).to(self.device, self.dtype)

    def batches(self, own: bool = False) -> Iterator[Batch]:
        """Whole batches, or with `own` this rank's rows of them."""
        size, generator, found = self.size, torch.Generator().manual_seed(1), []
        for length in self.lengths or (size.seq,):
            tokens = torch.randint(size.vocabulary, (size.batch, length), generator=generator)
            batch = {"input_ids": tokens, "labels": tokens}
            if self.lengths:
                # Every second row is short. Ranks and microbatches then have equally many labels, as the
                # peers need, since they average their losses.
                mask = torch.ones_like(tokens)
                mask[1::2, length * 2 // 3 :] = 0
                batch |= {"attention_mask": mask, "labels": tokens.where(mask == 1, -100)}
            count, index = (dist.get_world_size(), dist.get_rank()) if own else (1, 0)
            found.append(
                {name: it.chunk(count)[index].to(self.device, copy=True) for name, it in batch.items()}
            )
        return itertools.cycle(found)

    def compile(self, function: Callable, **options: str) -> Callable:
        return (
            torch.compile(function, dynamic=None if self.lengths else False, **options)
            if self.compiled
            else function
        )

    def mesh(self) -> dist.DeviceMesh:
        return init_device_mesh(self.device.type, (dist.get_world_size(),))


def ours(spec: str, job: Job, cuda_graphs: bool = False) -> Step:
    batch, batches = next(job.batches()), job.batches()
    backend = "inductor" if job.compiled else "eager"
    sharded = shardfx.compile(
        job.model(), spec, example=batch, backend=backend, device=job.device, cuda_graphs=cuda_graphs
    )
    return stepping(sharded, lambda: sharded.forward_backward(**next(batches)))


def alone(job: Job, **options: str) -> Step:
    """The floor: each process trains on its share of the batch, and none communicates."""
    model = job.model()
    return training(model, job.compile(model, **options), job.batches(own=True))


def in_ddp(job: Job) -> nn.Module:
    return nn.parallel.DistributedDataParallel(
        job.model(), gradient_as_bucket_view=True, broadcast_buffers=False
    )


def ddp(job: Job) -> Step:
    model = in_ddp(job)
    return training(model, job.compile(model), job.batches(own=True))


def fsdp2(job: Job) -> Step:
    """As torchtitan does it: each block is a unit and is compiled alone, and so is the loss."""
    from torch.distributed.fsdp import fully_shard

    model, mesh = job.model(), job.mesh()
    for module in (*model.model.layers, model.model.norm):
        module.forward = job.compile(module.forward)
    model.loss_function = job.compile(model.loss_function)
    for block in model.model.layers:
        fully_shard(block, mesh=mesh)
    return training(fully_shard(model, mesh=mesh), model, job.batches(own=True))


def dtensor_tp(job: Job, shared_inputs: bool = False) -> Step:
    """The plan that transformers ships for Llama.

    With `shared_inputs`, a block's projections read one DTensor, so their gradients share one all-reduce.
    """
    from torch.distributed.tensor import parallel

    plan = {f"self_attn.{name}_proj": parallel.ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{name}_proj": parallel.ColwiseParallel() for name in ("gate", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    if shared_inputs:
        whole = {"hidden_states": Replicate()}
        plan["self_attn"] = parallel.PrepareModuleInput(
            input_kwarg_layouts=whole, desired_input_kwarg_layouts=whole
        )
        plan["mlp"] = parallel.PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Replicate()
        )
    model, mesh = job.model(), job.mesh()
    for block in model.model.layers:
        parallel.parallelize_module(block, mesh, plan)
    return training(model, job.compile(model), job.batches())


class _Stage(nn.Module):
    """An equal share of the blocks, with the embedding on the first stage and the head on the last."""

    def __init__(self, model: LlamaForCausalLM, index: int, count: int) -> None:
        super().__init__()
        inner, share = model.model, len(model.model.layers) // count
        self.embed = inner.embed_tokens if index == 0 else nn.Identity()
        self.rotary, self.blocks = inner.rotary_emb, inner.layers[index * share : (index + 1) * share]
        self.head = nn.Sequential(inner.norm, model.lm_head) if index == count - 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.embed(x)
        angles = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        for block in self.blocks:
            x = block(x, position_embeddings=angles)
        return self.head(x)


def pipelining_1f1b(job: Job) -> Step:
    """A stage takes one shape, so all batches are padded to the longest. Causal attention needs no mask."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, count, model, batches = dist.get_rank(), dist.get_world_size(), job.model(), job.batches()
    module = _Stage(model, rank, count)
    module.forward = job.compile(module.forward)
    loss = job.compile(functools.partial(model.loss_function, vocab_size=job.size.vocabulary))
    schedule = Schedule1F1B(PipelineStage(module, rank, count, job.device), MICROBATCHES, loss)

    def forward_backward() -> torch.Tensor | None:
        losses: list[torch.Tensor] = []
        batch = next(batches)
        tokens, labels = batch["input_ids"], batch["labels"]
        if job.lengths:
            margin = (0, max(job.lengths) - tokens.shape[1])
            tokens, labels = functional.pad(tokens, margin), functional.pad(labels, margin, value=-100)
        last = {"target": labels, "losses": losses} if rank == count - 1 else {}
        schedule.step(*([tokens] if rank == 0 else []), **last, return_outputs=False)
        return torch.stack(losses).mean() if losses else None

    return stepping(module, forward_backward)


def training(model: nn.Module, forward: Callable, batches: Iterator[Batch]) -> Step:
    def forward_backward() -> torch.Tensor:
        loss = forward(**next(batches)).loss
        loss.backward()
        return loss

    return stepping(model, forward_backward)


def stepping(model: nn.Module, forward_backward: Step) -> Step:
    # One fused call cannot take both DTensors and plain tensors.
    groups = [[it for it in model.parameters() if isinstance(it, DTensor) == kind] for kind in (True, False)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], lr=1e-4, fused=True)

    def step() -> torch.Tensor | None:
        loss = forward_backward()
        optimizer.step()
        optimizer.zero_grad()
        return None if loss is None else loss.detach()

    return step


PEERS: dict[str, Callable[[Job], Step]] = {
    "floor": alone,
    "DDP": ddp,
    "FSDP2": fsdp2,
    "DTensor tp": dtensor_tp,
    "DTensor tp, shared inputs": functools.partial(dtensor_tp, shared_inputs=True),
    "pipelining 1F1B": pipelining_1f1b,
}
OURS = {f"shardfx {name}": functools.partial(ours, spec) for name, spec in SPECS.items()}
CONTESTANTS = PEERS | OURS
