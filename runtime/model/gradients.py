"""Hands a step's gradient shards to the parameters, and clips them."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import torch
from torch.distributed.tensor import DTensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.collectives import Collective, Cut, Exchange, Parcel
from shardfx.compiler.torch_private import dtensor_like, foreach_add_, foreach_mul_, foreach_norm, local_shard
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.model.misuse import StageGradient
from shardfx.runtime.model.shards import Shards, with_strides_of
from shardfx.runtime.transport.channel import Channel


def as_gradient(shards: Shards, name: str, shard: torch.Tensor) -> torch.Tensor:
    """A DTensor like the parameter, with its strides too: fused optimizers walk both as flat memory."""
    parameter = shards.parameters[name]
    own = local_shard(parameter)
    assert shard.shape == own.shape and shard.dtype == own.dtype, f"the gradient of {name} does not fit it"
    kind = DTensor if shards.storage[name].owner is None else StageGradient
    return dtensor_like(parameter, with_strides_of(own, shard), kind)


def accumulate(shards: Shards, gradients: Mapping[str, torch.Tensor]) -> None:
    totals, terms = [], []
    for name, shard in gradients.items():
        parameter = shards.parameters[name]
        if parameter.grad is None:
            parameter.grad = as_gradient(shards, name, shard)
        else:
            totals.append(local_gradient(shards, name))
            terms.append(shard)
    if totals:
        foreach_add_(totals, terms)


def local_gradient(shards: Shards, name: str) -> torch.Tensor:
    """The shard of a parameter's `.grad`, which the script may have set."""
    parameter = shards.parameters[name]
    gradient = parameter.grad
    if not isinstance(gradient, DTensor) or gradient.placements != parameter.placements:
        raise RunError(
            f"The .grad of {name} is not sharded like its parameter. Change gradients in place, or make new "
            "ones with torch.zeros_like(parameter)."
        )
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
        at = mesh.coordinates(world.rank)
        # Of the ranks that hold the same shard, the first one counts it.
        self._counted = set()
        for name, storage in shards.storage.items():
            dividing = {axis for axes in storage.dims for axis in axes} | set((storage.owner or ())[:1])
            if not any(at[axis] for axis in mesh.axes if axis not in dividing):
                self._counted.add(name)
        dtypes = (storage.dtype.to_real() for storage in shards.storage.values())
        self._dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)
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
        with world.guard("clip_grad_norm_"):
            counted = [shard for name, shard in gradients.items() if name in self._counted and shard.numel()]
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
