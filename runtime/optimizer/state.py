"""Optimizer state that one rank stores and every rank sees.

Each tensor is a `ShardedTensor` whose only shard is on its owner, like a parameter of a pipeline with one
rank for each stage. So reading, saving and comparing it need no code of their own.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.program import Storage
from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model.sharding import Grid, Sharding
from shardfx.runtime.model.tensor import ShardedTensor, wrap

_AXIS = "~owner"  # no spec can use this name


def is_owned(tensor: Tensor) -> bool:
    return type(tensor) is ShardedTensor and tensor.sharding.grid.mesh.axes == (_AXIS,)


def split(state: Any) -> tuple[bytes, list[Tensor]]:
    """Return a pickle of everything in `state` but its tensors' values, and those tensors.

    A scalar in host memory, such as a step count, stays in the pickle, so that every rank can read it.
    """
    tensors: list[Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return None
            if type(value) is Tensor and value.is_cpu and not value.dim():
                return value.item(), value.dtype
            tensors.append(value)
            return tuple(value.shape), value.dtype, value.stride(), value.is_cpu

    Pickler(stream := io.BytesIO()).dump(state)
    return stream.getvalue(), tensors


def join(pickled: bytes, make_tensor: Callable[..., Tensor]) -> Any:
    """Undo `split`. Each tensor comes from `make_tensor(shape, dtype, stride, is_cpu)`, in the same order."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: Any) -> Tensor:
            is_scalar = len(saved) == 2
            return torch.tensor(saved[0], dtype=saved[1], device="cpu") if is_scalar else make_tensor(*saved)

    return Unpickler(io.BytesIO(pickled)).load()


class OwnedState:
    """Converts a parameter's state between the owner's plain tensors and those that all ranks hold."""

    def __init__(self, world: World) -> None:
        self.grid = Grid(Mesh((_AXIS,), (world.size,)), world)
        self._shardings: dict[tuple[Any, ...], Sharding] = {}
        world.serve_reads()

    def publish(self, name: str, owner: int, pickled: bytes, tensors: list[Tensor]) -> Any:
        """Return the state that `split` gave on the owner. Only the owner's `tensors` are used."""
        world, values, wrapped = self.grid.world, iter(tensors), list[Tensor]()

        def make(shape: tuple[int, ...], dtype: torch.dtype, stride: tuple[int, ...], is_cpu: bool) -> Tensor:
            if (key := (name, owner, len(wrapped), shape)) not in self._shardings:
                storage = Storage(shape, dtype, ((),) * len(shape), owner=(_AXIS, owner))
                label = f"the optimizer's state {len(wrapped)} of {name}"
                self._shardings[key] = Sharding(self.grid, label, storage)
            empty = torch.empty(0, dtype=dtype, device="cpu" if is_cpu else world.device)
            shard = next(values).detach() if owner == world.rank else empty
            wrapped.append(wrap(self._shardings[key], shard, stride))
            return wrapped[-1]

        return join(pickled, make)

    def on_owner(self, owner: int, state: Any) -> Any:
        """Return `state` with full, plain tensors on the owner, and None elsewhere. All ranks must call this.

        Tensors that a constructor or a checkpoint has left in another layout are gathered, one at a time.
        """
        pickled, tensors = split(state)

        def full(tensor: Tensor) -> Tensor:
            if not isinstance(tensor, ShardedTensor):
                return tensor
            is_on_owner = is_owned(tensor) and tensor.sharding.key[-1] == (_AXIS, owner)
            return local_shard(tensor) if is_on_owner else tensor.full_tensor()

        values = map(full, tensors)
        if owner == self.grid.world.rank:
            return join(pickled, lambda *_: next(values))
        for _ in values:  # the other ranks take part in the gathers
            pass
        return None
