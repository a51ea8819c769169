"""Decides which tensor in the files fills which tensor of a model, whatever wraps the model or its layers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from torch import nn

from shardfx.runtime.checkpoint.parts import Entry
from shardfx.runtime.checkpoint.pretrained import adapters
from shardfx.runtime.checkpoint.pretrained.files import Stored, StoredTensor
from shardfx.runtime.checkpoint.pretrained.libraries import is_from_transformers
from shardfx.runtime.checkpoint.pretrained.transformers_names import as_in_model

# What torch.compile, activation checkpointing and PEFT insert into the name of a tensor that they wrap.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|base_layer|original_module|token_adapter"
    r"|modules_to_save\.[^.]+)\."
)


@dataclass(frozen=True)
class Match:
    """How the tensors in the files correspond to a model's. All names are in the files' convention."""

    sources: dict[str, dict[str, StoredTensor]]  # by entry name: its tensors in the files, several if tied
    missing: list[Entry]  # the entries that such files should fill, and these do not
    unused: dict[str, StoredTensor]
    modules: dict[str, nn.Module]

    def source(self, entry: Entry) -> StoredTensor:
        return next(iter(self.sources[entry.name].values()))


def match_model(stored: Mapping[str, Stored], model: nn.Module, entries: Sequence[Entry]) -> Match:
    """Match a model's weights, saved either with the wrappers that the model has now or without them."""
    own_keys = {key: key for entry in entries for key in entry.keys}
    # The state dict of a module around a transformers model is not in that model's published layout.
    is_state_dict = stored.keys() == own_keys.keys() and not is_from_transformers(model)
    tensors = stored if is_state_dict else as_in_model(stored, model, unwrapped)
    modules = dict(model.named_modules(remove_duplicate=False))
    exact = _match(tensors, own_keys, entries, modules)
    if not exact.missing:
        return exact
    prefixes, adapter_names = adapters.base_model_prefixes(model), adapters.adapter_names(model, entries)

    def published(name: str) -> str:
        prefix = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        return unwrapped(prefixes.get(prefix, "") + name.removeprefix(prefix))

    # PEFT's trainable copy of a module starts from the base model's values.
    base = [entry for entry in entries if entry.name not in adapter_names or adapters.is_copy(entry.name)]
    names = {key: published(key) for entry in base for key in entry.keys}
    counts = Counter(map(unwrapped, tensors))
    tensors = {
        unwrapped(key) if counts[unwrapped(key)] == 1 else key: tensor for key, tensor in tensors.items()
    }
    inner_modules = {published(f"{path}.").rstrip("."): module for path, module in modules.items()}
    inner = _match(tensors, names, base, inner_modules)
    return min(inner, exact, key=lambda match: (len(match.unused), len(match.missing)))


def match_adapter(stored: Mapping[str, Stored], model: nn.Module, entries: Sequence[Entry]) -> Match:
    """Match the file that PEFT saves for an adapter to the model's active adapter."""
    saved_names = adapters.saved_names(model, entries)
    # The file may also have weights of the base model, such as resized embeddings.
    names = {key: saved_names.get(entry.name, key) for entry in entries for key in entry.keys}
    match = _match(stored, names, entries, {})
    return replace(match, missing=[entry for entry in match.missing if entry.name in saved_names])


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _match(
    tensors: Mapping[str, StoredTensor],
    names: Mapping[str, str],
    entries: Sequence[Entry],
    modules: dict[str, nn.Module],
) -> Match:
    """Match the tensors to the entries. `names` maps each state-dict key to its name in the files."""
    wanted = set(names.values())
    renamed = {name: tensors[key] for key, name in match_prefix(tensors, wanted).items()}
    sources = {
        entry.name: {names[key]: renamed[names[key]] for key in entry.keys if names[key] in renamed}
        for entry in entries
    }
    return Match(
        {name: by_key for name, by_key in sources.items() if by_key},
        [entry for entry in entries if not sources[entry.name]],
        {name: tensor for name, tensor in renamed.items() if name not in wanted},
        modules,
    )


def match_prefix(given: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """Rename the given names by adding or removing the one prefix that makes the most of them match.

    A base model's weights lack the prefix under which a model with a head holds it, and the reverse.
    """
    spare, needed = set(given) - set(wanted), set(wanted) - set(given)
    votes = Counter(("", prefix) for name in needed for prefix, rest in _splits(name) if rest in spare)
    votes.update((prefix, "") for name in spare for prefix, rest in _splits(name) if rest in needed)
    best = votes.most_common(2)
    # Two prefixes may fit equally well, as for a student and a teacher of one design.
    is_clear = len(best) == 1 or (len(best) == 2 and best[0][1] > best[1][1])
    old, new = best[0][0] if is_clear else ("", "")
    moved = {name: new + name.removeprefix(old) for name in spare if name.startswith(old)}
    return {name: moved[name] if name in moved and moved[name] not in given else name for name in given}


def _splits(name: str) -> list[tuple[str, str]]:
    return [(name[: dot + 1], name[dot + 1 :]) for dot, letter in enumerate(name) if letter == "."]


def is_other_head(name: str, modules: Mapping[str, nn.Module]) -> bool:
    """Return whether an unused tensor belongs to a top-level module that the model lacks, such as a head.

    Dropping any other tensor, such as a bias or a further layer, changes what the model's own layers compute.
    """
    ancestors = ["", *(prefix.rstrip(".") for prefix, _ in _splits(name))]
    depth = max((index for index, path in enumerate(ancestors) if path in modules), default=None)
    if depth is None or depth == len(ancestors) - 1 or name.split(".")[depth].isdigit():
        return False
    return depth == 0 or is_from_transformers(modules[ancestors[depth]])


def is_obsolete(name: str, modules: Mapping[str, nn.Module], ignored_patterns: Iterable[str]) -> bool:
    """Return whether the model computes an unused tensor by itself, or declares that it is not needed."""
    path, _, leaf = name.rpartition(".")
    is_computed = path in modules and leaf in dict(modules[path].named_buffers(recurse=False))
    return is_computed or any(re.search(pattern, name) for pattern in ignored_patterns)


def probable_renames(match: Match, unused: Iterable[str]) -> list[tuple[str, str]]:
    """Pair unused tensors with missing ones that have the same shape and are probably the same weight."""
    missing_by_shape: dict[tuple[int, ...], list[str]] = {}
    for entry in match.missing:
        missing_by_shape.setdefault(entry.part.shape, []).append(entry.keys[0])
    pairs = []
    for name in unused:
        candidates = missing_by_shape.get(tuple(match.unused[name].meta.shape), [])
        alike = (key for key in candidates if _is_wrapped_in(name, key) or _is_wrapped_in(key, name))
        # A new head may by chance have the shape of an old one.
        fallback = candidates[0] if candidates and not is_other_head(name, match.modules) else None
        if key := next(alike, fallback):
            pairs.append((name, key))
    return pairs


def _is_wrapped_in(inner: str, outer: str) -> bool:
    """Return whether `outer` is the dotted name `inner` with components inserted."""
    components = iter(outer.split("."))
    return all(component in components for component in inner.split("."))
