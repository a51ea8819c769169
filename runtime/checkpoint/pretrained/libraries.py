"""What `from_pretrained` of transformers and of diffusers expects in a folder.

A model from neither is written as its state dict, and never leads to an import of them.
"""

from __future__ import annotations

import functools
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
    """Makes some tensors of the files from some of the model's, which must be whole at the same time."""

    keys: tuple[str, ...]
    made: Tensors  # on the meta device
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


def keys_on_disk(entry: Entry, model: Any) -> list[str]:
    """A tied tensor is written under each of its names, but for those that transformers ties again."""
    if not is_from_transformers(model):
        return list(entry.keys)
    ties, ignored = getattr(model, "all_tied_weights_keys", {}), model._keys_to_ignore_on_save or ()
    return [key for key in entry.keys if ties.get(key) not in entry.keys and key not in ignored]


def conversions(model: Any, metas: Mapping[str, torch.Tensor]) -> list[Conversion]:
    """From the model's tensors to the names and layouts in which its family was published."""
    loading = sys.modules.get("transformers.core_model_loading") if is_from_transformers(model) else None
    revert: Any = functools.partial(loading.revert_weight_conversion, model) if loading else dict
    planned = revert(dict(metas))
    new_names = {id(meta): name for name, meta in planned.items()}
    found, by_block = [], dict[str, Tensors]()
    for key, meta in metas.items():
        if name := new_names.get(id(meta)):
            found.append(Conversion((key,), {name: meta}, functools.partial(_renamed, name)))
        else:
            # What is fused, such as q, k and v, lies in sibling modules.
            by_block.setdefault(key.rsplit(".", 2)[0], {})[key] = meta
    found += [Conversion(tuple(group), revert(dict(group)), revert) for group in by_block.values()]
    shapes = {name: meta.shape for conversion in found for name, meta in conversion.made.items()}
    assert shapes == {name: meta.shape for name, meta in planned.items()}
    return found


def _renamed(name: str, tensors: Tensors) -> Tensors:
    return dict(zip([name], tensors.values(), strict=True))


def _is_from_diffusers(model: object) -> bool:
    return isinstance(model, getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", ()))
