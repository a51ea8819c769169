"""A parsed spec as frozen values. Each prints as the canonical text that parses back to it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.spec.patterns import Pattern
from shardfx.compiler.spec.source import Span

MAX_RANKS = 2**18  # planning is linear in the ranks, and takes minutes for so many
# Those of `mesh auto`: stages, replicas, data, context, experts and tensors.
AUTO_AXES = ("pp", "rep", "dp", "cp", "ep", "tp")
UNIT_BYTES = {"B": 1, "KB": 10**3, "KiB": 2**10, "MB": 10**6, "MiB": 2**20, "GB": 10**9, "GiB": 2**30}

Schedule = Literal["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"]
# Stages a rank, where that is not one. Only `interleaved` takes another number.
USUAL_CHUNKS = {"interleaved": 2, "zbv": 2}
Dtype = Literal["bf16", "fp16", "fp32"]
Method = Literal["gather", "ring", "all_to_all"]
ExpertMethod = Literal["gather", "all_to_all"]
Offloaded = Literal["params", "activations"]
Moment = Literal["pre", "post"]
Side = Literal["right", "left"]


@dataclass(frozen=True)
class _Written:
    """Something with a place in the text, which plays no part in equality."""

    span: Span = field(default=Span(), compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class MeshSpec(_Written):
    axes: Axes
    sizes: tuple[int | None, ...]  # None for `*`
    auto: bool = False

    def __str__(self) -> str:
        if self.auto:
            return "mesh auto"
        sizes = (f"{axis}={size or '*'}" for axis, size in zip(self.axes, self.sizes, strict=True))
        return f"mesh {' '.join(sizes)}"


@dataclass(frozen=True)
class LayoutSpec(_Written):
    entries: tuple[Axes | None, ...]  # () for `_`, and None for `...`

    def dims(self, name: str, shape: tuple[int, ...]) -> tuple[Axes, ...]:
        """The axes of each dim of the tensor `name`."""
        written = [entry for entry in self.entries if entry is not None]
        missing = len(shape) - len(written)
        if missing < 0 or (missing and None not in self.entries):
            fix = "Write one entry per dim, or ... for the rest" if missing > 0 else "Write one entry per dim"
            raise self.span.error(
                f"this layout is for {len(written)}-d tensors, but {name} is {len(shape)}-d, "
                f"with shape {tuple(shape)}",
                f"{fix}. To give {name} a layout of its own, name it in a later statement.",
            )
        rest = self.entries.index(None) if missing else 0
        return (*written[:rest], *[()] * missing, *written[rest:])

    def __str__(self) -> str:
        return f"({', '.join('...' if entry is None else _axes_text(entry) for entry in self.entries)})"


@dataclass(frozen=True)
class Annotation(_Written):
    """An `input`, `param` or `output` statement."""

    pattern: Pattern
    layout: LayoutSpec

    def __str__(self) -> str:
        return f"{self.pattern} {self.layout}"


@dataclass(frozen=True)
class Pad(_Written):
    pattern: Pattern
    value: float
    dim: int = 1
    side: Side = "right"
    multiple: int = 1

    def __str__(self) -> str:
        options = {"dim": (self.dim, 1), "side": (self.side, "right"), "multiple": (self.multiple, 1)}
        written = "".join(f" {name}={value}" for name, (value, usual) in options.items() if value != usual)
        return f"pad {self.pattern} {self.value}{written}"


@dataclass(frozen=True)
class Fsdp(_Written):
    axes: Axes  # in the mesh's order
    stage: int | None = None

    def __str__(self) -> str:
        return f"fsdp {_axes_text(self.axes)}" + (f" stage={self.stage}" if self.stage else "")


@dataclass(frozen=True)
class Bucket(_Written):
    limit_bytes: int | None  # None for `off`

    def __str__(self) -> str:
        return f"bucket {'off' if self.limit_bytes is None else _size_text(self.limit_bytes)}"


@dataclass(frozen=True)
class Prefetch(_Written):
    forward: int = 1
    backward: int = 1
    at: Moment = "pre"

    def __str__(self) -> str:
        return f"prefetch forward={self.forward} backward={self.backward} at={self.at}"


@dataclass(frozen=True)
class Microbatches(_Written):
    count: int = 1
    exact: bool = True
    stated: bool = field(default=False, compare=False)  # so that a search keeps even the default

    def __str__(self) -> str:
        return f"microbatches {self.count}" + ("" if self.exact else " exact=false")


@dataclass(frozen=True)
class Pipeline(_Written):
    axis: str
    schedule: Schedule = "1f1b"
    split: tuple[Pattern, ...] = ()
    chunks: int = 1  # stages a rank

    def __str__(self) -> str:
        split = f" split={','.join(map(str, self.split))}" if self.split else ""
        chunks = f" chunks={self.chunks}" if self.schedule == "interleaved" else ""
        return f"pipeline {self.axis} schedule={self.schedule}{split}{chunks}"


@dataclass(frozen=True)
class Recompute(_Written):
    pattern: Pattern
    keeps_matmuls: bool = False

    def __str__(self) -> str:
        return f"recompute {self.pattern}" + " keep=matmuls" * self.keeps_matmuls


@dataclass(frozen=True)
class Offload(_Written):
    what: Offloaded
    pattern: Pattern

    def __str__(self) -> str:
        return f"offload {self.what} {self.pattern}"


@dataclass(frozen=True)
class Budget(_Written):
    nbytes: int

    def __str__(self) -> str:
        return f"memory {_size_text(self.nbytes)}"


@dataclass(frozen=True)
class Tensor(_Written):
    axis: str

    def __str__(self) -> str:
        return f"tensor {self.axis}"


@dataclass(frozen=True)
class Precision(_Written):
    compute: Dtype | None = None  # without it, the script's own autocast applies
    reduce: Dtype | None = None
    params: Dtype | None = None

    def __str__(self) -> str:
        options = {"compute": self.compute, "reduce": self.reduce, "params": self.params}
        return "precision" + "".join(f" {name}={dtype}" for name, dtype in options.items() if dtype)


@dataclass(frozen=True)
class Attention(_Written):
    method: Method

    def __str__(self) -> str:
        return f"attention method={self.method}"


@dataclass(frozen=True)
class Experts(_Written):
    method: ExpertMethod

    def __str__(self) -> str:
        return f"experts method={self.method}"


@dataclass(frozen=True)
class Overlap(_Written):
    on: bool

    def __str__(self) -> str:
        return f"overlap {'on' if self.on else 'off'}"


@dataclass(frozen=True)
class Spec:
    """How to shard a model over ranks. `str(spec)` parses back to an equal spec."""

    mesh: MeshSpec
    inputs: tuple[Annotation, ...] = ()
    params: tuple[Annotation, ...] = ()
    outputs: tuple[Annotation, ...] = ()
    fsdp: Fsdp | None = None
    bucket: Bucket | None = None
    prefetch: Prefetch = Prefetch()
    microbatches: Microbatches = Microbatches()
    pipeline: Pipeline | None = None
    recompute: tuple[Recompute, ...] = ()
    precision: Precision | None = None
    pads: tuple[Pad, ...] = ()
    attention: Attention | None = None
    experts: Experts | None = None
    tensor: Tensor | None = None
    offload: tuple[Offload, ...] = ()
    memory: Budget | None = None
    overlap: Overlap | None = None
    eager: tuple[Pattern, ...] = ()

    @property
    def is_complete(self) -> bool:
        """Whether no statement leaves a choice to the compiler, which would need an example to make it."""
        return not (self.mesh.auto or self.tensor or self.memory)

    def offloaded(self, what: Offloaded) -> list[Pattern]:
        return [statement.pattern for statement in self.offload if statement.what == what]

    @property
    def named_axes(self) -> set[str]:
        """The axes that statements other than the mesh name."""
        layouts = (annotation.layout.entries for annotation in (*self.inputs, *self.params, *self.outputs))
        axes = {axis for entries in layouts for entry in entries for axis in entry or ()}
        return axes.union(
            self.fsdp.axes if self.fsdp else (),
            (statement.axis for statement in (self.pipeline, self.tensor) if statement),
        )

    @property
    def data_axes(self) -> Axes:
        """The axes that split the batch, major first.

        They are those of dim 0 in the last `input` statement that splits it. If none does, the batch may be
        another dim, which only the usual names of data axes tell from a split sequence.
        """
        layouts = [annotation.layout.entries for annotation in reversed(self.inputs)]
        firsts = (entries[0] for entries in layouts if entries)
        others = (axes for entries in layouts for axes in entries if axes and "dp" in axes)
        return next(filter(None, (*firsts, *others)), ())

    @property
    def fsdp_stage(self) -> int:
        """The stage that is written or else its default, and 0 without `fsdp`."""
        if self.fsdp is None:
            return 0
        return self.fsdp.stage or (1 if self.pipeline else 3)

    def build_mesh(self, world_size: int | None) -> Mesh:
        """The mesh for `world_size` ranks. None accepts the size that the spec gives."""
        mesh, fixed = self.mesh, math.prod(size or 1 for size in self.mesh.sizes)
        if world_size is not None and world_size not in range(1, MAX_RANKS + 1):
            raise mesh.span.error(f"the world size must be from 1 to {MAX_RANKS}, not {world_size}")
        if None not in mesh.sizes:
            if world_size not in (None, fixed):
                raise mesh.span.error(
                    f"this mesh has {fixed} rank{'s' * (fixed > 1)}, but the world size is {world_size}",
                    f"Start {fixed} (torchrun --nproc-per-node {fixed}), or change the sizes. "
                    "One of them may be *, which fills the world size.",
                )
            world_size = fixed
        elif world_size is None:
            raise mesh.span.error(
                f"{'mesh auto' if mesh.auto else 'the * in this mesh'} needs a world size",
                "Give one (world_size=N, or --world-size N on the command line)"
                + ("." if mesh.auto else ", or write a number for *."),
            )
        elif world_size % fixed:
            raise mesh.span.error(
                f"this mesh needs a multiple of {fixed} ranks, but the world size is {world_size}",
                "Change the number of ranks, or the sizes.",
            )
        return Mesh(mesh.axes, tuple(size or int(world_size) // fixed for size in mesh.sizes))

    def __str__(self) -> str:
        statements = [
            self.mesh,
            *(f"input {annotation}" for annotation in self.inputs),
            *self.pads,
            self.tensor,
            *(f"param {annotation}" for annotation in self.params),
            *(f"output {annotation}" for annotation in self.outputs),
            self.fsdp,
            self.bucket,
            self.prefetch if self.prefetch != Prefetch() else None,
            self.microbatches
            if self.microbatches != Microbatches() or (self.microbatches.stated and self.mesh.auto)
            else None,
            self.pipeline,
            *self.recompute,
            *self.offload,
            self.memory,
            self.precision,
            self.attention,
            self.experts,
            self.overlap,
            *(f"eager {pattern}" for pattern in self.eager),
        ]
        return "".join(f"{statement}\n" for statement in statements if statement is not None)


def _size_text(nbytes: int) -> str:
    unit = [unit for unit, size in UNIT_BYTES.items() if nbytes % size == 0][-1]
    return f"{nbytes // UNIT_BYTES[unit]}{unit}"


def _axes_text(axes: Axes) -> str:
    return "_" if not axes else axes[0] if len(axes) == 1 else f"({', '.join(axes)})"
