"""Put together the nodes of a layer that run for the same microbatches, so that they make few blocks.

Needs a localized graph. No node crosses a communication.

    every, first, every, last, every   =>   first, every, every, every, last
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable

from torch import fx

from shardfx.compiler.ir.graph import body, section
from shardfx.compiler.ir.queries import block_place


def group_repeats(graph: fx.Graph) -> None:
    for place, group in itertools.groupby(body(graph), _stretch):
        nodes = list(group)
        if place is None or len({section(node).microbatches for node in nodes}) == 1:
            continue
        turns: dict[fx.Node, tuple[int, int]] = {}
        for node in nodes:
            own = section(node).microbatches
            turns[node] = max(
                [
                    (own.start, own.stop),
                    *(turns[operand] for operand in node.all_input_nodes if operand in turns),
                ]
            )
        end = nodes[-1].next
        for node in sorted(nodes, key=turns.__getitem__):
            end.prepend(node)


def _stretch(node: fx.Node) -> Hashable:
    place = block_place(node)
    return place and (place[0]._replace(microbatches=range(0)), place[1])
