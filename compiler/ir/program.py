"""What the passes give to the runtime: where parameters are stored, and one program a rank."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.collectives import Exchange
from shardfx.compiler.ir.graph import (
    Origin,
    Phase,
    Port,
    TensorType,
)
from shardfx.compiler.ir.layout import Layout, Shape
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ir.schedule import Action
from shardfx.compiler.ir.sizes import HostInt

# The key of random ops once more, for what a program on a GPU computes on the host.
HOST_KEY = Port("key", "on the host")


def module_of(names: Sequence[str]) -> str:
    """Return the innermost module that holds all of these parameters or buffers."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels))


@dataclass(frozen=True)
class Storage:
    """Where a parameter, its gradient and its optimizer state live. It never changes after `compile`."""

    shape: Shape
    dtype: torch.dtype
    dims: tuple[Axes, ...]  # each dim is cut by `torch.chunk` once an axis, in the mesh's order
    fsdp_axes: Axes = ()  # those among `dims` that only split storage, not compute
    owner: tuple[str, int] | None = None  # under a pipeline: its axis, and the coordinate that stores it
    offloaded: bool = False  # in host memory

    def layout(self, mesh: Mesh) -> Layout:
        return Layout.chunked(mesh, self.dims, self.shape)

    def region(self, mesh: Mesh, rank: int) -> tuple[slice, ...] | None:
        """The part of the full tensor that `rank` stores, or None on another stage."""
        at, layout = mesh.coordinates(rank), self.layout(mesh)
        if self.owner is not None and at[self.owner[0]] != self.owner[1]:
            return None
        runs = [layout.ranges(dim, size, mesh, at) or [(size, size)] for dim, size in enumerate(self.shape)]
        return tuple(slice(run[0][0], run[-1][1]) for run in runs)


@dataclass(frozen=True, slots=True)
class Instruction:
    """One step of a program. Values are known by their numbers."""

    action: Action
    operands: tuple[int, ...]
    results: tuple[int | None, ...]  # None for one that nothing reads
    frees: tuple[int, ...]  # the operands that nothing reads afterwards


@dataclass(frozen=True, slots=True)
class CallBlock(Instruction):
    block: int
    integers: tuple[HostInt, ...]  # bound with the action's microbatch and the call's sizes
    origins: tuple[Origin, ...]  # of the block's calls, in this layer


@dataclass(frozen=True, slots=True)
class Start(Instruction):
    """Gives a handle, which exactly one `Wait` takes."""

    exchange: Exchange
    phase: Phase


@dataclass(frozen=True, slots=True)
class Wait(Instruction):
    exchange: Exchange


@dataclass(frozen=True)
class Program:
    """Everything that one rank does in one call: blocks of compute, and the code that calls them.

    Its first values are one tensor for each of `inputs`: this rank's shard of a parameter, and anything else
    as the caller has it. It changes none of them. The values `results` are one tensor for each of `outputs`:
    the shard of a gradient (only for parameters stored here), and full results and buffers. No output
    overlaps an input or another output, though gradients may be parts of one buffer. Offloaded
    parameters and their gradients are in host memory.

    A block takes tensors, and then integers, whose placeholders have no type. It calls torch ops, plain
    Python functions of tensors and `operator.getitem`. Equal layers and equal microbatches share blocks.
    """

    mesh: Mesh
    rank: int
    blocks: tuple[fx.Graph, ...]
    code: tuple[Instruction, ...]
    results: tuple[int, ...]
    value_count: int
    input_types: tuple[TensorType, ...]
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
    storage: Mapping[str, Storage] = field(default_factory=dict)  # of each parameter
    # What it was linked from, for pictures. Running does not need it.
    graph: fx.Graph = field(default_factory=fx.Graph, repr=False)

    def values(self, inputs: Sequence[torch.Tensor | None]) -> list[Any]:
        """The values before the first instruction."""
        return [*inputs, *[None] * (self.value_count - len(inputs))]

    @property
    def given(self) -> list[Port]:
        """The inputs that the caller must supply."""
        return [port for port in self.inputs if port.kind != "constant" or port.name not in self.constants]


@dataclass(frozen=True, eq=False)
class FusedKernel:
    """A compiled region."""

    # Empties its list, so that an input which nothing else holds is freed at its last use in the region.
    consume: Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]
    results: tuple[TensorType, ...]
    ops: tuple[Any, ...]  # the targets of the calls that it replaces
    flops: int = 0  # of those calls
    __name__ = "fused"

    def __call__(self, *inputs: torch.Tensor) -> Sequence[torch.Tensor]:
        return self.consume(list(inputs))
