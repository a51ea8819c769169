"""The figures of a plan, which the summary prints and the JSON holds."""

from __future__ import annotations

from dataclasses import dataclass, field

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.memory import Memory
from shardfx.compiler.ir.collectives import Kind
from shardfx.compiler.ir.graph import Origin, Phase, info
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ir.program import Program
from shardfx.compiler.report.draw.common import overlaps
from shardfx.compiler.spec import Spec


@dataclass(frozen=True)
class Communication:
    """One collective or transfer, as one rank does it."""

    kind: Kind
    axes: Axes
    phase: Phase
    sent_bytes: int  # by this rank, under a ring algorithm
    params: tuple[str, ...]  # those whose values or gradients it carries
    overlap_flops: int  # computed between its start and its wait
    cause: str  # the module, op and source line
    cargo: str = field(default="activation", repr=False)  # or "weight", or "gradient"


@dataclass(frozen=True)
class RankFigures:
    rank: int
    stands_for: int  # this many ranks, itself among them
    memory: Memory
    flops: int
    collectives: tuple[Communication, ...]
    # Estimates.
    compute_seconds: float
    exposed_seconds: float
    bubble: float


@dataclass(frozen=True)
class Figures:
    spec: Spec
    mesh: Mesh
    parameter_count: int
    ranks: tuple[RankFigures, ...]
    fallbacks: tuple[Origin, ...]
    hardware: Hardware
    step_seconds: float


def communications(program: Program) -> list[Communication]:
    found = []
    for start, overlap_flops in overlaps(program.graph).items():
        what, phase = info(start).exchange, info(start).phase
        assert what is not None
        it = what.collective
        found.append(
            Communication(
                it.kind, it.axes, phase, what.sent_bytes, it.params, overlap_flops, what.cause, it.role
            )
        )
    return found
