"""Decides which frozen weights a trainer's checkpoint may leave out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from shardfx.compiler.torch_private import version
from shardfx.runtime.checkpoint.parts import entries_of
from shardfx.runtime.checkpoint.pretrained import adapters
from shardfx.runtime.model.shards import Shards


class BaseWeights:
    """The pretrained layers under PEFT's adapters, for as long as nothing writes to them.

    A resumed script loads these again by itself. That is not true of other frozen weights: an EMA changes,
    and a new head or resized embeddings start from random values. Scripts add those outside a model's stack
    of layers, so only the weights inside an `nn.ModuleList` count.
    """

    def __init__(self, shards: Shards) -> None:
        in_layers = {
            id(parameter)
            for adapted in adapters.adapted_modules(shards.model).values()
            for module in adapted.modules()
            if isinstance(module, nn.ModuleList)
            for parameter in module.parameters()
        }
        entries = entries_of(shards.model, shards.world)
        added = adapters.adapter_names(shards.model, entries)
        base = (
            entry.tensor for entry in entries if id(entry.tensor) in in_layers and entry.name not in added
        )
        self._versions = {id(tensor): (tensor, version(tensor)) for tensor in base}

    def must_save(self, parameter: torch.Tensor) -> bool:
        return id(parameter) not in self._versions or self._versions[id(parameter)][1] != version(parameter)

    @contextlib.contextmanager
    def ignoring_writes(self) -> Iterator[None]:
        """Wrap code that only writes the base weights' own values back to them."""
        unchanged = [tensor for tensor, _ in self._versions.values() if not self.must_save(tensor)]
        yield
        self._versions = {id(tensor): (tensor, version(tensor)) for tensor in unchanged}
