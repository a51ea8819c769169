"""Which of a model's tensors belong to PEFT adapters, and what PEFT calls them in its files."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.parts import Entry, listed
from shardfx.runtime.checkpoint.pretrained.files import read_json
from shardfx.runtime.checkpoint.pretrained.libraries import is_from_transformers
from shardfx.runtime.checkpoint.storage import Location

STEM = "adapter_model"
# These change what an adapter computes without changing the shapes of its tensors.
_SCALING_SETTINGS = ("peft_type", "lora_alpha", "alpha", "alpha_pattern", "use_rslora")
# The tensors that hold trained values from an adapter's folder or from a checkpoint.
_RESTORED = WeakIdKeyDictionary()


def has_adapters(model: object) -> bool:
    """Return whether the model comes from `get_peft_model`, or has had transformers' `add_adapter` called."""
    return _is_peft_model(model) or (
        is_from_transformers(model) and getattr(model, "_hf_peft_config_loaded", False)
    )


def adapted_modules(model: nn.Module) -> dict[str, Any]:
    """Return the submodules that hold adapters, by the prefix of their tensors' names."""
    modules = model.named_modules(remove_duplicate=False)
    return {_prefix(path): module for path, module in modules if getattr(module, "peft_config", None)}


def base_model_prefixes(model: nn.Module) -> dict[str, str]:
    """Map the prefix under which each `PeftModel` holds its base model to the prefix without that wrapper."""
    prefixes = {}
    for prefix, module in adapted_modules(model).items():
        if _is_peft_model(module):
            inner = next(path for path, child in module.named_modules() if child is module.get_base_model())
            prefixes[f"{prefix}{inner}."] = prefix
    return prefixes


def adapter_names(model: nn.Module, entries: Sequence[Entry]) -> set[str]:
    """Return the names of the entries that adapters added. PEFT keeps those in dicts, by adapter name."""
    roots = {
        f"{prefix}{_prefix(path)}{adapter}"
        for prefix, adapted in adapted_modules(model).items()
        for path, module in adapted.named_modules(remove_duplicate=False)
        if hasattr(type(module), "keys")
        for adapter in adapted.peft_config
    }
    return {entry.name for entry in entries if not roots.isdisjoint(_with_ancestors(entry.name))}


def is_copy(name: str) -> bool:
    """Return whether a tensor is in the trainable copy that `modules_to_save` makes of a base module."""
    return ".modules_to_save." in name


def is_adapter_file(file: Location, given: Location, model: nn.Module) -> bool:
    """Return whether `file`, found at the path `given`, is an adapter. Raise if the model differs from it."""
    adapted = list(adapted_modules(model).values())
    if not file.name.startswith(STEM):
        if adapted and file != given and any(name.startswith(STEM) for name in given.names()):
            raise RunError(
                f"{given} has both a model and an adapter. Load each by the path of its file, such as {file}."
            )
        return False
    if not adapted:
        raise RunError(
            f"{file} is a PEFT adapter, and the model has none. Before shardfx.compile, wrap the model with "
            "peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder))."
        )
    if (config_file := file.parent / "adapter_config.json").is_file():
        saved = read_json(config_file)
        current = adapted[0].peft_config[_active_adapter(adapted[0])].to_dict()
        differences = [
            f"{key} is {saved[key]} there, and {current[key]} in the model"
            for key in _SCALING_SETTINGS
            if key in saved and key in current and saved[key] != current[key]
        ]
        if differences:
            raise RunError(
                f"{config_file} has other settings than the model's adapter, so nothing was loaded:"
                f"{listed(differences)}\nBuild the adapter from peft.PeftConfig.from_pretrained(folder)."
            )
    return True


def saved_names(model: nn.Module, entries: Sequence[Entry]) -> dict[str, str]:
    """Map the active adapters' entries to their names in PEFT's files, under the adapted modules' paths."""
    adapted, names = adapted_modules(model), dict[str, str]()
    for prefix, module in adapted.items():
        if not any(prefix.startswith(outer) for outer in adapted.keys() - {prefix}):
            own_entries = [entry for entry in entries if entry.name.startswith(prefix)]
            names |= {name: prefix + key for name, key in _saved_names(module, prefix, own_entries).items()}
    return names


def _saved_names(adapted: Any, prefix: str, entries: Sequence[Entry]) -> dict[str, str]:
    adapter = _active_adapter(adapted)
    if adapted.peft_config[adapter].is_prompt_learning:
        # PEFT would run the prompt encoder to find what to save.
        encoder = f"{prefix}prompt_encoder.{adapter}."
        trained = [entry.name for entry in entries if entry.name.startswith(encoder) or is_copy(entry.name)]
        names = {
            name: name.removeprefix(prefix).replace(f".modules_to_save.{adapter}.", ".") for name in trained
        }
        return names | {f"{encoder}embedding.weight": "prompt_embeddings"}
    metas = {entry.name: entry.meta for entry in entries}
    state = {key.removeprefix(prefix): metas[entry.name] for entry in entries for key in entry.keys}
    saved = select(adapted, state, adapter, save_embedding_layers=False)
    keys = {id(meta): key for key, meta in saved.items()}
    return {name: keys[id(meta)] for name, meta in metas.items() if id(meta) in keys}


def select(model: Any, state: Mapping[str, torch.Tensor], adapter: str, **options: Any) -> dict[str, Any]:
    """Return the part of a state dict that PEFT saves for an adapter, under the names in its file."""
    with warnings.catch_warnings(action="ignore"):  # they are about saving, which repeats them
        return dict(sys.modules["peft"].get_peft_model_state_dict(model, dict(state), adapter, **options))


def mark_restored(tensors: Iterable[torch.Tensor]) -> None:
    _RESTORED.update(dict.fromkeys(tensors))


def without_restored(entries: Sequence[Entry], model: nn.Module) -> list[Entry]:
    """Keep a base model's weights from replacing a trained head or embeddings that were loaded first."""
    is_base_model = adapted_modules(model) and all(map(is_copy, adapter_names(model, entries)))
    return [entry for entry in entries if not (is_base_model and entry.tensor in _RESTORED)]


def _is_peft_model(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))


def _active_adapter(model: Any) -> str:
    active = getattr(model, "active_adapters", list(model.peft_config))
    return str((active() if callable(active) else active)[0])


def _prefix(path: str) -> str:
    return f"{path}." if path else ""


def _with_ancestors(name: str) -> list[str]:
    return [name, *(name[:dot] for dot, letter in enumerate(name) if letter == ".")]
