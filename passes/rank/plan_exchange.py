"""Work out which elements of one rank's tensor belong to which member of its group."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from shardfx.compiler.ir.collectives import Collective, Runs, SplitSizes
from shardfx.compiler.ir.layout import Layout, Shape, Split, fuse
from shardfx.compiler.ir.mesh import Axes, Coordinates, Mesh


class Division(NamedTuple):
    """A dim of a local tensor, seen as (outer, middle, inner), with the run of `middle` of each member."""

    dim: int
    outer: int
    middle: int
    inner: int
    runs: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class GroupView:
    """One rank, at one microbatch, and its group over `axes`."""

    mesh: Mesh
    coordinates: Coordinates
    axes: Axes

    def divide(self, shape: Shape, coarse: Layout, fine: Layout) -> Division:
        """How the splits that `fine` adds divide this rank's shard under `coarse`."""
        added = [entry for entry in fine.splits if entry not in coarse.splits]
        dim, split = added[0][0], fuse(split for _, split in added)
        assert split, "one step splits one factor"
        beside = [other for other in coarse.of_dim(dim) if not set(other.axes) & set(split.axes)]
        return self._divide(dim, shape[dim], split, beside)

    def _divide(self, dim: int, size: int, split: Split, beside: Iterable[Split]) -> Division:
        outer, inner = size // split.extent, split.stride
        for other in beside:
            if other.stride >= split.extent:
                outer = outer // other.size * other.shard_size(self.mesh, self.coordinates)
            else:
                inner = inner // other.size * other.shard_size(self.mesh, self.coordinates)
        middle, runs = _runs(split, self.mesh, tuple(self.coordinates.items()), self.axes)
        return Division(dim, outer, middle, inner, runs)

    def split_sizes(
        self, collective: Collective, shape: Shape, source: Layout, target: Layout
    ) -> tuple[SplitSizes | None, SplitSizes | None]:
        """What to send and where to put what arrives, in a collective from `source` to `target`."""
        kind = collective.kind
        if collective.shift:
            send = self._all_to_one(collective.shift, shape, source)
            return send, self._all_to_one(-collective.shift, shape, target)
        if kind == "all_gather":
            return None, self._pieces(shape, target, self.divide(shape, target, source))
        if kind == "reduce_scatter":
            return self._pieces(shape, source, self.divide(shape, source, target)), None
        if kind == "all_to_all":
            return self._all_to_all(shape, source, target), self._all_to_all(shape, target, source)
        return None, None

    def _all_to_one(self, shift: int, shape: Shape, layout: Layout) -> SplitSizes:
        """Return split sizes that assign all of this rank's shard to the member `shift` places after it."""
        count = self.mesh.size(*self.axes)
        numel = math.prod(layout.local_shape(shape, self.mesh, self.coordinates))
        peer = (self.mesh.index(self.axes, self.coordinates) + shift) % count
        return SplitSizes(
            (1, numel, 1), tuple(((0, numel if member == peer else 0),) for member in range(count))
        )

    def _all_to_all(self, shape: Shape, mine: Layout, theirs: Layout) -> SplitSizes:
        """This rank's shard under `mine`, cut by what each member holds under `theirs`."""
        ((dim, split),) = (entry for entry in theirs.splits if entry not in mine.splits)
        if all(split.fits_with(other) for other in mine.of_dim(dim)):
            return self._pieces(shape, mine, self._divide(dim, shape[dim], split, mine.of_dim(dim)))
        held = mine.ranges(dim, shape[dim], self.mesh, self.coordinates)
        members = self.mesh.members(self.axes, self.coordinates)
        runs = tuple(_overlap(held, theirs.ranges(dim, shape[dim], self.mesh, member)) for member in members)
        local = mine.local_shape(shape, self.mesh, self.coordinates)
        return SplitSizes((math.prod(local[:dim]), local[dim], math.prod(local[dim + 1 :])), runs)

    def _pieces(self, shape: Shape, layout: Layout, division: Division) -> SplitSizes:
        local = layout.local_shape(shape, self.mesh, self.coordinates)
        dim, outer, middle, inner, runs = division
        view = (math.prod(local[:dim]) * outer, middle, inner * math.prod(local[dim + 1 :]))
        return SplitSizes(view, tuple(zip(runs)))


def _overlap(held: list[tuple[int, int]], wanted: list[tuple[int, int]]) -> Runs:
    """The indices in both, counted along `held`."""
    runs, offset = [], 0
    for low, high in held:
        for start, stop in wanted:
            if max(low, start) < min(high, stop):
                runs.append((offset + max(low, start) - low, offset + min(high, stop) - low))
        offset += high - low
    return tuple(runs)


# Each takes time in proportion to the group, and most tensors are split alike.
@functools.lru_cache(maxsize=32)
def _runs(split: Split, mesh: Mesh, coordinates: tuple[tuple[str, int], ...], axes: Axes) -> tuple[int, Runs]:
    """The digits that a group holds between them, and each member's run of those."""
    spans = [split.span(mesh, member) for member in mesh.members(axes, dict(coordinates))]
    first, last = min(start for start, _ in spans), max(stop for _, stop in spans)
    return last - first, tuple((start - first, stop - first) for start, stop in spans)
