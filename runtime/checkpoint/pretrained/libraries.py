"""The conventions of `from_pretrained` and `save_pretrained` in transformers and diffusers.

Any other model is written as its state dict, and does not cause these libraries to be imported.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shardfx.runtime.checkpoint.parts import Entry

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Conversion:
    """Computes tensors for the files from the model's tensors `keys`, which must be gathered together."""

    keys: tuple[str, ...]
    outputs: Tensors  # on the meta device
    convert: Callable[[Tensors], Tensors]


def is_from_transformers(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def file_stem(model: object) -> str:
    return "diffusion_pytorch_model" if _is_from_diffusers(model) else "model"


def write_config(model: Any, folder: Path) -> None:
    if is_from_transformers(model):
        model.save_pretrained(folder, state_dict={})
    elif _is_from_diffusers(model):
        model.save_config(folder)


def ignored_on_load(model: torch.nn.Module) -> set[str]:
    """Return patterns for the tensors in old files that the model's library declares it no longer needs."""
    patterns: set[str] = set()
    for module in model.modules():
        if is_from_transformers(module) or _is_from_diffusers(module):
            patterns.update(getattr(module, "_keys_to_ignore_on_load_unexpected", None) or ())
            patterns.update((r"rotary_emb\.inv_freq$", r"position_ids$", r"\.masked_bias$"))
    return patterns


def is_optional(key: str, model: torch.nn.Module) -> bool:
    """Return whether transformers declares that files may lack this tensor."""
    owners = filter(is_from_transformers, model.modules())
    patterns = getattr(next(owners, None), "_keys_to_ignore_on_load_missing", None) or ()
    return any(re.search(pattern, key) for pattern in patterns)


def keys_on_disk(entry: Entry, model: Any) -> list[str]:
    """Return the names to write a tensor under: all its keys, except those that transformers ties again."""
    if not is_from_transformers(model):
        return list(entry.keys)
    ties, ignored = getattr(model, "all_tied_weights_keys", {}), model._keys_to_ignore_on_save or ()
    return [key for key in entry.keys if ties.get(key) not in entry.keys and key not in ignored]


def conversions(model: Any, metas: Mapping[str, torch.Tensor]) -> list[Conversion]:
    """Plan the conversion of the model's tensors to the names and layouts of its published files."""
    loading = sys.modules.get("transformers.core_model_loading") if is_from_transformers(model) else None
    revert: Any = functools.partial(loading.revert_weight_conversion, model) if loading else dict
    planned = revert(dict(metas))
    new_names = {id(meta): name for name, meta in planned.items()}
    planned_conversions = []
    by_block: dict[str, Tensors] = {}
    for key, meta in metas.items():
        if name := new_names.get(id(meta)):
            planned_conversions.append(Conversion((key,), {name: meta}, functools.partial(_renamed, name)))
        else:
            # Tensors that are fused, such as q, k and v, are in sibling modules.
            by_block.setdefault(key.rsplit(".", 2)[0], {})[key] = meta
    planned_conversions += [
        Conversion(tuple(group), revert(dict(group)), revert) for group in by_block.values()
    ]
    shapes = {
        name: meta.shape for conversion in planned_conversions for name, meta in conversion.outputs.items()
    }
    assert shapes == {name: meta.shape for name, meta in planned.items()}
    return planned_conversions


def _renamed(name: str, tensors: Tensors) -> Tensors:
    return dict(zip([name], tensors.values(), strict=True))


def _is_from_diffusers(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ()))
