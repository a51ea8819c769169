"""The models and optimizers that one call saves or loads, and the names that a checkpoint gives them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import nn
from torch.optim import Optimizer

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.index import Key
from shardfx.runtime.checkpoint.parts import Entry, entries_of, other_state
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model.shards import Shards


def slot(kind: str, number: int) -> str:
    """Return the checkpoint's key for one element of a list: "model", "model_1", "model_2" and so on."""
    return f"{kind}_{number}" if number else kind


def qualified(model_slot: str, name: str) -> str:
    """Return a tensor's name among all the models. The first model's tensors keep their own names."""
    return name if model_slot == "model" else f"{model_slot}/{name}"


class RandomState(Protocol):
    """The state of one model's compiled random ops."""

    seed: int | None
    counter: int


@dataclass(frozen=True)
class Job:
    models: Sequence[nn.Module | None]  # None stands for a saved model that is not loaded
    shards: Sequence[Shards]  # of the models that are compiled; there is at least one
    optimizer_list: Sequence[Optimizer]
    data_shards: Sequence[int]  # for each rank, which part of the batch it works on
    random: Mapping[str, RandomState]  # of the compiled models, by its key in the checkpoint

    @property
    def world(self) -> World:
        return self.shards[0].world

    @functools.cached_property
    def modules(self) -> dict[str, nn.Module]:
        return {slot("model", number): model for number, model in enumerate(self.models) if model is not None}

    @functools.cached_property
    def optimizers(self) -> dict[str, Optimizer]:
        for optimizer in self.optimizer_list:
            if not isinstance(optimizer, Optimizer):
                raise RunError(
                    f"optimizer must be a torch.optim.Optimizer or a list of them, not a "
                    f"{type(optimizer).__name__}. Pass anything else, such as a scheduler's state dict, in "
                    "`extra`."
                )
        return {slot("optimizer", number): optimizer for number, optimizer in enumerate(self.optimizer_list)}

    @functools.cached_property
    def entries(self) -> dict[Key, Entry]:
        """The parameters and buffers, each by its first key in the checkpoint."""
        return {
            (model_slot, entry.keys[0]): entry
            for model_slot, model in self.modules.items()
            for entry in entries_of(model, self.world)
        }

    @functools.cached_property
    def parameter_keys(self) -> dict[str, Key]:
        """The parameters' keys in `entries`, by their qualified names."""
        return {
            qualified(key[0], entry.name): key for key, entry in self.entries.items() if not entry.is_buffer
        }

    @functools.cached_property
    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: self.entries[key].tensor for name, key in self.parameter_keys.items()}

    def other_state(self) -> dict[Key, Any]:
        """Return the values in the models' state dicts that are neither parameters nor buffers."""
        values: dict[Key, Any] = {}
        for model_slot, model in self.modules.items():
            entries = [entry for key, entry in self.entries.items() if key[0] == model_slot]
            values |= {(model_slot, key): value for key, value in other_state(model, entries).items()}
        return values

    def describe(self) -> dict[str, str]:
        """Return what must be equal on all ranks."""
        models = {key: f"a {type(model).__name__}" for key, model in self.modules.items()}
        return models | {key: type(optimizer).__name__ for key, optimizer in self.optimizers.items()}
