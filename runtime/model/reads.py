"""Gets the full values of sharded tensors, whether all ranks ask for them or only this one."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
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
from shardfx.runtime.transport.pending import PendingOps

_KEEPERS: weakref.WeakKeyDictionary[Optimizer, weakref.finalize[Any, Any]] = weakref.WeakKeyDictionary()


class TensorRead(Read):
    """A read of sharded tensors. Pass it to a consistency check, and afterwards call `full` for each."""

    def __init__(
        self, tensors: Iterable[ShardedTensor], on_host: bool = False, needs_values: bool = True
    ) -> None:
        by_shard = {id(local_shard(tensor)): tensor for tensor in tensors if not tensor.sharding.replicated}
        self.tensors = list(by_shard.values())
        self._on_host, self.needs_values = on_host, needs_values
        self._missing: list[ShardedTensor] = []
        self._received: dict[int, Tensor] = {}  # by the id of the shard

    def digest(self) -> int:
        return hash(tuple([tensor.lineage.digest for tensor in self.tensors]))

    def wanted(self) -> list[Wanted]:
        gpu = next((tensor.device for tensor in self.tensors if tensor.is_cuda), None)
        if self.needs_values and gpu:
            torch.cuda.current_stream(gpu).synchronize()  # see `LoneReads._from_gpu`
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

    def collect(self, index: int, pending: PendingOps) -> None:
        tensor = self._missing[index]
        shard, device = local_shard(tensor), "cpu" if self._on_host else None
        # A tensor made in inference mode could not be used outside it.
        with torch.inference_mode(False):
            full = shard.new_empty_strided(tensor.shape, tensor.stride(), device=device)
            tensor.sharding.assemble(full, shard, pending)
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
    """Return the full values by the id of each tensor. Tied tensors share one result."""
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
    """Let one rank save the optimizer's state alone, even after the others have freed their optimizers."""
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
