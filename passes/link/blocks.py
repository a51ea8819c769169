"""Cut a rank's graph into blocks at each communication, layer and section. Equal blocks are made once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import fx

from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.collectives import Exchange
from shardfx.compiler.ir.graph import Info, Origin, Phase, body, call, info, phase, section, set_info
from shardfx.compiler.ir.queries import block_place
from shardfx.compiler.ir.regions import Region
from shardfx.compiler.ir.schedule import Section
from shardfx.compiler.ir.sizes import HostInt


@dataclass(frozen=True)
class Template:
    """An instruction before it is given a microbatch: a call of a block, or else a start or a wait."""

    section: Section
    operands: tuple[fx.Node, ...]
    results: tuple[fx.Node | None, ...]
    block: int = 0
    integers: tuple[HostInt, ...] = ()
    origins: tuple[Origin, ...] = ()
    exchange: Exchange | None = None
    phase: Phase = "forward"
    waits: bool = False


class Cutter:
    def __init__(self) -> None:
        self.blocks: list[fx.Graph] = []
        self._numbers: dict[Hashable, int] = {}

    def cut(self, graph: fx.Graph) -> Iterator[Template]:
        for place, nodes in itertools.groupby(body(graph), block_place):
            if place is not None:
                yield self._call(Region.of(list(nodes)), place[0])
                continue
            for node in nodes:
                if node.target is collectives.start:
                    node_info, when, values = info(node), section(node), tuple(node.args)
                    yield Template(when, values, (node,), exchange=node_info.exchange, phase=node_info.phase)  # type: ignore[arg-type]
                elif node.target is collectives.wait:
                    yield _wait(node)

    def _call(self, region: Region, when: Section) -> Template:
        # Costs are worked out once a block, so all that they read counts.
        infos = tuple(
            (node_info.type, node_info.overwrites, node_info.phase, node_info.ragged)
            for node_info in map(info, region.nodes)
        )
        key = region.structure, infos, tuple(info(node).type for node in region.inputs)
        number = self._numbers.setdefault(key, len(self.blocks))
        if number == len(self.blocks):
            self.blocks.append(_block(region))
        origins = tuple(info(node).origin for node in region.nodes)
        return Template(when, region.inputs, region.outputs, number, region.integers, origins)


def _wait(node: fx.Node) -> Template:
    (start,) = node.all_input_nodes
    exchange, picks = info(start).exchange, {user.args[1]: user for user in node.users}
    assert exchange
    results = tuple(map(picks.get, range(len(exchange.tensor_specs) * (exchange.collective.kind != "send"))))
    return Template(section(node), (start,), results, exchange=exchange, waits=True)


def _block(region: Region) -> fx.Graph:
    graph = fx.Graph()
    copies: dict[Any, fx.Node] = {}

    def bare(node: fx.Node) -> Info:
        node_info = info(node)
        return Info(
            node_info.type,
            node_info.origin,
            moved_to=phase(node),
            overwrites=node_info.overwrites,
            ragged=node_info.ragged,
        )

    def inside(value: Any) -> Any:
        return copies[value] if isinstance(value, fx.Node | HostInt) else value

    for value in region.inputs:
        copies[value] = set_info(graph.placeholder(f"x{len(copies)}"), bare(value).but(overwrites=None))
    for integer in region.integers:
        copies[integer] = set_info(graph.placeholder(f"n{len(copies)}"), Info(None, Origin()))
    for node in region.nodes:
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), inside)
        copies[node] = call(graph, node.target, args, bare(node), kwargs)  # type: ignore[arg-type]
    graph.output(tuple(copies[node] for node in region.outputs))
    return graph
