"""Hands a step's gradient shards to the parameters, and clips them."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.collectives import Collective, Cut, Exchange, Parcel
from shardfx.compiler.torch_private import foreach_add_, foreach_mul_, foreach_norm, local_shard
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.model.retired import mark_missing_gradients
from shardfx.runtime.model.shards import Shards, with_strides_of
from shardfx.runtime.model.tensor import ShardedTensor, as_dtensor, has_sharding, laid_out_like, wrap
from shardfx.runtime.model.writes import compare_lineages
from shardfx.runtime.transport.channel import Channel


def as_gradient(shards: Shards, name: str, shard: torch.Tensor | None) -> ShardedTensor:
    """A tensor like the parameter, with its strides too: fused optimizers walk both as flat memory.

    `shard` is None on another stage. The gradient is then empty, as the parameter is, so that every rank
    takes part in what a script does with it.
    """
    parameter = shards.parameters[name]
    own = local_shard(parameter)
    shard = own.new_empty(0) if shard is None else shard
    assert shard.shape == own.shape and shard.dtype == own.dtype, f"the gradient of {name} does not fit it"
    return wrap(parameter.sharding, with_strides_of(own, shard), parameter.stride())


def accumulate(shards: Shards, gradients: Mapping[str, torch.Tensor | None]) -> None:
    totals, terms = [], []
    for name, shard in gradients.items():
        parameter = shards.parameters[name]
        if parameter.grad is None:
            parameter.grad = as_gradient(shards, name, shard)
            continue
        total = local_gradient(shards, name)
        if isinstance(parameter.grad, ShardedTensor):
            parameter.grad.lineage.root.mix(shards.grid.calls)
        if shard is not None:
            totals.append(total)
            terms.append(shard)
    if totals:
        foreach_add_(totals, terms)
    mark_missing_gradients()


def stage_gradients(shards: Shards, gradients: Mapping[str, torch.Tensor | None]) -> dict[str, torch.Tensor]:
    """Those that are stored here. Under a pipeline only this stage has them, so their ops must stay in it."""
    for name in gradients:
        if shards.storage[name].owner is not None:
            shards.grid.independent_stages = shards.parameters[name].sharding.stage
    made = {name: as_gradient(shards, name, shard) for name, shard in gradients.items() if shard is not None}
    return {name: it if shards.storage[name].owner is None else as_dtensor(it) for name, it in made.items()}


def local_gradient(shards: Shards, name: str) -> torch.Tensor:
    """The shard of a parameter's `.grad`, which the script may have set to a whole tensor."""
    parameter = shards.parameters[name]
    gradient = parameter.grad
    assert gradient is not None
    if not has_sharding(gradient, parameter.sharding):
        gradient = parameter.grad = laid_out_like(parameter, gradient, checked=False)
    return local_shard(gradient)


def with_gradients(shards: Shards) -> list[str]:
    """The names of the parameters stored here that have a gradient."""
    return [
        name
        for name, parameter in shards.parameters.items()
        if parameter.grad is not None and shards.regions[name] is not None
    ]


class Clipper:
    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        mesh, world = shards.mesh, shards.world
        self._counted = {name for name, parameter in shards.parameters.items() if parameter.sharding.counted}
        wide = any(storage.dtype.to_real() == torch.float64 for storage in shards.storage.values())
        self._dtype = torch.float64 if wide else torch.float32
        # Gathered, not reduced: that serves every kind of norm, and a NaN survives it.
        cut = Cut((1, world.size, 1), tuple(((rank, rank + 1),) for rank in range(world.size)))
        parcel = Parcel((world.size,), self._dtype, receive=cut)
        ranks = tuple(range(world.size))
        exchange = Exchange(
            Collective("all_gather", mesh.axes), world.rank, ranks, (parcel,), "clip_grad_norm_"
        )
        self._channel = Channel(world, exchange, world.everyone())

    @torch.no_grad()
    def clip(self, max_norm: float, norm_type: float) -> torch.Tensor:
        shards, world = self._shards, self._shards.world
        with world.roll_call("clip_grad_norm_") as roll:
            max_norm, norm_type = float(max_norm), float(norm_type)
            if not (max_norm >= 0 and norm_type > 0):
                raise RunError(
                    f"clip_grad_norm_ needs max_norm >= 0 and norm_type > 0, not {max_norm} and {norm_type}."
                )
            settings = {"max_norm": repr(max_norm), "norm_type": repr(norm_type)}
            roll.facts.append(Facts("clip differently", "Pass the same values on every rank.", settings))
            gradients = {name: local_gradient(shards, name) for name in with_gradients(shards)}
            grads = ((f"{name}.grad", parameter.grad) for name, parameter in shards.parameters.items())
            compare_lineages(
                roll, shards.grid, {name: grad for name, grad in grads if isinstance(grad, ShardedTensor)}
            )
        with world.guard("clip_grad_norm_"):
            counted = [shard for name, shard in gradients.items() if name in self._counted]
            total = self._norm(counted, norm_type)
            if world.size > 1:
                (norms,) = self._channel.wait(self._channel.start(total))
                total = torch.linalg.vector_norm(norms, norm_type)
        if gradients and not math.isinf(max_norm):
            foreach_mul_(list(gradients.values()), (max_norm / (total + 1e-6)).clamp(max=1.0))
        return total

    def _norm(self, tensors: list[torch.Tensor], norm_type: float) -> torch.Tensor:
        if not tensors:
            return torch.zeros((), dtype=self._dtype, device=self._shards.world.device)
        real = [tensor.abs() if tensor.is_complex() else tensor for tensor in tensors]
        norms = torch.stack(foreach_norm(real, norm_type, dtype=self._dtype))
        total: torch.Tensor = torch.linalg.vector_norm(norms, norm_type)
        return total
