"""Hands a step's gradient shards to the parameters, and clips them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import torch
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import (
    count_gradient_hooks,
    foreach_add_,
    foreach_mul_,
    gradient_accumulator,
    local_shard,
)
from shardfx.runtime.cluster.consistency import ConsistencyCheck
from shardfx.runtime.model.full_tensor_ops import shard_norms
from shardfx.runtime.model.replaced_parameters import mark_missing_gradients
from shardfx.runtime.model.shards import Shards, with_strides_of
from shardfx.runtime.model.tensor import ShardedTensor, as_dtensor, has_sharding, laid_out_like, wrap
from shardfx.runtime.model.writes import compare_lineages


def as_gradient(shards: Shards, name: str, shard: torch.Tensor | None) -> ShardedTensor:
    """Wrap `shard` with its parameter's sharding and strides. Fused optimizers need equal strides.

    `shard` is None on another stage. The gradient is then empty, as the parameter is, so that every rank
    takes part in what a script does with it.
    """
    parameter = shards.parameters[name]
    weight = local_shard(parameter)
    shard = weight.new_empty(0) if shard is None else shard
    assert (shard.shape, shard.dtype) == (weight.shape, weight.dtype), f"the gradient of {name} does not fit"
    return wrap(parameter.sharding, with_strides_of(weight, shard), parameter.stride())


def accumulate(shards: Shards, gradients: Mapping[str, torch.Tensor | None]) -> None:
    """Add each shard to its parameter's `.grad`. A shard that lies in `.grad`'s memory was added already."""
    totals, terms, written = [], [], []
    for name, shard in gradients.items():
        parameter = shards.parameters[name]
        if parameter.grad is None:
            parameter.grad = gradient = as_gradient(shards, name, shard)
            gradient.lineage.mix(shards.grid.calls)
            continue
        written.append(name)
        if is_unsharded_gradient(parameter):
            parameter.grad.add_(as_gradient(shards, name, shard))  # which gathers it
            continue
        total = local_gradient(shards, name)
        if isinstance(parameter.grad, ShardedTensor):
            parameter.grad.lineage.root.mix(shards.grid.calls)
        if shard is not None and not shard.is_set_to(total):
            totals.append(total)
            terms.append(shard)
    if totals:
        foreach_add_(totals, terms)
    count_write(shards, written)
    mark_missing_gradients()
    shards.world.reads.expect_update(always=False)


def count_write(shards: Shards, names: Iterable[str]) -> None:
    """Tell autograd that the shards of these `.grad`s were written, in case it has saved one."""
    gradients = (shards.parameters[name].grad for name in names)
    increment_version([gradient for gradient in gradients if gradient is not None])


def forget_histories(shards: Shards, names: Iterable[str]) -> None:
    """Restart the lineages of these `.grad`s, since an average over all ranks makes them equal."""
    for name in names:
        if isinstance(gradient := shards.parameters[name].grad, ShardedTensor):
            gradient.lineage.root.restart(gradient.sharding.new_lineage())


def count_hooks(shards: Shards) -> int:
    """Count the parameters' `register_hook` hooks. If the ranks' counts differ, call `keep_for_hooks`."""
    return sum(map(count_gradient_hooks, shards.parameters.values()))


def keep_for_hooks(shards: Shards, names: Iterable[str]) -> None:
    """Keep these parameters' next gradients alive until the next call, so another rank's hooks can read."""

    def keep_once(parameter: ShardedTensor) -> None:
        def keep(gradients: tuple[torch.Tensor | None]) -> None:
            handle.remove()
            shards.world.reads.cache[handle] = gradients

        handle = gradient_accumulator(parameter).register_prehook(keep)

    for name in names:
        if (parameter := shards.parameters[name]).requires_grad and not parameter.sharding.replicated:
            keep_once(parameter)


def stage_gradients(shards: Shards, gradients: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
    """Wrap the gradient shards that this rank stores.

    Under a pipeline only this stage has them, so ops on them must involve no other stage.
    """
    for name in gradients:
        if shards.storage[name].owner is not None:
            shards.grid.independent_stages = shards.parameters[name].sharding.stage
    sharded = {
        name: as_gradient(shards, name, shard) for name, shard in gradients.items() if shard is not None
    }
    return {
        name: gradient if shards.storage[name].owner is None else as_dtensor(gradient)
        for name, gradient in sharded.items()
    }


def is_unsharded_gradient(parameter: ShardedTensor) -> bool:
    """Whether the script has set the `.grad` of a sharded parameter to a plain, full tensor."""
    return not (
        parameter.grad is None or isinstance(parameter.grad, DTensor) or parameter.sharding.replicated
    )


def local_gradient(shards: Shards, name: str) -> torch.Tensor:
    """Return the shard of a parameter's `.grad`, which the script may have set to a full tensor.

    A plain tensor stays in place, because the script may use its memory, as with views of a flat buffer.
    """
    parameter = shards.parameters[name]
    gradient = parameter.grad
    assert gradient is not None
    if not isinstance(gradient, DTensor):
        return parameter.sharding.local_view(gradient.detach())
    if not has_sharding(gradient, parameter.sharding):
        gradient = parameter.grad = laid_out_like(parameter, gradient, checked=False)
    return local_shard(gradient)


def local_gradients(shards: Shards) -> dict[str, torch.Tensor]:
    """Return the gradient shards of the parameters that this rank stores."""
    return {
        name: local_gradient(shards, name)
        for name, parameter in shards.parameters.items()
        if parameter.grad is not None and shards.regions[name] is not None
    }


@torch.no_grad()
def clip(shards: Shards, max_norm: float, norm_type: float) -> torch.Tensor:
    """Scale the gradients to a norm of at most `max_norm`, and return the norm before."""
    try:
        max_norm, norm_type = float(max_norm), float(norm_type)
    except (TypeError, ValueError):
        raise RunError(
            "sharded.clip_grad_norm_ takes only numbers, as in sharded.clip_grad_norm_(1.0). To clip some of "
            "the parameters, use torch.nn.utils.clip_grad_norm_."
        ) from None
    if not (max_norm >= 0 and norm_type > 0):
        raise RunError(
            f"clip_grad_norm_ needs max_norm >= 0 and norm_type > 0, not {max_norm} and {norm_type}."
        )
    shards.settle(False)
    gradients = local_gradients(shards)
    counted = [shard for name, shard in gradients.items() if shards.parameters[name].sharding.counted]
    is_wide = any(storage.dtype.to_real() == torch.float64 for storage in shards.storage.values())
    zero = torch.zeros(1, dtype=torch.float64 if is_wide else torch.float32, device=shards.world.device)
    norms = shard_norms(counted or [zero], norm_type, zero.dtype, zero.device)

    def compare(check: ConsistencyCheck) -> None:
        settings = {"max_norm": repr(max_norm), "norm_type": repr(norm_type)}
        check.require("clip differently", "Pass the same values on every rank.", settings)
        sharded = {
            f"{name}.grad": parameter.grad
            for name, parameter in shards.parameters.items()
            if isinstance(parameter.grad, ShardedTensor)
        }
        compare_lineages(check, shards.grid, sharded)

    local_norm = torch.linalg.vector_norm(norms, norm_type)
    by_rank = shards.grid.stack_from_all("clip_grad_norm_", local_norm, compare, read=None)
    total: torch.Tensor = torch.linalg.vector_norm(by_rank, norm_type)
    for name, parameter in shards.parameters.items():
        if parameter.grad is not None and is_unsharded_gradient(parameter):
            gradients[name] = parameter.grad
    if gradients and not math.isinf(max_norm):
        factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
        for device in {shard.device for shard in gradients.values()}:
            foreach_mul_([shard for shard in gradients.values() if shard.device == device], factor.to(device))
        count_write(shards, gradients)
    return total
