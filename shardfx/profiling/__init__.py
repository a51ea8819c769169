"""`sharded.profile()`: measures a block of training on every rank, and puts the plan's figures beside it."""

from __future__ import annotations

import contextlib
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace

from shardfx.compiler.cost import op_cost
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.graph import body
from shardfx.compiler.ir.program import CallBlock, Program
from shardfx.profiling.report import CollectiveTimes, ModuleFigures, Profile, RankProfile
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.channel import describe
from shardfx.runtime.execute.recorder import Recorder, Span
from shardfx.steps.step import Executable

_DETAILED_RANKS = 8  # beside the slowest. The others send only their total


@contextlib.contextmanager
def profile(world: World, hardware: Hardware | str | None, fused: bool) -> Iterator[Profile]:
    with world.consistency_check("profile"):
        if world.recorder is not None:
            raise RunError("This model is being profiled already. Remove the inner `with sharded.profile()`.")
        hardware = None if hardware is None else Hardware.of(hardware)
    report = Profile()
    recorder = world.recorder = Recorder(world.device)
    try:
        yield report
    finally:
        world.recorder = None
    spans = list(recorder.spans())
    with world.consistency_check("the end of profile") as check:
        measured = _measured(spans, recorder.bytes_at_peak())
        for executor, executable in recorder.executables.items():
            counts = {phase: recorder.op_counts[executor, phase] for phase in ("forward", "backward")}
            figures = hardware or replace(executable.request.hardware, fusion=float(fused))
            _add_planned(measured, executable, counts, recorder, figures, fused)
        message = zlib.compress(json.dumps(asdict(measured)).encode())
        check.payload = [measured.busy_seconds, len(message)]
    report.busy_seconds = [seconds for seconds, _ in check.payloads]
    for rank in sorted({report.slowest_rank, *range(0, world.size, -(-world.size // _DETAILED_RANKS))}):
        received = world.broadcast_bytes(
            f"the profile of rank {rank}", message, check.payloads[rank][1], rank
        )
        report.ranks[rank] = RankProfile.from_json(zlib.decompress(received))


def _measured(spans: list[Span], bytes_at_peak: Counter[str]) -> RankProfile:
    measured, by_line = RankProfile(spans), defaultdict[tuple[str, str], float](float)
    for span in spans:
        if span.kind == "op":
            measured.modules.setdefault(span.module, ModuleFigures()).seconds += span.seconds
            by_line[span.module, span.line] += span.seconds
        elif span.kind in ("start", "wait"):
            times = measured.collectives.setdefault(span.name, CollectiveTimes())
            times.count += span.kind == "start"
            times.seconds += span.seconds
    for module, line in sorted(by_line, key=lambda place: -by_line[place]):
        measured.modules[module].line = measured.modules[module].line or line
    for module, nbytes in bytes_at_peak.items():
        measured.modules.setdefault(module, ModuleFigures()).nbytes = nbytes
    return measured


def _add_planned(
    measured: RankProfile,
    executable: Executable,
    op_counts: dict[str, int],
    recorder: Recorder,
    hardware: Hardware,
    fused: bool,
) -> None:
    """Add the plan of one compiled step, as often as its forward and its backward have run."""
    plan, rank, in_program = executable.plan, executable.program.rank, _op_counts(executable.program)
    runs = {phase: count / max(in_program[phase], 1) for phase, count in op_counts.items()}
    program = plan._program(rank)
    seconds = [[op_cost.compute_seconds(node, hardware) for node in body(block)] for block in program.blocks]
    for call in (instruction for instruction in program.code if isinstance(instruction, CallBlock)):
        for origin, op_seconds in zip(call.origins, seconds[call.block], strict=True):
            figures = measured.modules.setdefault(
                recorder.measured_in.get(origin, origin.module), ModuleFigures()
            )
            figures.planned_seconds += op_seconds * runs[origin.phase]
    for transfer in plan._simulation(hardware).tracks[executable.request.pipeline_rank(rank)].transfers:
        if (times := measured.collectives.get(describe(transfer.start.exchange))) is not None:
            times.planned_seconds += transfer.blocking_seconds * runs[transfer.start.phase]
    by_module = plan.memory_by_module(rank, backend="inductor" if fused else "eager")
    planned_bytes = {module: sum(kinds.values()) for module, kinds in by_module.items()}
    if sum(planned_bytes.values()) > sum(figures.planned_nbytes for figures in measured.modules.values()):
        for module in measured.modules.keys() | planned_bytes.keys():
            measured.modules.setdefault(module, ModuleFigures()).planned_nbytes = planned_bytes.get(module, 0)


def _op_counts(program: Program) -> Counter[str]:
    calls = (instruction for instruction in program.code if isinstance(instruction, CallBlock))
    return Counter(origin.phase for call in calls for origin in call.origins)
