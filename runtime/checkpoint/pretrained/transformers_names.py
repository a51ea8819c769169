"""Applies transformers' table of conversions from the tensors in published files to those in its models.

Published files keep their original layout, while transformers renames and fuses modules. Other models have no
such table, and do not cause transformers to be imported.
"""

from __future__ import annotations

import copy
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.parts import Part, blocks, listed
from shardfx.runtime.checkpoint.pretrained.files import Stored, StoredTensor
from shardfx.runtime.checkpoint.pretrained.libraries import is_from_transformers
from shardfx.runtime.model.sharding import Region


@dataclass(frozen=True)
class _Recipe:
    """Computes model tensors from tensors in the files, for example by stacking experts."""

    converter: Any
    model: Any
    target: str
    inputs: list[tuple[str, Stored]]  # each with the converter's pattern that it matched

    def run(self, read: Callable[[Stored], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, stored in self.inputs:
            converter.add_tensor(self.target, stored.key, pattern, read(stored))
        converted = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}


@dataclass(frozen=True)
class _Converted:
    recipe: _Recipe
    name: str
    meta: torch.Tensor

    def read(self, part: Part) -> Iterator[tuple[Region, torch.Tensor]]:
        if wanted := list(blocks(part)):
            full = self.recipe.run(Stored.full)[self.name]
            yield from ((block, full[block]) for block in wanted)


def as_in_model(
    stored: Mapping[str, Stored], model: nn.Module, unwrapped: Callable[[str], str]
) -> dict[str, StoredTensor]:
    """Return the stored tensors with the names and shapes that they have in the unwrapped model."""
    pretrained: Any = next(filter(is_from_transformers, model.modules()), None)
    # Before version 5 there is no table.
    loading = sys.modules.get("transformers.core_model_loading")
    if pretrained is None or loading is None:
        return dict(stored)
    table = importlib.import_module("transformers.conversion_mapping").get_model_conversion_mapping(
        pretrained
    )
    renamings = [row for row in table if isinstance(row, loading.WeightRenaming)]
    converters = [row for row in table if isinstance(row, loading.WeightConverter)]
    state = {unwrapped(key): value for key, value in pretrained.state_dict(keep_vars=True).items()}
    prefix = pretrained.base_model_prefix
    sources: dict[str, StoredTensor] = {}
    recipes: dict[str, _Recipe] = {}
    ordered = sorted(stored, key=loading.dot_natural_key)
    renamed = {key: loading.rename_source_key(key, renamings, converters, prefix, state) for key in ordered}
    unchanged = {key for key, (name, _) in renamed.items() if name == key}
    for key, (name, pattern) in renamed.items():
        if name not in state:
            sources[_with_models_prefix(key, pretrained)] = stored[key]
        elif pattern is None:
            # If the files have a tensor under both an old and a new name, the old one is reported as unused.
            sources[key if name in sources or name in unchanged else name] = stored[key]
        else:
            converter = next(row for row in converters if pattern in row.source_patterns)
            recipe = recipes.setdefault(name, _Recipe(converter, pretrained, name, []))
            recipe.inputs.append((pattern, stored[key]))
    for recipe in recipes.values():
        try:
            metas = recipe.run(lambda stored: stored.meta)
        except Exception as error:
            keys = listed([stored.key for _, stored in recipe.inputs])
            raise RunError(
                f"Cannot make {recipe.target} from these tensors ({error}):{keys}\nNothing was loaded. Check "
                "that the files are complete, and that the model is built from their config."
            ) from error
        sources |= {name: _Converted(recipe, name, meta) for name, meta in metas.items()}
    return sources


def _with_models_prefix(key: str, pretrained: Any) -> str:
    """Add or remove the base model's prefix of an unused tensor, as the table does for the others."""
    prefix, (first, _, rest) = pretrained.base_model_prefix, key.partition(".")
    base_children = dict(pretrained.base_model.named_children())
    if pretrained.base_model is pretrained:
        return rest if first == prefix and rest.partition(".")[0] in base_children else key
    return f"{prefix}.{key}" if first in base_children and not hasattr(pretrained, first) else key
