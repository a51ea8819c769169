"""Adapters through which a library saves and loads full tensors, in the files that it writes under DDP."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from shardfx.compiler.ir.operands import map_tensors
from shardfx.model import ShardedModel
from shardfx.runtime.model.members import buffers_of, parameters_of
from shardfx.runtime.model.optimizers import shard_state
from shardfx.runtime.model.tensor import ShardedTensor


@torch.no_grad()
def gathered(state: Mapping[str, Any], keep: bool) -> Any:
    """Return `state` with full CPU tensors, keeping ties. With `keep=False`, only help other ranks gather."""
    copies: dict[int, torch.Tensor] = {}

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in copies:
            full = tensor.full_tensor() if isinstance(tensor, ShardedTensor) else tensor.detach()
            copies[id(tensor)] = full.cpu() if keep else tensor
        return copies[id(tensor)]

    full_state = map_tensors(dict(state), gather)
    return OrderedDict(full_state if keep else {})  # the type in which Accelerate looks for tied tensors


@dataclass
class FullModelState:
    """Loads a state dict of full tensors, which may have a tied tensor under only one of its names."""

    model: ShardedModel

    def state_dict(self) -> dict[str, Any]:
        """Return nothing. safetensors would look here for tied tensors, by addresses that shards lack."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Any:
        tied = {
            name: state[saved]
            for member in (parameters_of(self.model) | buffers_of(self.model)).values()
            for saved in member.names
            if saved in state
            for name in member.names
        }
        return self.model.load_state_dict(tied | dict(state), strict)


@dataclass
class FullOptimizerState:
    optimizer: Optimizer
    keep: bool  # whether this rank writes the file

    def state_dict(self) -> Any:
        return gathered(self.optimizer.state_dict(), self.keep)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        # Before torch loads it, which would move the full tensors to the device.
        for saved_group, group in zip(saved["param_groups"], self.optimizer.param_groups, strict=False):
            for key, parameter in zip(saved_group["params"], group["params"], strict=False):
                if isinstance(parameter, ShardedTensor):
                    shard_state(parameter, saved["state"].get(key, {}))
        self.optimizer.load_state_dict(saved)
