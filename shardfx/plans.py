"""The communication, compute and memory of a compiled step, for any rank."""

from __future__ import annotations

import functools
import math
from collections import Counter

import torch
from torch import fx

from shardfx.compiler.cost import op_cost
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.memory import ADAMW_PASSES, Memory, memory, reserved_for, tensor_limit
from shardfx.compiler.cost.memory_by_module import memory_by_module
from shardfx.compiler.cost.representatives import representatives
from shardfx.compiler.cost.step_time import Simulation, simulate
from shardfx.compiler.cost.unknown_cost import of_unknown_cost
from shardfx.compiler.ir.dtypes import dtype_text
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.program import Program
from shardfx.compiler.report import memory_chart, summary
from shardfx.compiler.report.draw import dot
from shardfx.compiler.report.draw.detail import detail
from shardfx.compiler.report.draw.overview import overview
from shardfx.compiler.report.draw.timeline import timeline
from shardfx.compiler.report.figures import (
    Communication,
    Figures,
    RankFigures,
    communications,
    copied_bytes,
    fullest,
)
from shardfx.compiler.spec import Spec, parse_pattern
from shardfx.compiler.spec.source import suggestion
from shardfx.passes.driver import PASS_NAMES
from shardfx.passes.partition import Partitioned
from shardfx.passes.request import Backend, CompileRequest


class Plan:
    """The communication, compute and memory of one `forward_backward`. `print` it for a summary."""

    def __init__(self, source: Partitioned | CompileRequest) -> None:
        """Given a `CompileRequest`, the plan builds the ranks' graphs only when a figure is first needed."""
        self._source = source
        self._memories: dict[tuple[int, bool], Memory] = {}
        self._simulations: dict[Hardware, Simulation] = {}

    @functools.cached_property
    def _partition(self) -> Partitioned:
        return self._source if isinstance(self._source, Partitioned) else Partitioned(self._source)

    @property
    def spec(self) -> Spec:
        """The spec, with ordinary statements in place of `mesh auto`, `tensor` and `memory`."""
        return self._source.spec

    def step_seconds(self, hardware: Hardware | str | None = None) -> float:
        """The estimated time of one training step, including a fused AdamW update."""
        return sum(self.seconds_by_cause(hardware).values())

    def seconds_by_cause(self, hardware: Hardware | str | None = None) -> dict[str, float]:
        """`step_seconds` broken down by cause, for the busiest pipeline stage."""
        hardware = self._hardware(hardware)
        simulation = self._simulation(hardware)
        track = max(simulation.tracks, key=lambda track: track.compute_seconds)
        update_seconds = (ADAMW_PASSES / 1e9) * max(
            memory.gradient_bytes / hardware.memory_gb_per_s
            + memory.host_gradient_bytes / hardware.host_gb_per_s
            for memory in (self._memory(track.rank) for track in simulation.tracks)
        )
        return {
            "compute": track.compute_seconds,
            "collectives": track.exposed_seconds,
            "waiting for the host": track.starved_seconds,
            "the pipeline's bubble": simulation.bubble(track) * simulation.step_seconds,
            "the optimizer": update_seconds,
        }

    def needed_bytes(self, *, backend: str | None = None) -> int:
        """The largest peak memory of any rank, including AdamW's state."""
        return max(
            memory.peak_bytes + memory.adamw_bytes
            for memory in (self._memory(rank, backend) for rank in self._ranks)
        )

    def reserved_bytes(self, *, backend: str | None = None) -> int:
        """An estimate of what the device's allocator needs for `needed_bytes`, and for AdamW's own step."""
        most = max(self.needed_bytes(backend=backend), *map(self._optimizer_bytes, self._ranks))
        return reserved_for(most, self._largest_bytes, self._request.device.type)

    def host_bytes(self) -> int:
        """The most host memory that any rank needs for offloading, including AdamW's state."""
        return max(self._memory(rank).host_bytes for rank in self._ranks)

    def fits(self, hardware: Hardware | str | None = None) -> bool:
        """Whether every rank has room for `needed_bytes` and `host_bytes`, and stays within its budget."""
        hardware, budget_bytes = self._hardware(hardware), self._request.budget_bytes
        has_room = (
            self.needed_bytes() <= hardware.usable_bytes and self.host_bytes() <= hardware.host_gb * 1e9
        )
        return has_room and (budget_bytes is None or self.reserved_bytes() <= budget_bytes)

    def collectives(self, rank: int = 0) -> list[Communication]:
        """Every communication of `rank`, in the order it starts them."""
        return communications(self._program(rank))

    def copied_bytes(self, rank: int = 0) -> int:
        """The bytes that offloading copies between the device of `rank` and its host, in both directions."""
        return copied_bytes(self._program(rank))

    def flops(self, rank: int = 0) -> int:
        """The FLOPs of `rank` in matmuls, convolutions and attention."""
        return op_cost.total(self._program(rank), op_cost.flops)

    def peak_bytes(self, rank: int = 0, *, backend: str | None = None) -> int:
        """The peak of live tensor bytes on `rank`, with parameters and gradients but no optimizer state."""
        return self._memory(rank, backend).peak_bytes

    def memory_by_module(self, rank: int = 0, *, backend: str | None = None) -> dict[str, dict[str, int]]:
        """The bytes that make up `peak_bytes`, by module and then by kind, with the largest first.

        What belongs to no single module is listed under the name "", which is the model's own.
        """
        pairwise = self._request.device.type != "cuda"
        return memory_by_module(self._program(rank, backend), pairwise, self._is_fused(backend))

    def summary(self, hardware: Hardware | str | None = None) -> str:
        """`str(plan)`, with times estimated for `hardware`."""
        return summary.summary(self._figures(self._hardware(hardware)))

    def to_json(self, hardware: Hardware | str | None = None) -> str:
        """The summary's figures, and every collective of its ranks, as a JSON document."""
        return summary.as_json(self._figures(self._hardware(hardware)))

    def to_dot(self, rank: int = 0, *, after: str | None = None, module: str | None = None) -> str:
        """Graphviz source for the graph of `rank`, as it runs or as the pass `after` left it.

        By default it is an overview. With a pattern as `module`, it shows every op of the matching modules.
        """
        graph = self._graph(rank, after)
        diagram = overview(graph) if module is None else detail(graph, parse_pattern(module))
        title = f"rank {rank} of mesh {self._partition.mesh}" + (f", after {after}" if after else "")
        return dot.to_dot(diagram, title)

    def timeline(self, hardware: Hardware | str | None = None) -> str:
        """Graphviz source for a chart of what each stage does when, estimated for `hardware`."""
        pipeline = self._partition.spec.pipeline
        title = f"mesh {self._partition.mesh}" + (f", schedule {pipeline.schedule}" if pipeline else "")
        return timeline(self._simulation(self._hardware(hardware)), title)

    def __str__(self) -> str:
        return self.summary()

    def __repr__(self) -> str:
        return f"<Plan for mesh {self._partition.mesh}>"

    @property
    def _request(self) -> CompileRequest:
        return self._source.request if isinstance(self._source, Partitioned) else self._source

    def _hardware(self, given: Hardware | str | None) -> Hardware:
        return Hardware.of(given or self._request.hardware)

    @functools.cached_property
    def _ranks(self) -> list[int]:
        """One rank from each class of ranks that hold equally much."""
        return [
            representative.rank
            for program in self._stage_programs()
            for representative in representatives(program)
        ]

    @property
    def _largest_bytes(self) -> int:
        return max(self._memory(rank).largest_bytes for rank in self._ranks)

    def _limit_bytes(self, hardware: Hardware) -> float:
        """Return the largest `needed_bytes` that fits both the hardware and the budget."""
        budget_bytes, device_type = self._request.budget_bytes, self._request.device.type
        in_budget = tensor_limit(budget_bytes, self._largest_bytes, device_type) if budget_bytes else math.inf
        return min(hardware.usable_bytes, in_budget)

    def _fullest_of_each_stage(self) -> list[int]:
        ordered = sorted(self._ranks, key=lambda rank: self.peak_bytes(rank) + self._memory(rank).adamw_bytes)
        return list({self._request.pipeline_rank(rank): rank for rank in ordered}.values())

    def _optimizer_bytes(self, rank: int) -> int:
        """torch's default AdamW has a temporary for each parameter at once, if all are on a GPU."""
        memory = self._memory(rank)
        at_once = self._request.device.type == "cuda" and not memory.host_gradient_bytes
        return memory.parameter_bytes + memory.adamw_bytes + memory.gradient_bytes * (1 + at_once)

    def _advice(self, hardware: Hardware) -> str:
        return summary.advice(self._figures(hardware))

    def _is_fused(self, backend: str | None) -> bool:
        return self._request.fused if backend is None else Backend.named(backend).fused

    def _program(self, rank: int, backend: str | None = None) -> Program:
        check_rank(rank, self._partition.mesh)
        return self._partition.planned(rank, self._is_fused(backend))

    def _graph(self, rank: int, after: str | None) -> fx.Graph:
        if after is None:
            return self._program(rank).graph
        check_rank(rank, self._partition.mesh)
        check_pass(after)
        return self._partition.graph_after(after, rank)

    def _memory(self, rank: int, backend: str | None = None) -> Memory:
        key = rank, self._is_fused(backend)
        if key not in self._memories:
            self._memories[key] = memory(
                self._program(rank, backend), self._request.device.type != "cuda", key[1]
            )
        return self._memories[key]

    def _simulation(self, hardware: Hardware) -> Simulation:
        if hardware not in self._simulations:
            self._simulations[hardware] = simulate(self._stage_programs(), hardware)
        return self._simulations[hardware]

    def _stage_programs(self) -> list[Program]:
        mesh, pipeline = self._partition.mesh, self._partition.spec.pipeline
        return [self._program(rank) for rank in mesh.group((pipeline.axis,) if pipeline else (), 0)]

    def _figures(self, hardware: Hardware) -> Figures:
        partition, programs = self._partition, self._stage_programs()
        simulation = self._simulation(hardware)
        ranks = []
        for program, track in zip(programs, simulation.tracks, strict=True):
            for representative in representatives(program):
                seconds = op_cost.total(
                    self._program(representative.rank), lambda node: op_cost.compute_seconds(node, hardware)
                )
                figures = RankFigures(
                    rank=representative.rank,
                    stands_for=representative.count,
                    memory=self._memory(representative.rank),
                    flops=self.flops(representative.rank),
                    collectives=tuple(self.collectives(representative.rank)),
                    compute_seconds=seconds,
                    # A rank with smaller shards spends what it saves in waiting for the others.
                    exposed_seconds=max(0.0, track.compute_seconds - seconds + track.exposed_seconds),
                    bubble=simulation.bubble(track),
                    copied_bytes=self.copied_bytes(representative.rank),
                )
                ranks.append(figures)
        counts: Counter[torch.dtype] = Counter()
        for storage in partition.storage.values():
            counts[storage.dtype] += math.prod(storage.shape)
        rank = fullest(ranks).rank
        return Figures(
            partition.spec,
            partition.mesh,
            partition.request.device.type,
            tuple(dtype_text(dtype) for dtype, _ in counts.most_common()),
            counts.total(),
            tuple(ranks),
            partition.propagated.fallbacks,
            hardware,
            simulation.step_seconds,
            tuple(origin for program in programs for origin in of_unknown_cost(program.graph)),
            self.memory_by_module(rank),
            self._rows_per_shard(),
            bool(self._request.used),
            "inductor" if self._request.fused else "eager",
            memory_chart.columns(self._program(rank), self._memory(rank).by_instruction, hardware),
            self.reserved_bytes(),
            self._request.budget_bytes,
        )

    def _rows_per_shard(self) -> int:
        program, batch = self._program(0), self._partition.request.batch
        inputs = zip(program.inputs, program.input_types, strict=True)
        rows = [
            kind.shape[batch.dim(port.name)] for port, kind in inputs if port.kind == "input" and kind.shape
        ]
        shards = 1 if batch.manual_axes else program.mesh.size(*self.spec.data_axes)
        return -(-max(rows, default=1) // shards)


def planned_device(device: str | torch.device) -> torch.device:
    kind = str(device).lower().partition(":")[0]
    if kind not in ("cuda", "cpu"):
        raise ValueError(f'there is no plan for the device {device!r}. Pass "cuda" or "cpu".')
    return torch.device(kind)


def check_rank(rank: int, mesh: Mesh) -> None:
    if rank not in range(mesh.world_size):
        raise ValueError(f"there is no rank {rank!r}: mesh {mesh} has ranks 0 to {mesh.world_size - 1}")


def check_pass(name: str) -> None:
    if name not in PASS_NAMES:
        raise ValueError(f"there is no pass called {name}. {suggestion(name, PASS_NAMES, 'passes')}")
