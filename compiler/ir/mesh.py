"""Named axes over ranks. This module does not import torch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

Axes = tuple[str, ...]
Coordinates = Mapping[str, int]

# The microbatch index is one more mesh axis, whose members run one after another. No spec can use this name.
MICROBATCH = "~microbatch"
# So is the half of the work, where one half computes while the other communicates.
HALF = "~half"


@dataclass(frozen=True)
class Mesh:
    """Axes with their sizes. The last axis varies fastest over ranks."""

    axes: Axes
    sizes: tuple[int, ...]

    @property
    def world_size(self) -> int:
        return math.prod(self.sizes)

    def size(self, *axes: str) -> int:
        """The number of ranks in a group over `axes`."""
        return math.prod(self.sizes[self.axes.index(axis)] for axis in axes)

    def ordered(self, axes: Iterable[str]) -> Axes:
        """`axes` in the mesh's order."""
        return tuple(sorted(set(axes), key=self.axes.index))

    def coordinates(self, rank: int) -> dict[str, int]:
        indices = {}
        for axis, size in zip(reversed(self.axes), reversed(self.sizes), strict=True):
            rank, indices[axis] = divmod(rank, size)
        return {axis: indices[axis] for axis in self.axes}

    def index(self, axes: Axes, at: Coordinates) -> int:
        """The place of `at` in its group over `axes`, the first axis being major."""
        index = 0
        for axis in axes:
            index = index * self.size(axis) + at[axis]
        return index

    def rank(self, at: Coordinates) -> int:
        return self.index(self.axes, at)

    def members(self, axes: Axes, at: Coordinates) -> list[dict[str, int]]:
        """The coordinates that differ from `at` only along `axes`, the first axis being major."""
        steps = itertools.product(*(range(self.size(axis)) for axis in axes))
        return [{**at, **dict(zip(axes, step, strict=True))} for step in steps]

    def group(self, axes: Axes, rank: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, ascending."""
        return _group(self, self.ordered(axes), rank)

    def with_axis(self, axis: str, size: int) -> Mesh:
        """This mesh under one more, major, axis. Ranks keep their numbers at its coordinate 0."""
        return Mesh((axis, *self.axes), (size, *self.sizes))

    def __str__(self) -> str:
        return " ".join(f"{axis}={size}" for axis, size in zip(self.axes, self.sizes, strict=True))


@functools.lru_cache(maxsize=64)
def _group(mesh: Mesh, axes: Axes, rank: int) -> tuple[int, ...]:
    at, ranks = mesh.coordinates(rank), [rank]
    for axis in axes:
        stride = mesh.size(*mesh.axes[mesh.axes.index(axis) + 1 :])
        ranks = [base + (step - at[axis]) * stride for base in ranks for step in range(mesh.size(axis))]
    return tuple(ranks)
