"""Follow a schedule, to turn one graph into a straight line for each rank of the pipeline.

Needs stages and single communication steps. Leaves a copy of a node for each microbatch that it runs
for, and a send and a recv for what crosses ranks. A model without a pipeline is one stage on one rank.

Around the schedule's actions there are three more: `P` sends tied weights to their other users, `E` adds
totals from different stages, and `R` hands over the results.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.edit import ancestors
from shardfx.compiler.ir.graph import body, call, info, outputs, placeholders, set_info
from shardfx.compiler.ir.queries import parameter_behind
from shardfx.passes.pipeline.plan_repeats import Repeats
from shardfx.passes.pipeline.plan_schedule import Action, Schedule
from shardfx.passes.pipeline.unroll.transfers import Instance, StageGraph, Transfers

aten = torch.ops.aten
COMBINE = {"sum": aten.add.Tensor, "max": aten.maximum.default, "min": aten.minimum.default}


def unroll(graph: fx.Graph, repeats: Repeats, schedule: Schedule, axis: str) -> list[fx.Graph]:
    return _Unroller(graph, repeats, schedule, axis).run()


class _Unroller:
    def __init__(self, graph: fx.Graph, repeats: Repeats, schedule: Schedule, axis: str) -> None:
        self.graph, self.repeats, self.schedule = graph, repeats, schedule
        self.last = max(action.microbatch for action in schedule.actions[0])
        self.lines = [StageGraph() for _ in schedule.actions]
        self.post = Transfers(self.lines, axis)
        self.work: dict[tuple[str, int], list[fx.Node]] = defaultdict(list)
        for node, kind in self._kinds():
            self.work[kind, info(node).stage].append(node)
        self.readers = {node: self._readers(node) for node in graph.nodes if node.op != "output"}

    def run(self) -> list[fx.Graph]:
        self._enter()
        starts = self.schedule.start_times({"F": 1, "B": 1 if self.schedule.splits_backward else 2, "W": 1})
        for action in sorted(starts, key=starts.__getitem__):
            self._perform(action, str(action))
        for stage in reversed(range(len(self.schedule.owners))):
            self._perform(Action("E", stage, self.last), "E")
        return [self._leave(rank) for rank in range(len(self.lines))]

    def _kinds(self) -> Iterator[tuple[fx.Node, str]]:
        nodes = [node for node in body(self.graph) if node.target is not markers.emit]
        backward = {node for node in nodes if info(node).phase == "backward"}
        closing: set[fx.Node] = set()
        crossing = []
        for node in nodes:
            for value in node.all_input_nodes if node in backward else ():
                foreign = value in backward and info(value).stage != info(node).stage
                if value in closing or (foreign and value in self.repeats.late):
                    closing.add(node)
                elif foreign:
                    crossing.append(value)
        urgent = ancestors(crossing, backward.__contains__) if self.schedule.splits_backward else backward
        for node in nodes:
            yield (
                node,
                "E" if node in closing else "B" if node in urgent else "W" if node in backward else "F",
            )

    def _ranks(self, node: fx.Node) -> list[int]:
        """Where a node runs. Every rank has the inputs and buffers, and ends with the results."""
        port = info(node).port
        shared = port and port.kind not in ("param", "grad")
        if shared and (node.op == "placeholder" or node.target is markers.emit):
            return list(range(len(self.lines)))
        return [self.schedule.owners[info(node).stage]]

    def _readers(self, node: fx.Node) -> list[int]:
        """The other ranks that need a node's value."""
        wanting = {rank for user in node.users if user.op != "output" for rank in self._ranks(user)}
        return sorted(wanting.difference(self._ranks(node)))

    def _instance(self, node: fx.Node, microbatch: int) -> Instance:
        return node, microbatch if node in self.repeats.every else None

    def _enter(self) -> None:
        for rank, line in enumerate(self.lines):
            own = [node for node in placeholders(self.graph) if rank in self._ranks(node) and node.users]
            for node in own:
                facts = info(node).but(action="P")
                line.values[node, None] = set_info(line.graph.placeholder(node.name), facts)
            self._send(rank, [(node, None) for node in own], "P")
        for rank in range(len(self.lines)):
            self.post.receive_all(rank, "P")

    def _perform(self, action: Action, label: str) -> None:
        kind, stage, microbatch = action
        rank = self.schedule.owners[stage]
        line, made = self.lines[rank], []
        self.post.begin(rank, label)

        def read(value: fx.Node, at: int = microbatch) -> fx.Node:
            return self.post.read(rank, self._instance(value, at), label)

        for node in self.work[kind, stage]:
            facts = info(node)
            summing = node.target is markers.collect and self._is_sum(node)
            when = self.last if node in self.repeats.late else facts.microbatch or 0
            if not (summing or node in self.repeats.every or when == microbatch):
                continue
            facts = facts.but(microbatch=microbatch, action=label)
            if summing:
                term, total = read(node.all_input_nodes[0]), line.values.get((node, None))
                combine = COMBINE[info(node.all_input_nodes[0]).layout.reduction]
                # The first term stands as its own node, since later passes read layouts from nodes.
                target, terms = (combine, [total, term]) if total else (aten.alias.default, [term])
                copy = call(line.graph, target, terms, facts)
            elif node.target is markers.collect:
                pieces = [read(node.all_input_nodes[0], at) for at in range(self.last + 1)]
                copy = call(line.graph, markers.collect, pieces, facts)
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), read)
                copy = call(line.graph, node.target, args, facts, kwargs)  # type: ignore[arg-type]
            line.values[self._instance(node, microbatch)] = copy
            if not summing or microbatch == self.last:
                made.append(self._instance(node, microbatch))
        self._send(rank, made, label)

    @staticmethod
    def _is_sum(collect: fx.Node) -> bool:
        return info(collect).layout.pending != info(collect.all_input_nodes[0]).layout.pending

    def _send(self, rank: int, made: list[Instance], label: str) -> None:
        parcels = defaultdict(list)
        for instance in made:
            for reader in self.readers[instance[0]]:
                parcels[reader].append(instance)
        for reader in sorted(parcels):
            names = tuple(name for node, _ in parcels[reader] if (name := parameter_behind(node)))
            self.post.send(rank, reader, parcels[reader], label, names)

    def _leave(self, rank: int) -> fx.Graph:
        line = self.lines[rank]
        self.post.receive_all(rank, "R")
        self.post.finish(rank, "R")
        emits = []
        for node in outputs(self.graph):
            if rank in self._ranks(node):
                value = line.values[self._instance(node.all_input_nodes[0], self.last)]
                emits.append(call(line.graph, markers.emit, (value,), info(node).but(action="R")))
        line.graph.output(tuple(emits))
        return line.graph
