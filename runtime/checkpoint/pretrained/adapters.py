"""Has PEFT write a model's adapters, on a model in which only what it needs is whole."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardfx.runtime.checkpoint.disk import Disk
from shardfx.runtime.checkpoint.parts import entries_of, whole_on_rank_0
from shardfx.runtime.checkpoint.pretrained.libraries import is_from_transformers
from shardfx.runtime.checkpoint.save import failing_safely
from shardfx.runtime.model.shards import Shards


def has_adapters(model: Any) -> bool:
    """From `get_peft_model`, or from transformers' `add_adapter`."""
    wrapped = isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))
    return wrapped or (is_from_transformers(model) and getattr(model, "_hf_peft_config_loaded", False))


def write(folder: Path, shards: Shards, disk: Disk) -> None:
    model: Any = shards.model
    world = shards.world
    entries = {entry.name: entry for entry in entries_of(shards) if not entry.is_buffer}
    own = [name for name in entries if not model.peft_config.keys().isdisjoint(name.split("."))]
    values = {name: whole_on_rank_0(shards, it) if name in own else it.meta for name, it in entries.items()}
    with world.roll_call("save_safetensors") as roll:
        if world.rank == 0:
            with _holding(shards, values):
                roll.note = _also_needed(model)
    values |= {name: whole_on_rank_0(shards, entries[name]) for name in roll.notes[0]}
    with disk.working(), failing_safely(folder.parent):
        if world.rank == 0:
            with _holding(shards, values):
                model.save_pretrained(str(folder))


def _also_needed(model: Any) -> list[str]:
    """The base model's parameters that PEFT would save, such as resized embeddings."""
    select, state = sys.modules["peft"].get_peft_model_state_dict, model.state_dict(keep_vars=True)
    # Saving gives the same warnings again.
    with warnings.catch_warnings(action="ignore"):
        saved = [it for name in model.peft_config for it in select(model, dict(state), name).values()]
    needed = set(map(id, saved))
    return [name for name, it in model.named_parameters() if it.is_meta and id(it) in needed]


@contextlib.contextmanager
def _holding(shards: Shards, values: Mapping[str, torch.Tensor]) -> Iterator[None]:
    try:
        for name, value in values.items():
            shards.members[name].set(nn.Parameter(value, shards.parameters[name].requires_grad))
        yield
    finally:
        for name, parameter in shards.parameters.items():
            shards.members[name].set(parameter)
