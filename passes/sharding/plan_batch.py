"""Decide how one call's inputs are split over ranks and microbatches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from shardfx.compiler.ir.layout import REPLICATED, Layout, Shape, chunk_sizes, even_sizes, normalize_splits
from shardfx.compiler.ir.mesh import MICROBATCH, Axes, Mesh
from shardfx.compiler.ir.sizes import fixed, same
from shardfx.compiler.spec import Microbatches


@dataclass(frozen=True)
class Batch:
    dims: Mapping[str, tuple[Axes, ...]]  # by input name, for those that are split
    # In the global view with `local_inputs`: how many samples each data shard passes of these inputs.
    rows: Mapping[str, tuple[int, ...]]
    batched: tuple[str, ...] = ()  # the inputs that are cut into microbatches
    microbatches: int = 1
    # With `exact=false`: the rows of each microbatch. The graph then has a copy of the model for each.
    pieces: tuple[int, ...] = ()
    batch_dims: Mapping[str, int] = field(default_factory=dict)  # for inputs whose batch is not dim 0
    # In the per-rank view: the data axes. The graph is one data shard's, so they split no activation.
    manual_axes: Axes = ()

    @property
    def exact(self) -> bool:
        return not self.pieces

    def dim(self, name: str) -> int:
        return self.batch_dims.get(name, 0)

    def within_shard(self, dims: Sequence[Axes]) -> tuple[Axes, ...]:
        return tuple(tuple(axis for axis in axes if axis not in self.manual_axes) for axes in dims)

    def held(self, name: str, mesh: Mesh) -> Layout:
        """The layout in which the caller passes an input."""
        if name not in self.rows:
            return REPLICATED
        dim = self.dim(name)
        return Layout.along(dim, normalize_splits(mesh, self.dims[name][dim], self.rows[name]))

    def wished(self, name: str, shape: Shape, mesh: Mesh) -> Layout:
        """The layout to compute with, in which each rank's rows are divided among the microbatches."""
        if not shape:
            return REPLICATED
        dims, dim = list(self.dims.get(name, ((),) * len(shape))), self.dim(name)
        axes, shard_sizes, dims[dim] = dims[dim], self.row_counts(name, shape[dim], mesh), ()
        if self.exact and name in self.batched:
            axes = (*axes, MICROBATCH)
            shard_sizes = tuple(
                rows for shard_size in shard_sizes for rows in even_sizes(shard_size, self.microbatches)
            )
        rows = [(dim, split) for split in normalize_splits(mesh, axes, shard_sizes)]
        return Layout.of([*rows, *Layout.chunked(mesh, dims, shape).splits])

    def row_counts(self, name: str, size: int, mesh: Mesh) -> tuple[int, ...]:
        if name in self.rows and sum(self.rows[name]) == size:
            return self.rows[name]
        return chunk_sizes(size, map(mesh.size, self.dims[name][self.dim(name)] if name in self.dims else ()))


def batch_dim(dims: Sequence[Axes], data_axes: Axes) -> int | None:
    """The dim of an input that its statement splits over data axes, if there is one."""
    return next((dim for dim, axes in enumerate(dims) if not set(data_axes).isdisjoint(axes)), None)


def plan_batch(
    mesh: Mesh,
    option: Microbatches,
    shapes: Mapping[str, Shape],
    dims: Mapping[str, tuple[Axes, ...]],
    rows: Mapping[str, tuple[int, ...]],
    data_axes: Axes,
    per_rank: bool = False,
) -> Batch:
    """Microbatches are cut from the first input that the spec splits, and from all with as many samples."""
    named = {name: dim for name in dims if (dim := batch_dim(dims[name], data_axes)) is not None}
    # With `exact=false` the cut decides the numbers, so it must not depend on the other statements.
    batch = Batch({}, {}, batch_dims=named if option.exact or rows else {})
    if per_rank:
        batch = replace(batch, manual_axes=tuple(axis for axis in data_axes if mesh.size(axis) > 1))
    dims = {name: batch.within_shard(entries) for name, entries in dims.items() if entries}
    # With sizes that vary, the counts must add up to the batch size as expressions too.
    rows = {name: _adding_up(counts, shapes[name][batch.dim(name)]) for name, counts in rows.items()}
    for name in rows:
        entries = enumerate(dims.get(name, ((),) * len(shapes[name])))
        dims[name] = tuple(
            data_axes if dim == batch.dim(name) else tuple(axis for axis in axes if axis not in data_axes)
            for dim, axes in entries
        )
    batch = replace(batch, dims=dims, rows=rows)
    sizes = {name: shape[batch.dim(name) if option.exact else 0] for name, shape in shapes.items() if shape}
    if option.count == 1 or not sizes:
        return batch
    lead = max(sizes, key=lambda name: (sizes[name] > 1, name in named or name in rows))
    size = sizes[lead]
    shard_sizes = batch.row_counts(lead, size, mesh) if option.exact else (size,)
    count = max(
        option.count if shard_size >= option.count else fixed(shard_size) for shard_size in shard_sizes
    )
    if count <= 1:
        return batch
    if option.exact:
        batched = tuple(name for name in sizes if sizes[name] == size)
        return replace(batch, batched=batched, microbatches=count)
    # The numbers depend on these pieces, so they are `torch.tensor_split`'s even if the rows vary.
    longer = fixed(size % count)
    pieces = tuple(size // count + (index < longer) for index in range(count))
    pieces = tuple(piece if piece > 1 else fixed(piece) for piece in pieces)
    batched = tuple(name for name in sizes if same(sizes[name], size))
    return replace(batch, batched=batched, microbatches=count, pieces=pieces)


def _adding_up(counts: tuple[int, ...], total: int) -> tuple[int, ...]:
    last = max((index for index, count in enumerate(counts) if count != 0), default=0)
    return (*counts[:last], total - sum(counts[:last]), *counts[last + 1 :])
