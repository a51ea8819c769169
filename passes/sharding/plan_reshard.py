"""Plan the steps from one layout to another. Data shrinks first and grows last."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Literal, NamedTuple

from shardfx.compiler.ir.layout import DimSplit, Layout, Split, coarsenings, fuse
from shardfx.compiler.ir.mesh import MICROBATCH, Axes, Mesh


class ReshardStep(NamedTuple):
    kind: Literal["shard", "collect", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"]
    axes: Axes
    layout: Layout  # afterwards


@functools.lru_cache(maxsize=4096)
def plan_reshard(
    mesh: Mesh, source: Layout, target: Layout, scatter_early: bool = False
) -> tuple[ReshardStep, ...]:
    """Return the steps that turn the layout `source` into `target`.

    With `scatter_early`, a sum is scattered for each microbatch, so that only a shard accumulates.
    """
    assert set(target.partial_axes) <= set(source.partial_axes)
    steps = []
    while source != target:
        steps.append(_Difference(mesh, source, target).next_step(scatter_early))
        source = steps[-1].layout
    return tuple(steps)


class _Difference:
    """The splits and reductions by which a layout differs from the target."""

    def __init__(self, mesh: Mesh, source: Layout, target: Layout) -> None:
        self.mesh, self.source = mesh, source
        self.missing = [entry for entry in target.splits if entry not in source.splits]
        self.unreduced = [axis for axis in source.partial_axes if axis not in target.partial_axes]
        # Splits that a missing one refines are on the way already.
        self.bases = {entry: self._base(entry) for entry in self.missing}
        useful = {base for bases in self.bases.values() for base in bases}
        self.surplus = [
            entry for entry in source.splits if entry not in target.splits and entry not in useful
        ]

    def next_step(self, scatter_early: bool) -> ReshardStep:
        step = (
            self._shard()
            or (self._reduce_scatter() if scatter_early else None)
            or self._collect()
            or self._reduce_scatter()
            or self._all_reduce([axis for axis in self.unreduced if not self._is_wanted(axis)])
            or self._all_to_all()
            or self._all_gather()
            or self._all_reduce(self.unreduced)
        )
        assert step, f"no step from {self.source}"
        return step

    def _base(self, entry: DimSplit) -> list[DimSplit]:
        dim, split = entry
        options = ([(dim, coarse) for coarse in splits] for splits in coarsenings(split, self.mesh))
        return next((option for option in options if set(option) <= set(self.source.splits)), [])

    def _is_wanted(self, axis: str) -> bool:
        return any(axis in split.axes for _, split in self.missing)

    def _new_axes(self, entry: DimSplit) -> Axes:
        held = {axis for _, split in self.bases[entry] for axis in split.axes}
        return tuple(axis for axis in entry[1].axes if axis not in held)

    def _fits(self, entry: DimSplit, without: Iterable[DimSplit]) -> bool:
        others = set(self.source.splits).difference(without)
        return all(dim != entry[0] or split.fits_with(entry[1]) for dim, split in others)

    def _after(
        self, gone: Iterable[DimSplit] = (), new: Iterable[DimSplit] = (), reduced: Axes = ()
    ) -> Layout:
        gone = set(gone)
        splits = [entry for entry in self.source.splits if entry not in gone] + list(new)
        partial_axes = [axis for axis in self.source.partial_axes if axis not in reduced]
        return Layout.of(splits, partial_axes, self.source.reduction)

    def _shard(self) -> ReshardStep | None:
        for entry in self.missing:
            axes, base = self._new_axes(entry), self.bases[entry]
            if not set(axes) & set(self.source.axes) and self._fits(entry, base):
                return ReshardStep("shard", axes, self._after(base, [entry]))
        return None

    def _collect(self) -> ReshardStep | None:
        if MICROBATCH in self.unreduced:
            return ReshardStep("collect", (MICROBATCH,), self._after(reduced=(MICROBATCH,)))
        for dim, split in self.surplus:
            if MICROBATCH in split.axes and not self._is_wanted(MICROBATCH):
                return self._gather_minor_axis(dim, split)
        return None

    def _reduce_scatter(self) -> ReshardStep | None:
        over_ranks = set(self.unreduced) - {MICROBATCH}
        ready = [
            entry
            for entry in self.missing
            if over_ranks.issuperset(self._new_axes(entry)) and self._fits(entry, self.bases[entry])
        ]
        if not ready:
            return None
        run = ready[:1] if any(self.bases[entry] for entry in ready) else _leading_run(ready)
        axes = self.mesh.ordered(axis for entry in run for axis in self._new_axes(entry))
        return ReshardStep("reduce_scatter", axes, self._after(self.bases[run[0]], run, axes))

    def _all_reduce(self, axes: list[str]) -> ReshardStep | None:
        ordered = self.mesh.ordered(axes)
        return ReshardStep("all_reduce", ordered, self._after(reduced=ordered)) if axes else None

    def _all_to_all(self) -> ReshardStep | None:
        for old in self.surplus:
            for new in self.missing:
                if set(old[1].axes) != set(new[1].axes) or MICROBATCH in old[1].axes:
                    continue
                alone = self.source.of_dim(old[0]) == (old[1],)
                if self._fits(new, ()) or (old[0] == new[0] and alone):
                    return ReshardStep(
                        "all_to_all", self.mesh.ordered(old[1].axes), self._after([old], [new])
                    )
        return None

    def _all_gather(self) -> ReshardStep | None:
        over_ranks = [entry for entry in self.surplus if MICROBATCH not in entry[1].axes]
        if not over_ranks:
            return self._gather_minor_axis(*self.surplus[0]) if self.surplus else None
        dim, split = over_ranks[0]
        if any(self._serves(dim, coarse) for splits in coarsenings(split, self.mesh) for coarse in splits):
            return self._gather_minor_axis(dim, split)
        run = _leading_run(over_ranks)
        axes = self.mesh.ordered(axis for _, split in run for axis in split.axes)
        return ReshardStep("all_gather", axes, self._after(run))

    def _serves(self, dim: int, split: Split) -> bool:
        return any(
            dim == goal_dim
            and (split == goal or any(split in splits for splits in coarsenings(goal, self.mesh)))
            for goal_dim, goal in self.missing
        )

    def _gather_minor_axis(self, dim: int, split: Split) -> ReshardStep:
        layout = self._after([(dim, split)], [(dim, left) for left in split.without_minor_axis(self.mesh)])
        return ReshardStep(
            "collect" if split.axes[-1] == MICROBATCH else "all_gather", split.axes[-1:], layout
        )


def _leading_run(entries: list[DimSplit]) -> list[DimSplit]:
    """The longest start of `entries` that one collective can handle."""
    for count in range(len(entries), 1, -1):
        run = entries[:count]
        if run[0][0] == run[-1][0] and fuse(split for _, split in run):
            return run
    return entries[:1]
