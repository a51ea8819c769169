"""`compile`: check that the ranks agree, complete the spec, and shard the model."""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from shardfx.compiler.capture.call import Loss
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import CompileError, warn
from shardfx.compiler.ir.printing import bytes_text
from shardfx.compiler.quantized import with_weights_taken_apart
from shardfx.compiler.spec import Spec, load_spec, parse
from shardfx.compiler.torch_private import asks_for_inductor, unwrap_compiled
from shardfx.eager.discovery import decide_stages
from shardfx.frontend import Arguments, Compiler, Options, split_example
from shardfx.model import ShardedModel
from shardfx.passes.pipeline.assign_stages import Stages
from shardfx.passes.request import Backend
from shardfx.runtime.cluster.consistency import ExpectedValues
from shardfx.runtime.cluster.reservation import reserve
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model.members import check_shardable, describe_members
from shardfx.runtime.model.optimizers import move_to_shards
from shardfx.runtime.model.shards import Shards
from shardfx.searching import complete
from shardfx.searching.machines import hardware_at_hand
from shardfx.steps.calls import Steps

Example = tuple[Any, ...] | Mapping[str, Any]
_LONGEST_TIMEOUT_SECONDS = 2e6  # 23 days. torch counts some timeouts as milliseconds in 32 bits


class _Setup(NamedTuple):
    """The arguments of `compile` that still hold when the model is sharded again."""

    options: Options
    example: Arguments | None
    world: World
    local_inputs: bool


@with_weights_taken_apart(lasting=True)
def compile(
    model: nn.Module,
    spec: Spec | str | os.PathLike[str],
    *,
    loss: Loss | None = None,
    example: Example | None = None,
    backend: Literal["eager", "inductor"] = "eager",
    device: torch.device | str | int | None = None,
    local_inputs: bool = False,
    autograd: bool = False,
    per_rank: bool | None = None,
    broadcast_buffers: bool = True,
    strict: bool = False,
    cuda_graphs: bool = False,
    seed: int | None = None,
    timeout: float = 600.0,
    dump: str | os.PathLike[str] | None = None,
) -> ShardedModel:
    """Shard `model` as `spec` says, starting from rank 0's values. Every rank must call it.

    The model's parameters are replaced by DTensors, and optimizers that hold them are moved to those. If this
    raises, the model is left as it was.

    Args:
        model: An unmodified module.
        spec: A `Spec`, the path of a `.shard` file, or a spec's text.
        loss: `loss(model, *args, **kwargs)` gives a scalar or `(scalar, aux)`. By default the loss is the
            model's output if that is a scalar, and else its `loss` field.
        example: A tuple or dict of inputs, to compile now instead of at the first call. A pipeline needs it.
        backend: "eager" runs each op as it is, and "inductor" fuses them. `torch.compile` on the model or on
            its submodules, or around the result, also selects "inductor".
        device: By default this rank's own GPU, or the CPU if the process sees none.
        local_inputs: Each rank passes only its own samples, as with `DistributedSampler`.
        autograd: Make the outputs differentiable, so that any code can compute the loss, as under DDP.
        per_rank: Trace the model on this data shard's own arguments, and give DDP's numbers. It implies
            `local_inputs`, and is the default if both `local_inputs` and `autograd` are set. Otherwise the
            model sees the global batch, and the numbers are one process's.
        broadcast_buffers: As in DDP. If False, each data shard of the per-rank view keeps its own buffers.
        strict: Refuse an op that has no sharding rule, instead of running it on full tensors. In the
            per-rank view, also refuse code that cannot be traced, instead of running it eagerly.
        cuda_graphs: On CUDA, replay the step from a CUDA graph.
        seed: Gives random ops a stream of their own. By default they follow torch's generator.
        timeout: How many seconds a rank waits for its peers before it raises `RunError`.
        dump: A folder that gets the graph after each pass.
    """
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise CompileError(f"timeout must be a positive, finite number of seconds, not {timeout!r}.")
    world = World(device, min(float(timeout), _LONGEST_TIMEOUT_SECONDS))
    per_rank = True if per_rank is None and local_inputs and autograd else per_rank
    local_inputs = local_inputs or bool(per_rank)
    with world.consistency_check("compile") as check:
        _check_arguments(model, loss, seed)
        if cuda_graphs and (autograd or per_rank):
            option = "autograd" if autograd else "per_rank"
            raise CompileError(
                f"A CUDA graph replays one fixed step, which {option}=True is not. Leave one out."
            )
        chosen = _choose_backend(backend, cuda_graphs, world)
        chosen = replace(chosen, fused=chosen.fused or any(map(asks_for_inductor, model.modules())))
        model = unwrap_compiled(model)
        check_shardable(model)
        arguments, spec = None if example is None else split_example(example), load_spec(spec)
        settings: dict[str, Any] = {"backend": "inductor" if chosen.fused else "eager", "strict": strict}
        settings |= {"local_inputs": local_inputs, "autograd": autograd, "per_rank": per_rank}
        settings |= {"cuda_graphs": cuda_graphs, "broadcast_buffers": broadcast_buffers}
        given = settings | {"has an example": example is not None, "has a loss": loss is not None}
        check.required += _expected_setup(model, spec, given)
        _check_spec(spec, local_inputs, arguments)
        if chosen.replayed and (statement := spec.memory or next(iter(spec.offload), None)):
            raise statement.span.error(
                "a CUDA graph cannot replay offloading, and has a pool of memory that no budget counts",
                "Leave cuda_graphs out, or write recompute in place of this statement.",
            )
        # Rank 0's seed and figures serve all, so that all compile the same.
        check.payload = [seed, asdict(replace(hardware_at_hand(world.device), fusion=float(chosen.fused)))]
    seed, figures = check.payloads[0]
    hardware = Hardware(**figures) if spec.mesh.auto or spec.memory or world.device.type != "cpu" else None
    if hardware and spec.memory and spec.memory.nbytes > hardware.memory_gb * 1e9:
        size = bytes_text(hardware.memory_gb * 1e9)
        raise spec.memory.span.error(f"this is more than the {size} that a rank has", "Write a smaller size.")
    options = Options(loss, world.device, hardware, chosen, autograd, per_rank, strict, dump)
    options = replace(options, broadcast_buffers=broadcast_buffers).under(spec)
    setup = _Setup(options, arguments, world, local_inputs)
    compiler = _plan_storage(model, spec, setup)
    shard_again = functools.partial(_shard_again, model, compiler.spec, setup)
    settings |= {"loss": loss, "example": example if spec.pipeline else None, "timeout": timeout}
    # The rank that unpickles the model may have another GPU.
    settings |= {"seed": seed, "device": "cpu" if world.device.type == "cpu" else None}
    unpickle = functools.partial(compile, spec=str(compiler.spec), **settings)
    return ShardedModel(_install(compiler, setup, seed), shard_again, unpickle)


@with_weights_taken_apart(lasting=True)
def _shard_again(model: nn.Module, spec: Spec, setup: _Setup, seed: int | None) -> Steps:
    """Shard a model again, after its structure has changed."""
    with setup.world.consistency_check("compile") as check:
        check_shardable(model)
        check.required += _expected_setup(model, spec, {})
    return _install(_plan_storage(model, spec, setup), setup, seed)


def _plan_storage(model: nn.Module, spec: Spec, setup: _Setup) -> Compiler:
    """Decide where parameters are stored. Ranks may have different examples, so rank 0's decides."""
    options, example, world, local_inputs = setup
    if not spec.is_complete:
        # A budget must know that the example is one data shard's batch, also if the batches are then joined.
        planned = replace(options, per_rank=True) if spec.memory and local_inputs else options
        with world.consistency_check("compile") as check:
            spec = complete(model, spec, example, planned, world.size)
            check.payload = str(spec)
        spec = spec if check.payloads[0] == str(spec) else parse(check.payloads[0])
    with world.consistency_check("compiling") as check:
        compiler = Compiler(model, spec, options, world.size)
        if example is not None:
            decide_stages(compiler, compiler.bind_example(example))
        check.payload = compiler.stages and [compiler.stages.cuts, compiler.stages.params, compiler.pipelined]
    if compiler.stages:
        cuts, stages, compiler.pipelined = check.payloads[0]
        compiler.stages = Stages(tuple(cuts), stages)
    if spec.offload and options.hardware:
        _check_host(compiler, options.hardware.host_gb * 1e9)
    return compiler


def _check_host(compiler: Compiler, available_bytes: float) -> None:
    """Raise if the offloaded parameters and their gradients alone exceed the average rank's host memory."""
    needed_bytes, storage = 0.0, compiler.storage
    for name, parameter in compiler.model.named_parameters():
        if (stored := storage[name]).offloaded:
            axes = (*(axis for axes in stored.dims for axis in axes), *(stored.owner or ())[:1])
            nbytes = math.prod(stored.shape) * stored.dtype.itemsize
            needed_bytes += nbytes * (1 + parameter.requires_grad) / compiler.mesh.size(*axes)
    if needed_bytes > available_bytes:
        raise compiler.spec.offloaded("params")[0].span.error(
            f"offloaded parameters and their gradients take {bytes_text(needed_bytes)} a rank, before any "
            f"optimizer state, but a rank has {bytes_text(available_bytes)} of host memory",
            "Offload fewer, or shard them over more hosts.",
        )


def _install(compiler: Compiler, setup: _Setup, seed: int | None) -> Steps:
    _, example, world, local_inputs = setup
    shards = Shards(compiler.model, compiler.storage, compiler.mesh, world)
    shards.keeps_own_buffers = bool(compiler.options.per_rank) and not compiler.options.broadcast_buffers
    steps = Steps(compiler, shards, local_inputs, seed)
    originals = weakref.WeakValueDictionary(compiler.model.named_parameters())
    with shards.installing():
        if example is not None:
            steps.compile_example(example)
    move_to_shards({id(original): shards.parameters[name] for name, original in originals.items()})
    if (budget_bytes := compiler.options.budget_bytes) and world.device.type == "cuda":
        world.reservation = reserve(world.device, budget_bytes)
    return steps


def _choose_backend(name: object, cuda_graphs: bool, world: World) -> Backend:
    backend, on_cuda = Backend.named(name), world.device.type == "cuda"
    if cuda_graphs and not on_cuda:
        warn(f"cuda_graphs has no effect on the device {world.device}.")
    if cuda_graphs and on_cuda and not world.on_nccl and world.size > 1:
        raise CompileError(
            "These ranks talk over Gloo, through the host, which a CUDA graph cannot replay. Give each "
            "rank a GPU of its own and a torch with NCCL, or leave cuda_graphs out."
        )
    return replace(backend, replayed=cuda_graphs and on_cuda)


def _check_spec(spec: Spec, local_inputs: bool, example: Arguments | None) -> None:
    if spec.mesh.auto and local_inputs:
        raise spec.mesh.span.error(
            "with local_inputs, the global batch would depend on the mesh that the search chooses",
            "Write a spec with `shardfx search`, and pass that.",
        )
    if spec.pipeline and example is None:
        raise CompileError(
            "A pipeline needs an example, because the trace decides which rank stores which parameter. "
            "Pass one batch: shardfx.compile(model, spec, example=batch)."
        )


def _check_arguments(model: object, loss: object, seed: object) -> None:
    if not isinstance(model, nn.Module):
        raise CompileError(f"shardfx.compile takes a torch.nn.Module first, not a {type(model).__name__}.")
    if loss is not None and not callable(loss):
        raise CompileError(f"loss must be a function loss(model, *inputs), not a {type(loss).__name__}.")
    if seed is not None and not isinstance(seed, int):
        raise CompileError(f"seed must be an int, not {seed!r}.")


def _expected_setup(model: nn.Module, spec: Spec, options: Mapping[str, object]) -> list[ExpectedValues]:
    statements = {f"statement {number}": f"`{line}`" for number, line in enumerate(str(spec).splitlines(), 1)}
    return [
        ExpectedValues("have different specs", "Give every rank the same spec.", statements),
        ExpectedValues(
            "have different models", "Build the same model on every rank.", describe_members(model)
        ),
        ExpectedValues(
            "passed different options to shardfx.compile",
            "Pass the same on every rank.",
            {name: repr(value) for name, value in options.items()},
        ),
    ]
