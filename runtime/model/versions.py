"""Finds, on another rank, the shard that belongs to a tensor which one rank reads alone.

Ranks that ran the same ops have tensors with the same lineage, so its digest names the values. That holds for
parameters, gradients, optimizer state and copies alike. A tensor that only the reader has computed, such as
`weight.half()`, is described as elementwise ops on one that all ranks have.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.ir.dtypes import dtype_text
from shardfx.compiler.torch_private import OpOverload
from shardfx.runtime.cluster.lone_reads import LoneReads
from shardfx.runtime.model.lineage import Lineage

_MAX_OPS = 8
_PLACEMENT_OPTIONS = ("device", "layout", "memory_format", "pin_memory", "non_blocking")
_SCALARS = (bool, int, float, str, type(None), torch.dtype)

Op = tuple[OpOverload, Sequence[Any], Mapping[str, Any]]


class _Recipe(NamedTuple):
    """How a tensor was computed from one other. It holds while neither has been written to."""

    source: weakref.ref[Lineage]
    source_state: tuple[int, int]  # its digest and its count of writes
    ops: tuple[Op, ...]
    digest: int


class Versions:
    """The live tensors that have one parameter's sharding."""

    def __init__(self, reads: LoneReads) -> None:
        self.number = reads.add_source(self)
        self._lineages: dict[weakref.ref[Lineage], None] = {}  # a weak set that keeps its order

    def add(self, lineage: Lineage, shard: Tensor) -> None:
        lineage.home = self, weakref.ref(shard)
        self._lineages[weakref.ref(lineage, self._lineages.pop)] = None

    def describe(self, lineage: Lineage, ops: Sequence[Op] = ()) -> list[Any]:
        """Return the JSON-like argument with which `find` gives the same tensor on another rank."""
        if (shard := shard_of(lineage)) is None:
            return []
        # Tensors that shardfx has just filled, as from a checkpoint, share a digest. Their order tells.
        twins = self._shards_with(lineage.digest, str(shard.dtype))
        position = next(index for index, twin in enumerate(twins) if twin is shard)
        encoded = [
            [str(op), list(map(_encode, args)), {key: _encode(value) for key, value in options.items()}]
            for op, args, options in ops
        ]
        return [lineage.digest, str(shard.dtype), position, len(twins), _are_equal(twins), encoded]

    def find(self, description: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]] | None:
        if not description:
            return None
        digest, dtype, position, count, are_equal, ops = description
        twins = self._shards_with(digest, dtype)
        if len(twins) != count:
            if not (twins and are_equal and _are_equal(twins)):
                return None
            position = 0
        return twins[position], functools.partial(functools.reduce, _apply, ops)

    def _shards_with(self, digest: int, dtype: str) -> list[Tensor]:
        lineages = (reference() for reference in list(self._lineages))
        shards = (shard_of(lineage) for lineage in lineages if lineage and lineage.digest == digest)
        return [shard for shard in shards if type(shard) is Tensor and str(shard.dtype) == dtype]


def record_recipe(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
    """Remember that the elementwise `op` has computed `result`, if its only tensor operand is the first."""
    lineage: Lineage = result.lineage
    options = {key: value for key, value in kwargs.items() if key not in _PLACEMENT_OPTIONS}
    if all(type(value) in _SCALARS for value in (*args[1:], *options.values())):
        source, last = args[0].lineage.root, (op, args[1:], options)
        earlier = _recipe_of(source) or _Recipe(weakref.ref(source), (source.digest, source.writes), (), 0)
        if len(earlier.ops) < _MAX_OPS:
            lineage.recipe = _Recipe(
                earlier.source, earlier.source_state, (*earlier.ops, last), lineage.digest
            )
            result.sharding.grid.new_copies[lineage] = result.sharding, result.stride()


def kept_values(lineage: Lineage) -> Tensor | None:
    """Return the full values if this rank has kept them, or can recompute them from a kept tensor."""
    if lineage.kept and lineage.kept[0] == lineage.digest:
        return lineage.kept[1]
    if (recipe := _recipe_of(lineage)) and (source := recipe.source()):
        values = kept_values(source)
        for op, args, options in recipe.ops if values is not None else ():
            values = op(values, *args, **options)
        return values
    return None


def ways_to_find(lineage: Lineage) -> list[tuple[int, Any]]:
    """Return the `choices` of a `Wanted` tensor: the tensor itself, and then its recipe."""
    ways: list[tuple[Any, Sequence[Op]]] = [(lineage, ())]
    if recipe := _recipe_of(lineage):
        ways.append((recipe.source(), recipe.ops))
    return [(way.home[0].number, way.home[0].describe(way, ops)) for way, ops in ways if way.home]


def _recipe_of(lineage: Lineage) -> _Recipe | None:
    recipe: _Recipe | None = lineage.recipe
    if recipe is None or recipe.digest != lineage.digest:
        return None
    source = recipe.source()
    return recipe if source is not None and (source.digest, source.writes) == recipe.source_state else None


def shard_of(lineage: Lineage) -> Tensor | None:
    if lineage.alias is not None:
        return lineage.alias
    return lineage.home[1]() if lineage.home else None


def is_freed(lineage: Lineage) -> bool:
    """Return whether the script has dropped every tensor with this lineage."""
    return lineage.home[1]() is None


def _are_equal(shards: Sequence[Tensor]) -> bool:
    return all(torch.equal(shards[0], shard.to(shards[0].device)) for shard in shards[1:])


def _encode(value: Any) -> Any:
    return {"dtype": dtype_text(value)} if isinstance(value, torch.dtype) else value


def _decode(value: Any) -> Any:
    return getattr(torch, value["dtype"]) if isinstance(value, dict) else value


def _apply(shard: Tensor, encoded: Sequence[Any]) -> Tensor:
    name, args, options = encoded
    op: Callable[..., Tensor] = operator.attrgetter(name)(torch.ops)
    return op(shard, *map(_decode, args), **{key: _decode(value) for key, value in options.items()})
