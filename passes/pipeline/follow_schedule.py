"""Make the graph of one rank of the pipeline: its nodes in the order of their actions, with sends and recvs.

Needs stages and single communication steps. Leaves a section on every node. A node stands once for all the
microbatches of a run, so only microbatches of another size make copies. A `collect` also takes what the runs
before have collected. Each recv stands beside its wait, and each send's wait at the end, until `link` puts
them where the pipeline plan says.
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict

from torch import fx

from shardfx.compiler.ir import collectives, markers
from shardfx.compiler.ir.collectives import Collective
from shardfx.compiler.ir.graph import call, info, section, set_info, tensor_type
from shardfx.compiler.ir.queries import parameter_behind
from shardfx.compiler.ir.schedule import SCHEDULED, Section
from shardfx.passes.pipeline.plan_pipeline import PipelinePlan, StageAction


def follow_schedule(pipeline_plan: PipelinePlan, rank: int, axis: str) -> fx.Graph:
    writer, tasks, runs = (
        _Writer(pipeline_plan, rank, axis),
        pipeline_plan.tasks(rank),
        pipeline_plan.frequencies.runs,
    )
    parts = [(tasks[0], pipeline_plan.once("weights"))]
    if len(tasks) > 1:
        parts += [(task, run) for run, task in itertools.product(runs, tasks[1:-1])]
        parts += [(tasks[-1], pipeline_plan.once("results"))]
    if pipeline_plan.frequencies.hands_over:  # every run's forward must come before any backward
        parts.sort(key=lambda part: part[0][0][0] not in ("weights", "F"))
    for number, (task, run) in enumerate(parts):
        for work in task:
            writer.write(work, Section(*work, number, run))
    writer.graph.output(tuple(writer.emits))
    return writer.graph


class _Writer:
    def __init__(self, pipeline_plan: PipelinePlan, rank: int, axis: str) -> None:
        self.graph = fx.Graph()
        self.emits: list[fx.Node] = []
        self._pipeline_plan, self._rank, self._axis = pipeline_plan, rank, axis
        self._values: dict[fx.Node, fx.Node] = {}  # the latest copy of each node
        self._of_run: dict[range, dict[fx.Node, fx.Node]] = defaultdict(dict)  # its forward's copies
        self._sends: list[fx.Node] = []

    def write(self, work: StageAction, when: Section) -> None:
        """Add the nodes of `work` for the run of microbatches that `when` has."""
        pipeline_plan, key = self._pipeline_plan, (work, when.microbatches)
        self._values.update(self._of_run[when.microbatches])
        due = {
            value: number
            for number in pipeline_plan.awaited[key]
            for value in pipeline_plan.transfers[number].values
        }
        if work[0] == "results":  # outputs come last, after all that they wait for
            self._receive(list(due), when, due)
            for send in self._sends:
                node_info = info(send).but(
                    type=(), section=when._replace(microbatches=section(send).microbatches)
                )
                call(self.graph, collectives.wait, (send,), node_info)
        for node, microbatches in pipeline_plan.nodes[key]:
            self._receive(node.all_input_nodes if due else [], when, due)
            own = when if microbatches == when.microbatches else when._replace(microbatches=microbatches)
            self._values[node] = self._copy(node, own)
        self._receive(list(due), when, due)  # for later runs
        for number in pipeline_plan.sent[key]:
            values = [self._values[value] for value in pipeline_plan.transfers[number].values]
            self._sends.append(self._start(number, values, when))
        if work[0] == "F" and pipeline_plan.frequencies.hands_over:
            every = pipeline_plan.frequencies.every
            self._of_run[when.microbatches] = {
                node: copy for node, copy in self._values.items() if node in every
            }

    def _copy(self, node: fx.Node, when: Section) -> fx.Node:
        node_info = info(node).but(section=when)
        if node.op == "placeholder":
            return set_info(self.graph.placeholder(node.name), node_info)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if node.target is markers.collect and node in self._values:
            args = (*args, self._values[node])
        copy = call(self.graph, node.target, args, node_info, kwargs)  # type: ignore[arg-type]
        if node.target is markers.emit:
            self.emits.append(copy)
        return copy

    def _start(self, number: int, values: list[fx.Node], when: Section) -> fx.Node:
        transfer = self._pipeline_plan.transfers[number]
        sends = transfer.sender == self._rank
        collective = Collective(
            "send" if sends else "recv",
            (self._axis,),
            params=tuple(filter(None, map(parameter_behind, transfer.values))),
            peer=transfer.reader if sends else transfer.sender,
            transfer=number,
        )
        when = when._replace(microbatches=transfer.microbatches)
        node_info = info(transfer.values[-1]).beside(None, collective=collective, section=when)
        return call(self.graph, collectives.start, values, node_info)

    def _receive(self, wanted: list[fx.Node], when: Section, due: dict[fx.Node, int]) -> None:
        """Wait for those of `wanted` that are due, and take all that comes with them out of `due`."""
        for number in dict.fromkeys(due[value] for value in wanted if value in due):
            recv, values = self._start(number, [], when), self._pipeline_plan.transfers[number].values
            own = section(recv) if when.kind in SCHEDULED else when
            node_info = info(recv).but(type=tuple(map(tensor_type, values)), section=own)
            wait = call(self.graph, collectives.wait, (recv,), node_info)
            for index, value in enumerate(values):
                node_info = info(value).but(port=None, assignment=None, collective=None, section=own)
                self._values[value] = call(self.graph, operator.getitem, (wait, index), node_info)
                del due[value]
