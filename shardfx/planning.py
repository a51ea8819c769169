"""`plan`: work out what a spec does to a model on any number of ranks, in one process."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import warn
from shardfx.compiler.quantized import with_weights_taken_apart
from shardfx.compiler.spec import Spec, load_spec
from shardfx.compiler.torch_private import unwrap_compiled
from shardfx.eager.discovery import largest_part, whole_or_parts
from shardfx.eager.parts import parameter_bytes
from shardfx.frontend import Compiler, Options, split_example
from shardfx.passes.request import Backend
from shardfx.plans import Plan, planned_device
from shardfx.searching import complete


@with_weights_taken_apart(lasting=False)
def plan(
    model: nn.Module,
    spec: Spec | str | os.PathLike[str],
    *,
    example: tuple[Any, ...] | Mapping[str, Any],
    loss: Callable[..., Any] | None = None,
    world_size: int | None = None,
    device: str | torch.device = "cuda",
    per_rank: bool = False,
    autograd: bool = False,
    hardware: Hardware | str | None = None,
    backend: str = "eager",
) -> Plan:
    """Plan one training step of `model` under `spec`, with no process group or GPU.

    The model is left unchanged. It and the example may be on the meta device.

    Args:
        example: A tuple of positional inputs, or a dict of keyword ones. It is the global batch, or with
            `per_rank` one data shard's.
        world_size: Needed only by a mesh with a `*`.
        device: What the plan is for, "cuda" or "cpu". The two differ in autocast, kernels and buckets.
        autograd: Plan the model's forward, and the backward of its first output, as `compile` would.
        hardware: The machine that cost estimates assume: a `Hardware`, or a name such as "h100".
        backend: The one that will run the step, "eager" or "inductor". The two need different memory.
    """
    model, spec = unwrap_compiled(model), load_spec(spec)
    figures, arguments = None if hardware is None else Hardware.of(hardware), split_example(example)
    options = Options(
        loss, planned_device(device), figures, Backend.named(backend), autograd, per_rank, plans_only=True
    ).under(spec)
    compiler = Compiler(model, complete(model, spec, arguments, options, world_size), options, world_size)
    call = compiler.bind_example(arguments)

    def plan_largest(reason: str) -> Plan:
        part, example = largest_part(compiler, call, reason)
        fraction = parameter_bytes(part.model) / parameter_bytes(model)
        warn(
            f"The model has eager modules, so this plan covers only {part.path}, the largest that can be "
            f"traced, which has {fraction:.0%} of the parameters.\n{reason}".strip()
        )
        return Plan(part.partition(part.bind_example(example)))

    return whole_or_parts(compiler, lambda: Plan(compiler.partition(call)), plan_largest)
