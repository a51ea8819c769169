"""Decide how one call's inputs are split over ranks and microbatches."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardfx.compiler.ir.layout import WHOLE, Layout, Shape, chunk_shares, deal, even_shares
from shardfx.compiler.ir.mesh import MICROBATCH, Axes, Mesh
from shardfx.compiler.ir.sizes import fixed, same
from shardfx.compiler.spec import Microbatches


@dataclass(frozen=True)
class Batch:
    dims: Mapping[str, tuple[Axes, ...]]  # by input name, for those that are split
    rows: Mapping[str, tuple[int, ...]]  # with `local_inputs`: what each rank passes of these inputs
    batched: tuple[str, ...] = ()  # the inputs whose dim 0 is cut into microbatches
    microbatches: int = 1
    # With `exact=false`: the rows of each microbatch. The graph then has a copy of the model for each.
    pieces: tuple[int, ...] = ()

    @property
    def exact(self) -> bool:
        return not self.pieces

    def held(self, name: str, mesh: Mesh) -> Layout:
        """The layout in which the caller passes an input."""
        splits = deal(mesh, self.dims[name][0], self.rows[name]) if name in self.rows else ()
        return Layout.of((0, split) for split in splits)

    def wished(self, name: str, shape: Shape, mesh: Mesh) -> Layout:
        """The layout to compute with, in which each rank's rows are dealt out over the microbatches."""
        if not shape:
            return WHOLE
        dims = self.dims.get(name, ((),) * len(shape))
        axes, shares = dims[0], self.row_shares(name, shape[0], mesh)
        if self.exact and name in self.batched:
            axes = (*axes, MICROBATCH)
            shares = tuple(rows for share in shares for rows in even_shares(share, self.microbatches))
        rows = [(0, split) for split in deal(mesh, axes, shares)]
        return Layout.of([*rows, *Layout.chunked(mesh, [(), *dims[1:]], shape).splits])

    def row_shares(self, name: str, size: int, mesh: Mesh) -> tuple[int, ...]:
        if name in self.rows and sum(self.rows[name]) == size:
            return self.rows[name]
        return chunk_shares(size, map(mesh.size, self.dims[name][0] if name in self.dims else ()))


def plan_batch(
    mesh: Mesh,
    option: Microbatches,
    shapes: Mapping[str, Shape],
    dims: Mapping[str, tuple[Axes, ...]],
    rows: Mapping[str, tuple[int, ...]],
    data_axes: Axes,
) -> Batch:
    """The batch is dim 0 of the first input that the spec splits there, and of all that are as long."""
    dims = {name: entries for name, entries in dims.items() if entries}
    # Equal in value, and now in form too.
    rows = {name: _adding_up(counts, shapes[name][0]) for name, counts in rows.items()}
    for name in rows:
        rest = dims.get(name, ((),) * len(shapes[name]))[1:]
        dims[name] = (data_axes, *(tuple(axis for axis in axes if axis not in data_axes) for axes in rest))
    batch = Batch(dims, rows)
    names = [name for name, shape in shapes.items() if shape]
    if option.count == 1 or not names:
        return batch
    lead = max(names, key=lambda name: (shapes[name][0] > 1, name in dims and bool(dims[name][0])))
    size = shapes[lead][0]
    shares = batch.row_shares(lead, size, mesh) if option.exact else (size,)
    count = max(option.count if share >= option.count else fixed(share) for share in shares)
    if count <= 1:
        return batch
    if option.exact:
        batched = tuple(name for name in names if shapes[name][0] == size)
        return replace(batch, batched=batched, microbatches=count)
    # The numbers depend on these pieces, so they are `torch.tensor_split`'s even if the rows vary.
    longer = fixed(size % count)
    pieces = tuple(size // count + (index < longer) for index in range(count))
    pieces = tuple(piece if piece > 1 else fixed(piece) for piece in pieces)
    batched = tuple(name for name in names if same(shapes[name][0], size))
    return replace(batch, batched=batched, microbatches=count, pieces=pieces)


def _adding_up(counts: tuple[int, ...], total: int) -> tuple[int, ...]:
    last = max((at for at, count in enumerate(counts) if count != 0), default=0)
    return (*counts[:last], total - sum(counts[:last]), *counts[last + 1 :])
