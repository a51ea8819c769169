"""Completes the copies of sharded tensors that only one rank has made, such as the best weights so far.

Such a copy holds one shard, and the other ranks are about to change theirs. So the ranks compare their new
copies at each call, and a rank that has one of its own fetches the rest of it to its host memory.

A copy that all ranks made becomes one rank's own if the others free theirs. So its shard outlives the
script's last reference until the next call.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from shardfx.compiler.errors import RunError
from shardfx.runtime.cluster.consistency import ConsistencyCheck
from shardfx.runtime.model.lineage import Lineage
from shardfx.runtime.model.reads import gather_all
from shardfx.runtime.model.sharding import Grid, Sharding
from shardfx.runtime.model.tensor import ShardedTensor, wrap
from shardfx.runtime.model.versions import is_freed, shard_of

_COPYING_OPS = (torch.ops.aten.clone.default, torch.ops.aten._to_copy.default)


class LoneCopies:
    def __init__(self, grid: Grid, parameters: Mapping[str, ShardedTensor]) -> None:
        self._grid, self._parameters = grid, parameters
        self._kept: weakref.WeakKeyDictionary[Lineage, str] = weakref.WeakKeyDictionary()
        self._shared: dict[Lineage, tuple[Sharding, tuple[int, ...]]] = {}  # the copies from earlier calls

    def compare(self, check: ConsistencyCheck) -> None:
        """Make `check` gather the full values of any copy that the other ranks lack."""
        for lineage, name in list(self._kept.items()):
            if lineage.kept and lineage.kept[0] != lineage.digest:
                del self._kept[lineage]
                raise RunError(
                    f"Only rank {self._grid.world.rank} has this copy of the sharded tensor {name}, and it "
                    f"has changed its shard with {lineage.last_write}. Make and update the copy on every "
                    "rank, or start from copy.deepcopy(model), which gives one rank the full weights."
                )
        digest = hash(frozenset(map(_identity, self._unchanged())))
        check.require("", "", {"copies": str(digest)}, investigate=self._complete)
        check.afterwards.append(self._hold_shards)

    def _unchanged(self) -> list[Lineage]:
        """Return the script's copies that still have the values that they were made with."""
        return list(filter(_is_unchanged, [*self._grid.new_copies, *self._shared]))

    def _hold_shards(self) -> None:
        """Release the copies that the script has freed or changed, and hold the new ones."""
        copies = [*self._grid.new_copies.items(), *self._shared.items()]
        held = {lineage: layout for lineage, layout in copies if _is_unchanged(lineage) and not lineage.kept}
        for lineage in self._shared.keys() - held.keys():
            lineage.alias = None
        for lineage in held.keys() - self._shared.keys():
            shard = shard_of(lineage)
            lineage.alias = None if shard is None else shard.data
        self._shared = held
        self._grid.new_copies.clear()

    def _complete(self) -> None:
        with self._grid.world.consistency_check("comparing copies") as check:
            check.payload = sorted(set(map(_identity, self._unchanged())))
        by_rank = [set(payload) for payload in check.payloads]
        if (set(check.payload) - set.intersection(*by_rank)) & set(map(_identity, self._shared)):
            gc.collect()  # this rank's copy may be garbage that the other ranks have collected
        lost = [weakref.ref(lineage) for lineage in self._unchanged() if not self._is_safe(lineage, by_rank)]
        with self._grid.world.consistency_check("comparing copies"):  # in which the other ranks have served
            if lost:
                gc.collect()  # the other ranks may have had the same copy, as garbage
            for lineage in filter(None, (reference() for reference in lost)):
                raise RunError(
                    f"Only rank {self._grid.world.rank} copied {self._grid.new_copies.pop(lineage)[0].name}, "
                    "and the other ranks changed their shards before they could send them. Copy weights "
                    "after optimizer.step() and before the next forward call, or copy them on every rank."
                )

    def _is_safe(self, lineage: Lineage, by_rank: list[set[int]]) -> bool:
        """Gather a copy that other ranks lack. Return False if that fails for a new copy of a weight."""
        sharding, stride = self._shared.get(lineage) or self._grid.new_copies[lineage]
        shard = shard_of(lineage)
        if shard is None or all(_identity(lineage) in by_rank[holder] for holder in sharding.other_parts):
            return True
        tensor = wrap(sharding, shard, stride)
        tensor.lineage = lineage
        try:
            full = gather_all(f"keeping a copy on rank {self._grid.world.rank}", [tensor], on_host=True)
        except RunError:
            if self._grid.world.control.breaker.tripped:
                raise
            return lineage in self._shared or not self._copies_a_weight(lineage.recipe, sharding)
        lineage.kept, self._kept[lineage] = (lineage.digest, full[id(tensor)]), sharding.name
        return True

    def _copies_a_weight(self, recipe: Any, sharding: Sharding) -> bool:
        """Whether `recipe` only clones or casts a parameter. Other results are likely only logged."""
        is_of_weight = recipe.source() is self._parameters[sharding.name].lineage.root
        return is_of_weight and all(op in _COPYING_OPS for op, _, _ in recipe.ops)


def _is_unchanged(lineage: Lineage) -> bool:
    return lineage.recipe.digest == lineage.digest and not is_freed(lineage)


def _identity(lineage: Lineage) -> int:
    return hash((lineage.home[0].number, lineage.digest))
