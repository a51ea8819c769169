"""What the passes give to the runtime: where parameters are stored, and one program a rank."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from shardfx.compiler.ir.graph import (
    Port,
    TensorType,
)
from shardfx.compiler.ir.layout import Layout, Shape
from shardfx.compiler.ir.mesh import Axes, Mesh

# The key of random ops once more, for what a program on a GPU computes on the host.
HOST_KEY = Port("key", "on the host")


@dataclass(frozen=True)
class Storage:
    """Where a parameter, its gradient and its optimizer state live. It never changes after `compile`."""

    shape: Shape
    dtype: torch.dtype
    dims: tuple[Axes, ...]  # each dim is cut by `torch.chunk` once an axis, in the mesh's order
    fsdp_axes: Axes = ()  # those among `dims` that only split storage, not compute
    owner: tuple[str, int] | None = None  # under a pipeline: its axis, and the coordinate that stores it

    def layout(self, mesh: Mesh) -> Layout:
        return Layout.chunked(mesh, self.dims, self.shape)

    def region(self, mesh: Mesh, rank: int) -> tuple[slice, ...] | None:
        """The part of the whole tensor that `rank` stores, or None on another stage."""
        at, layout = mesh.coordinates(rank), self.layout(mesh)
        if self.owner is not None and at[self.owner[0]] != self.owner[1]:
            return None
        runs = [layout.ranges(dim, size, mesh, at) or [(size, size)] for dim, size in enumerate(self.shape)]
        return tuple(slice(run[0][0], run[-1][1]) for run in runs)


@dataclass(frozen=True)
class Program:
    """Everything that one rank does in one call, as a straight line with microbatches unrolled.

    The graph takes one tensor for each of `inputs`: this rank's shard of a parameter, and anything else
    as the caller has it. It changes none of them. It gives one tensor for each of `outputs`: the shard
    of a gradient (only for parameters stored here), and results and buffers whole. No output overlaps
    an input or another output, though gradients may be parts of one buffer.

    Calls are torch ops, plain Python functions of tensors, `operator.getitem`, and `exchange.start` and
    `exchange.wait`. Each `start` has an `Exchange` in its `Info`, and exactly one `wait`.
    """

    mesh: Mesh
    rank: int
    graph: fx.Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    # The axes of every collective of every rank, in an order that all ranks share, to make groups from.
    groups: tuple[Axes, ...]
    # The (sender, receiver) coordinates on the pipeline's axis of every send of every rank, likewise.
    links: tuple[tuple[int, int], ...]
    pipeline_axis: str | None
    fingerprint: str  # equal on ranks that compiled the same plan
    # The values of those `constant` inputs that the passes computed. The others are the trace's.
    constants: Mapping[str, torch.Tensor] = field(default_factory=dict)

    @property
    def given(self) -> list[Port]:
        """The inputs that the caller must supply."""
        return [it for it in self.inputs if it.kind != "constant" or it.name not in self.constants]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A compiled region."""

    # Empties its list, so that an input which nothing else holds is freed at its last use in the region.
    consume: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    results: tuple[TensorType, ...]
    __name__ = "fused"

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.consume(list(inputs))
