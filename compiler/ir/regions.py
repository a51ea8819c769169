"""Calls of a graph taken as one function, so that repeats of it can be found and compiled once."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from shardfx.compiler.ir.digest import node_key
from shardfx.compiler.ir.sizes import HostInt


@dataclass(frozen=True)
class Region:
    """Both ends are listed in the order of first mention, which repeats share."""

    nodes: tuple[fx.Node, ...]
    inputs: tuple[fx.Node, ...]
    integers: tuple[HostInt, ...]
    outputs: tuple[fx.Node, ...]
    structure: Hashable  # equal for regions that compute the same function of their inputs and integers

    @staticmethod
    def of(nodes: Sequence[fx.Node]) -> Region:
        inside = {node: number for number, node in enumerate(nodes)}
        inputs: dict[fx.Node, int] = {}
        integers: dict[HostInt, int] = {}

        def name(value: Any) -> Any:
            if isinstance(value, fx.Node):
                return (
                    f"%{inside[value]}" if value in inside else f"%x{inputs.setdefault(value, len(inputs))}"
                )
            return f"%n{integers.setdefault(value, len(integers))}" if isinstance(value, HostInt) else value

        calls = tuple(node_key(node, name) for node in nodes)
        outputs = tuple(node for node in nodes if any(user not in inside for user in node.users))
        structure = calls, tuple(inside[node] for node in outputs)
        return Region(tuple(nodes), tuple(inputs), tuple(integers), outputs, structure)
