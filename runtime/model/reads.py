"""Gets the full values of sharded tensors, whether all ranks ask for them or only this one."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.cluster.lone_reads import Read, Wanted
from shardfx.runtime.model.tensor import ShardedTensor
from shardfx.runtime.model.versions import kept_values, ways_to_find
from shardfx.runtime.model.writes import compare_lineages

_KEEPERS: weakref.WeakKeyDictionary[Optimizer, weakref.finalize[Any, Any]] = weakref.WeakKeyDictionary()


class TensorRead(Read):
    """Pass it to a consistency check, and call `full` afterwards."""

    def __init__(
        self, tensors: Iterable[ShardedTensor], on_host: bool = False, needs_values: bool = True
    ) -> None:
        self.tensors = list({id(local_shard(t)): t for t in tensors if not t.sharding.replicated}.values())
        self._on_host, self.needs_values = on_host, needs_values
        self._missing: list[ShardedTensor] = []
        self._received: dict[int, Tensor] = {}  # by the id of the shard

    def digest(self) -> int:
        return hash(tuple([tensor.lineage.digest for tensor in self.tensors]))

    def wanted(self) -> list[Wanted]:
        if self.needs_values and (
            gpu := next((tensor.device for tensor in self.tensors if tensor.is_cuda), None)
        ):
            torch.cuda.current_stream(gpu).synchronize()  # the other ranks rely on it
        self._missing = []
        for tensor in self.tensors:
            if (full := kept_values(tensor.lineage.root)) is None:
                self._missing.append(tensor)
            else:
                self._received[id(local_shard(tensor))] = full if self._on_host else full.to(tensor.device)
        return [
            Wanted(tensor.sharding.name, list(tensor.sharding.other_parts), ways_to_find(tensor.lineage.root))
            for tensor in self._missing
        ]

    def collect(self, index: int, receive: Callable[[Tensor, int], None]) -> None:
        tensor = self._missing[index]
        sharding, shard = tensor.sharding, local_shard(tensor)
        # A tensor made in inference mode could not be used outside it.
        with torch.inference_mode(False):
            full = shard.new_empty_strided(
                tensor.shape, tensor.stride(), device="cpu" if self._on_host else None
            )
            sharding.cut(full).copy_(shard)
            for holder, region in sharding.other_parts.items():
                receive(part := torch.empty(full[region].shape, dtype=shard.dtype, device="cpu"), holder)
                full[region] = part
        self._received[id(shard)] = full

    def full(self, tensor: ShardedTensor) -> Tensor:
        """Return the full values. Unless this rank is alone, all ranks must ask in the same order."""
        shard = local_shard(tensor)
        if tensor.sharding.replicated:
            return shard
        if self.is_alone:
            return self._received[id(shard)]
        full = tensor.sharding.gather(shard, tensor.stride())
        return full.cpu() if self._on_host else full


def gather_all(call: str, tensors: Sequence[ShardedTensor], on_host: bool = False) -> dict[int, Tensor]:
    """Return the full values by the id of each tensor. Tied tensors get the same one."""
    read = TensorRead(tensors, on_host)
    if read.tensors:
        grid = read.tensors[0].sharding.grid
        if grid.world.is_script_thread():
            with grid.world.consistency_check(call, read) as check:
                compare_lineages(check, grid, {tensor.sharding.name: tensor for tensor in read.tensors})
        else:
            grid.world.reads.read_in_background(grid.world.control, call, read)
    by_shard = {id(local_shard(tensor)): tensor for tensor in tensors}
    with torch.inference_mode(False):
        full_tensors = {key: read.full(tensor) for key, tensor in by_shard.items()}
    return {id(tensor): full_tensors[id(local_shard(tensor))] for tensor in tensors}


def sharded_among(values: Iterable[object]) -> Sequence[ShardedTensor]:
    return [value for value in values if type(value) is ShardedTensor and not value.sharding.replicated]


def require_readable(state: object) -> None:
    """Raise unless a state dict can be gathered. `torch.save` empties its file before it reads any tensor."""
    tensors = () if torch.compiler.is_compiling() else sharded_among(tensors_in(state))
    if tensors and (world := tensors[0].sharding.grid.world).is_script_thread():
        with world.consistency_check("state_dict", TensorRead(tensors, needs_values=False)):
            pass


def allow_lone_saves(optimizer: Optimizer) -> None:
    """Keep the state for a rank that is still saving it when this one returns from its `main`."""
    groups = [group["params"] for group in optimizer.param_groups]
    sharded = sharded_among(tensors_in(groups)) or sharded_among(tensors_in(optimizer.state))
    if not sharded or torch.compiler.is_compiling():
        return
    if optimizer in _KEEPERS:
        _KEEPERS[optimizer].detach()
    else:
        optimizer.register_state_dict_post_hook(lambda _, state_dict: require_readable(state_dict["state"]))
        optimizer.register_load_state_dict_post_hook(allow_lone_saves)  # since loading replaces the state
    _KEEPERS[optimizer] = sharded[0].sharding.grid.world.reads.keep_after(optimizer, optimizer.state)
