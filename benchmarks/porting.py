"""The one-line port beside the wrapper that it replaces, in the same loop and on each rank's own batches."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from transformers import LlamaForCausalLM

import shardfx
from benchmarks import steps
from benchmarks.contestants import SPECS, Batch, Job, Size, Step, fsdp2, in_ddp, stepping, training
from benchmarks.launch import launch

ACCUMULATION_STEPS = 4


class NaturalLengths(Job):
    """Rows have log-normal lengths, as text does, and each rank pads to its own longest."""

    def batches(self, own: bool = True) -> Iterator[Batch]:
        size, rank = self.size, dist.get_rank()
        lengths, tokens = random.Random(rank), torch.Generator().manual_seed(rank)
        for _ in itertools.count():
            rows = range(size.batch // dist.get_world_size())
            used = torch.tensor([max(4, round(lengths.lognormvariate(0, 0.5) * size.seq / 2)) for _ in rows])
            mask = torch.arange(int(used.max())) < used[:, None]
            ids = torch.randint(size.vocabulary, mask.shape, generator=tokens)
            batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
            yield {name: tensor.to(self.device) for name, tensor in batch.items()}


def _ported(spec: str, job: Job) -> nn.Module:
    return shardfx.compile(job.model(), SPECS[spec], device=job.device, local_inputs=True, autograd=True)


def _ported_fsdp(job: Job) -> Step:
    model = _ported("fsdp", job)
    return training(model, model, job.batches())


class _LoggingLlama(LlamaForCausalLM):
    def forward(self, **batch: torch.Tensor) -> Any:
        output = super().forward(**batch)
        self.last_loss = output.loss.item()
        return output


class UntraceableTop(Job):
    """The top module's own code reads a value."""

    def model(self) -> LlamaForCausalLM:
        model = super().model()
        model.__class__ = _LoggingLlama
        return model


def _untraceable(statement: str, job: Job) -> Step:
    spec = f"{SPECS['fsdp']}\n{statement}"
    sharded = shardfx.compile(job.model(), spec, device=job.device, per_rank=True, autograd=True)
    return training(sharded, sharded, job.batches(own=True))


def _accumulating(wrap: Callable[[Job], nn.Module], job: Job) -> Step:
    model, batches = wrap(job), job.batches(own=True)

    def forward_backward() -> torch.Tensor:
        for remaining in reversed(range(ACCUMULATION_STEPS)):
            with model.no_sync() if remaining else contextlib.nullcontext():
                loss = model(**next(batches)).loss
                (loss / ACCUMULATION_STEPS).backward()
        return loss

    return stepping(model, forward_backward)


HEATS = {
    "untraceable": (
        UntraceableTop,
        {"FSDP2": fsdp2, "shardfx fsdp, eager top": functools.partial(_untraceable, "")},
    ),
    "eager": (Job, {"FSDP2": fsdp2, "shardfx fsdp, all eager": functools.partial(_untraceable, "eager **")}),
    "lengths": (NaturalLengths, {"FSDP2, own lengths": fsdp2, "shardfx fsdp, own lengths": _ported_fsdp}),
    "accumulation": (
        Job,
        {
            "DDP, accumulating": functools.partial(_accumulating, in_ddp),
            "shardfx dp, accumulating": functools.partial(_accumulating, functools.partial(_ported, "dp")),
        },
    ),
}


def heat(device: torch.device, name: str, size: Size, rounds: int) -> dict:
    job, contestants = HEATS[name]
    makers = {label: functools.partial(make, job(size, device)) for label, make in contestants.items()}
    return steps.take_turns(makers, device, rounds)


def measure(title: str, size: Size, rounds: int) -> None:
    steps.heading(title)
    for name, (_, contestants) in HEATS.items():
        steps.report(launch(2, "cpu", heat, name, size, rounds), list(contestants)[1:])
