"""Cuts a program into the stretches of compute that a kernel compiler may fuse.

A stretch ends at every communication, so collectives stay where the passes put them. It also ends with
each block of the model and each action of the schedule, so that repeats come out equal and compile once.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from torch import fx

from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.graph import body, info, is_getitem


@dataclass(frozen=True)
class Region:
    """Calls that run as one. Both ends are listed in the order of first mention, which repeats share."""

    nodes: tuple[fx.Node, ...]
    inputs: tuple[fx.Node, ...]
    outputs: tuple[fx.Node, ...]

    @staticmethod
    def of(nodes: Sequence[fx.Node]) -> Region:
        inside = set(nodes)
        inputs = dict.fromkeys(it for node in nodes for it in node.all_input_nodes if it not in inside)
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        return Region(tuple(nodes), tuple(inputs), tuple(outputs))

    def structure(self) -> Hashable:
        """Equal for regions that compute the same function of their inputs."""
        numbers = {node: f"%{number}" for number, node in enumerate((*self.inputs, *self.nodes))}
        # By text, because 1, 1.0 and True are equal.
        calls = tuple(
            (node.target, repr(fx.map_arg((node.args, node.kwargs), numbers.__getitem__)))
            for node in self.nodes
        )
        return calls, tuple(numbers[node] for node in self.outputs)


def stretches(graph: fx.Graph) -> Iterator[tuple[bool, list[fx.Node]]]:
    """The graph's calls in consecutive runs, each with whether it is compute."""
    for place, nodes in itertools.groupby(body(graph), _place):
        yield place is not None, list(nodes)


def _place(node: fx.Node) -> Hashable:
    if is_getitem(node):
        return _place(node.all_input_nodes[0])
    facts = info(node)
    if node.target in (collectives.start, collectives.wait) or facts.port:
        return None
    return facts.action, facts.layer
