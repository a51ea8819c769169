"""A traced call after the passes that shard it, from which each rank's program is compiled."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

from torch import fx

from shardfx.compiler.ir.code import split_phases, with_frees
from shardfx.compiler.ir.digest import graph_digest
from shardfx.compiler.ir.edit import copy_graph, with_hints
from shardfx.compiler.ir.graph import Port, body, info, outputs, placeholders, tensor_type
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.program import Program, Storage
from shardfx.compiler.ir.verify import verify_copies
from shardfx.compiler.spec import Spec
from shardfx.passes.communication.check_deadlock import check_order, check_program, events_of
from shardfx.passes.driver import Observer, run_passes
from shardfx.passes.link import link
from shardfx.passes.memory.insert_copies import insert_copies
from shardfx.passes.pipeline.plan_frequencies import plan_frequencies
from shardfx.passes.pipeline.plan_pipeline import PipelinePlan
from shardfx.passes.request import Backend, CompileRequest, Context


def prepare(request: CompileRequest, observe: Observer | None = None) -> fx.Graph:
    """A copy of the captured graph, after the passes that do not look at the spec."""
    return run_passes(copy_graph(request.trace.graph), ["model"], Context(request), observe)


class Partitioned:
    def __init__(
        self, request: CompileRequest, observe: Observer | None = None, prepared: fx.Graph | None = None
    ) -> None:
        """`prepared` is the result of `prepare`, if the caller has it already. It is rewritten in place."""
        self.request, self._context = request, Context(request)
        self._graph = run_passes(prepared or prepare(request, observe), ["mesh"], self._context, observe)
        self._stage_graphs: dict[int, fx.Graph] = {}
        self._planned: dict[tuple[int, bool], Program] = {}
        propagated = self._context.propagated
        assert propagated
        self.propagated = propagated
        self.outputs = _ports(outputs(self._graph))  # of all stages
        # A batch too short to split is not the spec's fault.
        wished = (axis for dims in request.batch.dims.values() for axes in dims for axis in axes)
        busy = {request.pipeline_axis, *propagated.working_axes, *wished, *request.batch.manual_axes}
        # Along these, all ranks compute the same.
        self.idle_axes = tuple(
            axis for axis in self.mesh.axes if self.mesh.size(axis) > 1 and axis not in busy
        )
        frequencies = plan_frequencies(self._graph, request.mesh_with_microbatches, request.regathers)
        self._pipeline_plan = self._context.pipeline_plan = PipelinePlan(
            self._graph, frequencies, request.schedule()
        )
        pipeline_ranks = range(len(self._pipeline_plan.orders))
        self._events = [events_of(self._pipeline_plan, pipeline_rank) for pipeline_rank in pipeline_ranks]
        check_order(self._events)

    @functools.cached_property
    def fingerprint(self) -> str:
        return graph_digest(self._graph, f"{self.request.spec} {self.request.mesh}")

    @property
    def spec(self) -> Spec:
        return self.request.spec

    @property
    def mesh(self) -> Mesh:
        return self.request.mesh

    @property
    def storage(self) -> Mapping[str, Storage]:
        return self.request.storage

    def program(self, rank: int, backend: Backend | None = None, observe: Observer | None = None) -> Program:
        """Return the program that `rank` runs or, without a backend, a plan's, which needs no device."""
        if backend or observe:
            return self._compile(rank, backend, observe, backend.fused if backend else self.request.fused)
        return self.planned(rank, self.request.fused)

    def planned(self, rank: int, fused: bool) -> Program:
        if (rank, fused) not in self._planned:
            self._planned[rank, fused] = self._compile(rank, None, None, fused)
        return self._planned[rank, fused]

    def graph_after(self, pass_name: str, rank: int) -> fx.Graph:
        """Return the graph of `rank` after a pass. The passes rewrite in place, so this runs them again."""
        graphs = {pass_name: with_hints(self.request.trace.graph)}  # which the first passes have left

        def keep(name: str, graph: fx.Graph) -> None:
            if name == pass_name:
                graphs[name] = with_hints(copy_graph(graph))

        Partitioned(self.request, keep).program(rank, observe=keep)
        return graphs[pass_name]

    def _compile(self, rank: int, backend: Backend | None, observe: Observer | None, fused: bool) -> Program:
        request, context = self.request, replace(self._context, rank=rank, backend=backend, fused=fused)
        pipeline_rank = request.pipeline_rank(rank)
        if observe or pipeline_rank not in self._stage_graphs:
            self._stage_graphs[pipeline_rank] = run_passes(self._graph, ["stage"], context, observe)
        graph = run_passes(self._stage_graphs[pipeline_rank], ["rank"], context, observe)
        graph = graph if backend else with_hints(graph)
        linked = link(graph, self._pipeline_plan.orders[pipeline_rank])
        check_program(self._events[pipeline_rank], linked.code)
        groups = {collective.axes for node in body(self._graph) if (collective := info(node).collective)}
        links = {(transfer.sender, transfer.reader) for transfer in self._pipeline_plan.transfers}
        program = Program(
            request.mesh,
            rank,
            linked.blocks,
            linked.code,
            linked.results,
            linked.value_count,
            input_types=tuple(map(tensor_type, placeholders(graph))),
            inputs=_ports(placeholders(graph)),
            outputs=_ports(outputs(graph)),
            groups=tuple(sorted(groups)),
            links=tuple(sorted(links)),
            pipeline_axis=request.pipeline_axis,
            fingerprint=self.fingerprint if backend else "",
            constants=context.constants,
            storage=request.storage,
            graph=graph,
        )
        cut = None
        if request.used:  # all of forward runs first, whatever the schedule
            forward, backward = split_phases(program)
            program = replace(program, code=with_frees(forward + backward, program.results)[0])
            cut = len(forward)
        program = insert_copies(program, linked.values, cut)
        if request.verified:
            verify_copies(program)
        return program


def _ports(nodes: list[fx.Node]) -> tuple[Port, ...]:
    return tuple(port for node in nodes if (port := info(node).port))
