"""Applies the table that transformers keeps between the tensors in its files and those in its models.

Its files keep the layout that they were published in, while its modules get renamed and fused. A model that
is not from transformers has no such table, and never leads to an import of it.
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
from shardfx.runtime.checkpoint.parts import Part, Region, blocks, listed
from shardfx.runtime.checkpoint.pretrained.files import Stored, StoredTensor
from shardfx.runtime.checkpoint.pretrained.libraries import is_from_transformers


@dataclass(frozen=True)
class _Recipe:
    """Makes some of a model's tensors from some of a file's, as by stacking experts."""

    converter: Any
    model: Any
    target: str
    inputs: list[tuple[str, Stored]]  # each with the converter's pattern that it matched

    def run(self, read: Callable[[Stored], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for pattern, stored in self.inputs:
            converter.add_tensor(self.target, stored.key, pattern, read(stored))
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


@dataclass(frozen=True)
class _Converted:
    recipe: _Recipe
    name: str
    meta: torch.Tensor

    def read(self, part: Part) -> Iterator[tuple[Region, torch.Tensor]]:
        if wanted := list(blocks(part)):
            whole = self.recipe.run(Stored.whole)[self.name]
            yield from ((block, whole[block]) for block in wanted)


def as_in_model(stored: Mapping[str, Stored], model: nn.Module) -> dict[str, StoredTensor]:
    """The file's tensors under the names and in the shapes that the model's code has today."""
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
    state, prefix = pretrained.state_dict(keep_vars=True), pretrained.base_model_prefix
    sources: dict[str, StoredTensor] = {}
    recipes: dict[str, _Recipe] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state:
            sources[key] = stored[key]
        elif pattern is None:
            sources[name] = stored[key]
        else:
            converter = next(row for row in converters if pattern in row.source_patterns)
            recipe = recipes.setdefault(name, _Recipe(converter, pretrained, name, []))
            recipe.inputs.append((pattern, stored[key]))
    for recipe in recipes.values():
        try:
            made = recipe.run(lambda stored: stored.meta)
        except Exception as error:
            keys = listed([stored.key for _, stored in recipe.inputs])
            raise RunError(
                f"Cannot make {recipe.target} from these tensors ({error}):{keys}\nNothing was loaded. Check "
                "that the files are complete, and that the model is built from their config."
            ) from error
        sources |= {name: _Converted(recipe, name, meta) for name, meta in made.items()}
    return sources
