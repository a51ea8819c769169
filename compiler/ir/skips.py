"""Modules that a call skips at random, as with layerdrop.

The graph runs each of them, and keeps its input or its output by a draw. What one process would leave
untouched, such as a skipped layer's `.grad`, the host finds by making the same draws, and drops.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx

from shardfx.compiler.ir.graph import Port, outputs


@dataclass(frozen=True)
class Reach:
    """What a value is computed from, as far back as the nearest skippable modules."""

    grads: frozenset[Port]  # of the parameters and inputs that it reads
    gates: frozenset[int]


@dataclass(frozen=True)
class Gate:
    """The choice between a module's input and its output."""

    skipped: Reach
    taken: Reach
    buffers: frozenset[Port]  # that the module changes


@dataclass(frozen=True)
class Skips:
    modules: tuple[str, ...]
    draws: fx.Graph  # from the call's key, on the host, to whether each module is skipped
    gates: tuple[Gate, ...]
    results: Reach

    def untouched(self, key: Tensor) -> set[Port]:
        """Return the outputs that a call with this random key lacks, because it skips their layers."""
        values: dict[fx.Node, Any] = {}
        for node in self.draws.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*args, **kwargs) if callable(node.target) else key
        return self.without([bool(values[node]) for node in outputs(self.draws)])

    def without(self, skipped: Sequence[bool]) -> set[Port]:
        live, waiting = set(self.results.grads), set(self.results.gates)
        # A gate reaches only earlier ones.
        for number, gate in reversed(list(enumerate(self.gates))):
            if number in waiting:
                reach = gate.skipped if skipped[number] else gate.taken
                live |= reach.grads
                waiting |= reach.gates
        dead = {port for gate in self.gates for port in gate.skipped.grads | gate.taken.grads} - live
        return dead.union(*(gate.buffers for gate, skip in zip(self.gates, skipped, strict=True) if skip))
