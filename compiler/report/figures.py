"""The figures of a plan, which the summary prints and the JSON holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shardfx.compiler.cost import op_cost
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.memory import Memory
from shardfx.compiler.ir.collectives import Kind
from shardfx.compiler.ir.graph import Origin, Phase
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ir.program import CallBlock, Program, Start
from shardfx.compiler.report.memory_chart import Column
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
    role: str = field(default="activation", repr=False)  # or "weight", or "gradient"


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
    copied_bytes: int  # between host and device

    @property
    def total_bytes(self) -> int:
        """The peak of device memory, with AdamW's state."""
        return self.memory.peak_bytes + self.memory.adamw_bytes


@dataclass(frozen=True)
class Figures:
    spec: Spec
    mesh: Mesh
    device: str
    parameter_dtypes: tuple[str, ...]  # as stored, the commonest first
    parameter_count: int
    ranks: tuple[RankFigures, ...]
    fallbacks: tuple[Origin, ...]
    hardware: Hardware
    step_seconds: float
    unknown_costs: tuple[Origin, ...]  # ops whose FLOPs are missing from all these
    memory_by_module: Mapping[str, Mapping[str, int]]  # of the fullest rank
    rows_per_shard: int  # of the batch
    autograd: bool  # whether the loss is outside the trace, so that all forwards run before any backward
    backend: str
    memory_over_time: Sequence[Column]  # of the fullest rank
    reserved_bytes: int
    budget_bytes: int | None

    @property
    def fullest(self) -> RankFigures:
        return fullest(self.ranks)


def fullest(ranks: Sequence[RankFigures]) -> RankFigures:
    return max(ranks, key=lambda rank: rank.total_bytes)


def copied_bytes(program: Program) -> int:
    return sum(
        instruction.exchange.copied_bytes for instruction in program.code if isinstance(instruction, Start)
    )


def communications(program: Program) -> list[Communication]:
    block_flops, done = op_cost.by_block(program, op_cost.flops), 0
    starts: dict[int | None, tuple[Start, int]] = {}
    waited_at: dict[int | None, int] = {}
    for instruction in program.code:
        if isinstance(instruction, CallBlock):
            done += block_flops[instruction.block]
        elif isinstance(instruction, Start):
            starts[instruction.results[0]] = instruction, done
        else:
            waited_at[instruction.operands[0]] = done
    records = []
    for handle, (start, began) in starts.items():
        exchange, collective, overlap = start.exchange, start.exchange.collective, waited_at[handle] - began
        if exchange.is_copy:
            continue
        records.append(
            Communication(
                collective.kind,
                collective.axes,
                start.phase,
                exchange.sent_bytes,
                collective.params,
                overlap,
                exchange.cause,
                collective.role,
            )
        )
    return records
