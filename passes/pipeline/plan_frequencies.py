"""Decide when each node runs: for every microbatch, once with the first, or once with the last.

The microbatch index is a mesh axis, so layouts already say which nodes depend on it. What follows a
`collect` must wait for the last microbatch. If every microbatch needs such a value, the model mixes
samples, and there is no order in which to run it, unless only backward does and it is `final_total`.
"""

from __future__ import annotations

import bisect
import itertools
from dataclasses import dataclass

from torch import fx

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir import markers
from shardfx.compiler.ir.accumulators import final_total
from shardfx.compiler.ir.edit import ancestors
from shardfx.compiler.ir.graph import body, info, is_getitem, phase
from shardfx.compiler.ir.mesh import MICROBATCH, Mesh
from shardfx.compiler.ir.queries import is_cast, is_view, parameter_behind


@dataclass(frozen=True)
class RunFrequencies:
    every: frozenset[fx.Node]
    late: frozenset[fx.Node]
    runs: tuple[range, ...]  # of microbatches that are alike on every rank

    @property
    def last(self) -> int:
        return self.runs[-1][-1]

    @property
    def hands_over(self) -> bool:
        """Whether backward reads a value of the last microbatch's forward."""
        return any(node.target is final_total for node in self.late)

    def run_of(self, microbatch: int) -> range:
        return self.runs[bisect.bisect(self.runs, microbatch, key=lambda run: run.stop)]

    def of(self, node: fx.Node) -> list[tuple[range, range]]:
        """The runs in which `node` runs, each with those of its microbatches that it runs for."""
        microbatches = self.runs if node.target is markers.collect else self.finished(node)
        return [(self.run_of(subset[0]), subset) for subset in microbatches]

    def finished(self, node: fx.Node) -> tuple[range, ...]:
        """The microbatches after which `node` has a value for others to read, in runs."""
        once = (
            self.last if node in self.late else 0 if node.op == "placeholder" else info(node).microbatch or 0
        )
        return self.runs if node in self.every else (range(once, once + 1),)


def plan_frequencies(graph: fx.Graph, mesh: Mesh, regather: bool) -> RunFrequencies:
    every: set[fx.Node] = set()
    late: dict[fx.Node, fx.Node] = {}  # with the `collect` that each waits for
    regathered: set[fx.Node] = set()
    for node in body(graph):
        inputs, per_microbatch = node.all_input_nodes, is_per_microbatch(node)
        awaited = next(
            (late[value] for value in inputs if value in late and value.target is not final_total), None
        )
        if awaited and per_microbatch:
            error = _mixes_samples(awaited, only_in_backward=phase(awaited) != phase(node))
            error.mixes_samples = True
            raise error
        if awaited or node.target is markers.collect:
            late[node] = awaited or node
        elif per_microbatch or (is_getitem(node) and inputs[0] in every):
            every.add(node)
        elif regather and _fetches_weight(node, regathered):
            regathered.add(node)
    repeated = ancestors((value for node in every for value in node.all_input_nodes), regathered.__contains__)
    return RunFrequencies(frozenset(every | repeated), frozenset(late), _runs(graph, mesh))


def is_per_microbatch(node: fx.Node) -> bool:
    node_info = info(node)
    return MICROBATCH in (node_info.assignment.axes if node_info.assignment else node_info.layout.axes)


def _runs(graph: fx.Graph, mesh: Mesh) -> tuple[range, ...]:
    infos = list(map(info, body(graph)))
    copied = any(node_info.microbatch for node_info in infos)
    splits = {
        split for node_info in infos for _, split in node_info.layout.splits if MICROBATCH in split.axes
    }

    def sizes(microbatch: int) -> object:
        return (
            microbatch if copied else [split.shard_sizes_at(mesh, MICROBATCH, microbatch) for split in splits]
        )

    groups = (list(group) for _, group in itertools.groupby(range(mesh.size(MICROBATCH)), sizes))
    return tuple(range(group[0], group[-1] + 1) for group in groups)


def _fetches_weight(node: fx.Node, regathered: set[fx.Node]) -> bool:
    collective = info(node).collective
    if collective:
        return collective.role == "weight"
    if not (is_view(node) or is_cast(node) or node.target is markers.shard):
        return False
    source = node.all_input_nodes[0]
    return source in regathered or (source.op == "placeholder" and bool(parameter_behind(source)))


def _mixes_samples(collect: fx.Node, only_in_backward: bool) -> CompileError:
    culprit = collect
    if not info(collect.all_input_nodes[0]).layout.partial_axes:  # a join: blame the op that needs all rows
        while info(culprit).assignment is None and culprit.users:
            culprit = next(iter(culprit.users))
    assignment = info(culprit).assignment
    if assignment and not assignment.has_rule:
        return CompileError(
            f"{info(culprit).origin} has no sharding rule, so it may mix samples and cannot run in "
            "microbatches.\nGive it a rule with shardfx.register_rule, remove the microbatches statement, or "
            "write `microbatches N exact=false` to treat each microbatch as a batch of its own."
        )
    if only_in_backward:
        return CompileError(
            f"{info(culprit).origin} mixes samples: each row's gradient depends on the other rows, as under "
            "a balance loss. The full batch's numbers need every forward before the first backward.\n"
            "Write `pipeline AXIS schedule=gpipe`, where the axis may have size 1, or write `microbatches N "
            "exact=false` to treat each microbatch as a batch of its own."
        )
    return CompileError(
        f"{info(culprit).origin} mixes samples: each row's result depends on the other rows, so "
        "microbatches cannot give the full batch's numbers.\n"
        "Remove the microbatches statement, put such layers in eval mode, or write `microbatches N "
        "exact=false` to treat each microbatch as a batch of its own."
    )
