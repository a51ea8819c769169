"""How a tensor is sharded over a mesh.

A dim is a product of factors, and some factors are split over mesh axes. `[batch, seq]` viewed as
`[batch * seq]` with both split is `(4 on dp) x (12 on cp)`, and a fused qkv dim is `3 x (12 on tp) x 64`.
A layout lists only the split factors, each with its stride inside its dim; the rest are replicated.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

from shardfx.compiler.ir.mesh import Axes, Coordinates, Mesh
from shardfx.compiler.ir.sizes import Size, fixed, gcd, hint

Shape = tuple[int, ...]
# "first" gives every rank the first one's value. Only collectives have it, and no layout does.
Reduction = Literal["sum", "max", "min", "logsumexp", "first"]


@dataclass(frozen=True)
class Split:
    """One factor of a dim, sharded in consecutive runs over `axes`.

    Index `i` of the dim has the digit `i // stride % size`. The first rank of the group holds the first
    `shard_sizes[0]` digits, the next one the following `shard_sizes[1]`, and so on. Sizes may differ or be 0.
    One that varies from call to call is never 0.
    Make splits with `normalize_splits`: two results are equal exactly when each rank gets the same indices.
    """

    axes: Axes
    shard_sizes: tuple[int, ...]
    stride: int
    size: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", sum(self.shard_sizes))

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """Leave out the cached hash, which holds only in this process."""
        return Split, (self.axes, self.shard_sizes, self.stride)

    @functools.cached_property
    def _hash(self) -> int:
        """Cached, because there may be a shard size for each of a million ranks."""
        return hash((self.axes, self.shard_sizes, self.stride))

    @functools.cached_property
    def extent(self) -> int:
        """The stride of the next factor up."""
        return self.size * self.stride

    @functools.cached_property
    def largest_shard(self) -> int:
        """In the call being compiled."""
        return int(max(map(hint, self.shard_sizes)))

    def restrided(self, stride: int) -> Split:
        return self if stride == self.stride else _restrided(self, stride)

    def fits_with(self, other: Split) -> bool:
        """Whether both can be factors of one dim."""
        return self.stride % other.extent == 0 or other.stride % self.extent == 0

    def shard_size(self, mesh: Mesh, at: Coordinates) -> int:
        return self.shard_sizes[mesh.index(self.axes, at)]

    def span(self, mesh: Mesh, at: Coordinates) -> tuple[int, int]:
        """The digits held at `at`, as (start, stop)."""
        index = mesh.index(self.axes, at)
        return self._starts[index], self._starts[index + 1]

    @functools.cached_property
    def _starts(self) -> tuple[int, ...]:
        return tuple(itertools.accumulate(self.shard_sizes, initial=0))

    def shard_sizes_at(self, mesh: Mesh, axis: str, index: int) -> list[tuple[int, ...]]:
        """Return the shard sizes of the ranks at `index` along one of `axes`."""
        minor = mesh.size(*self.axes[self.axes.index(axis) + 1 :])
        starts = range(index * minor, len(self.shard_sizes), minor * mesh.size(axis))
        return [self.shard_sizes[start : start + minor] for start in starts]

    def without_minor_axis(self, mesh: Mesh) -> tuple[Split, ...]:
        """Return the splits that remain after an all-gather over the last of `axes`."""
        count = mesh.size(self.axes[-1])
        merged = [
            sum(self.shard_sizes[start : start + count]) for start in range(0, len(self.shard_sizes), count)
        ]
        return normalize_splits(mesh, self.axes[:-1], merged, self.stride)


DimSplit = tuple[int, Split]  # a dim of a tensor, and one of its split factors


def axes_of(splits: Iterable[Split]) -> Axes:
    return tuple(axis for split in splits for axis in split.axes)


@functools.lru_cache(maxsize=1024)
def _restrided(split: Split, stride: int) -> Split:
    return Split(split.axes, split.shard_sizes, stride)


def chunk_sizes(size: int, counts: Iterable[int]) -> tuple[int, ...]:
    """The pieces of `size` under `torch.chunk`, applied once for each of `counts`."""
    shard_sizes = [size]
    for count in counts:
        shard_sizes = [piece for shard_size in shard_sizes for piece in _chunks(shard_size, count)]
    return tuple(shard_sizes)


def _chunks(size: int, count: int) -> Sequence[int]:
    if isinstance(size, Size):
        # Whether the last of `torch.chunk`'s pieces is empty would change back and forth as the size grows.
        return even_sizes(size, count)
    step = -(-size // count)
    return [max(0, min(step, size - index * step)) for index in range(count)]


def even_sizes(size: int, count: int) -> tuple[int, ...]:
    """Pieces of `size` that differ by at most 1: those of `torch.tensor_split`, unless the size varies."""
    if isinstance(size, Size):
        if size >= count:
            ends = ((size * index + count - 1) // count for index in range(count + 1))
            return tuple(stop - start for start, stop in itertools.pairwise(ends))
        size = fixed(size)
    return tuple(size // count + (index < size % count) for index in range(count))


def normalize_splits(
    mesh: Mesh, axes: Axes, shard_sizes: Sequence[int], stride: int = 1
) -> tuple[Split, ...]:
    """Normalize per-rank shard sizes into `Split`s, outermost first.

    Axes of size 1 are dropped, a divisor common to all sizes moves into the stride, and axes that split
    independently of each other become separate factors.
    """
    axes = tuple(axis for axis in axes if mesh.size(axis) > 1)
    grain = gcd(*shard_sizes)
    if not axes or grain == 0:
        return ()
    shard_sizes, stride = tuple(shard_size // grain for shard_size in shard_sizes), stride * grain
    for cut in range(1, len(axes)):
        minor = shard_sizes[: mesh.size(*axes[cut:])]
        if shard_sizes == minor * mesh.size(*axes[:cut]):
            even = (1,) * mesh.size(*axes[:cut])
            return normalize_splits(mesh, axes[:cut], even, stride * sum(minor)) + normalize_splits(
                mesh, axes[cut:], minor, stride
            )
    return (Split(axes, shard_sizes, stride),)


@functools.lru_cache(maxsize=1024)
def chunk(mesh: Mesh, axes: Axes, size: int) -> tuple[Split, ...]:
    """The splits of a dim that `torch.chunk` cuts once for each axis."""
    return normalize_splits(mesh, axes, chunk_sizes(size, map(mesh.size, axes)))


@dataclass(frozen=True)
class Layout:
    """The split factors of each dim, and the axes over which a reduction is still to be done."""

    splits: tuple[tuple[int, Split], ...] = ()  # (dim, split), by dim and then major first
    partial_axes: Axes = ()
    reduction: Reduction = "sum"

    @staticmethod
    def of(
        splits: Iterable[tuple[int, Split]], partial_axes: Iterable[str] = (), reduction: Reduction = "sum"
    ) -> Layout:
        ordered = sorted(splits, key=lambda entry: (entry[0], -entry[1].extent, entry[1].size, entry[1].axes))
        axes = tuple(sorted(partial_axes))
        return Layout(tuple(ordered), axes, reduction if axes else "sum")

    @staticmethod
    def along(dim: int, splits: Iterable[Split]) -> Layout:
        """The layout in which only `dim` is split."""
        return Layout.of((dim, split) for split in splits)

    @staticmethod
    def chunked(mesh: Mesh, dims: Sequence[Axes], shape: Shape) -> Layout:
        """The layout that a spec writes as one entry a dim."""
        return Layout.of(
            (dim, split) for dim, axes in enumerate(dims) for split in chunk(mesh, axes, shape[dim])
        )

    @property
    def split_axes(self) -> Axes:
        return tuple(axis for _, split in self.splits for axis in split.axes)

    @property
    def axes(self) -> Axes:
        """Every axis along which ranks hold different values."""
        return self.split_axes + self.partial_axes

    def of_dim(self, dim: int) -> tuple[Split, ...]:
        return tuple(split for at, split in self.splits if at == dim)

    def local_shape(self, shape: Shape, mesh: Mesh, at: Coordinates) -> Shape:
        sizes = list(shape)
        for dim, split in self.splits:
            sizes[dim] = sizes[dim] // split.size * split.shard_size(mesh, at)
        return tuple(sizes)

    def largest_shape(self, shape: Shape) -> Shape:
        """The shape of the largest shard, in the call being compiled."""
        sizes = list(map(hint, shape))
        for dim, split in self.splits:
            sizes[dim] = sizes[dim] // hint(split.size) * split.largest_shard
        return tuple(sizes)

    def largest_numel(self, shape: Shape) -> int:
        return math.prod(self.largest_shape(shape))

    def ranges(self, dim: int, size: int, mesh: Mesh, at: Coordinates) -> list[tuple[int, int]]:
        """The runs of indices of `dim` that are held at `at`, ascending, as (start, stop)."""
        runs = [(0, size)]
        for split in self.of_dim(dim):
            start, stop = split.span(mesh, at)
            step = split.extent
            bases = (low + turn * step for low, high in runs for turn in range((high - low) // step))
            runs = [(base + start * split.stride, base + stop * split.stride) for base in bases]
        return [(low, high) for low, high in runs if low < high]

    def text(self, shape: Shape) -> str:
        """As in a spec where one could say it, like `(dp, _)`, else with factors: `(_, 3*12@tp*64)`."""
        dims = ", ".join(_dim_text(self.of_dim(dim), size) for dim, size in enumerate(shape))
        return f"({dims})" + (
            f" {self.reduction} over {', '.join(self.partial_axes)}" if self.partial_axes else ""
        )


REPLICATED = Layout()


def _dim_text(splits: tuple[Split, ...], size: int) -> str:
    def names(axes: Axes) -> str:
        return axes[0] if len(axes) == 1 else f"({', '.join(axes)})"

    if not splits:
        return "_"
    factors, above, plain = [], size, True
    for split in splits:
        if above != split.extent:
            factors.append(str(above // split.extent))
            plain = False
        most = max(map(hint, split.shard_sizes)) * hint(split.stride)
        plain &= most == -(-hint(above) // len(split.shard_sizes)) or len(split.axes) > 1
        factors.append(f"{split.size}@{names(split.axes)}")
        above = split.stride
    if plain:
        return names(tuple(axis for split in splits for axis in split.axes))
    return "*".join(factors + ([str(above)] if above != 1 else []))


def coarsenings(split: Split, mesh: Mesh) -> Iterator[tuple[Split, ...]]:
    """Yield the splits that remain of an uneven split as its minor axes are gathered, one by one."""
    major: tuple[Split, ...] = ()
    while len(split.axes) > 1:
        coarse = split.without_minor_axis(mesh)
        yield major + coarse
        major, split = major + coarse[:-1], coarse[-1]


def coarsened_to(split: Split, axes: Set[str], mesh: Mesh) -> tuple[Split, ...]:
    """Return what remains of `split` when minor axes are gathered until it uses only `axes`."""
    options = ((split,), *coarsenings(split, mesh))
    return next((splits for splits in options if axes >= set(axes_of(splits))), ())


def fuse(splits: Iterable[Split]) -> Split | None:
    """Neighbouring factors, major first, as one split over all their axes, if they make one."""
    *majors, fused = splits
    for major in reversed(majors):
        if major.stride != fused.extent or set(major.shard_sizes) != {1}:
            return None
        fused = Split(major.axes + fused.axes, fused.shard_sizes * major.size, fused.stride)
    return fused
