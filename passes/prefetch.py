"""Start each gather of weights some buckets before its use. Waits stay where they are.

In backward, with G a gather, c its bucket's gradient computation and R their reduction:

    off    G0 c0 R0 G1 c1 R1 G2 c2 R2
    post   G0 c0 G1 R0 c1 G2 R1 c2 R2
    pre    G0 G1 c0 G2 R0 c1 R1 c2 R2
"""

from __future__ import annotations

import bisect
from collections import defaultdict

from torch import fx

from shardfx.compiler import exchange
from shardfx.compiler.graph import body, info
from shardfx.compiler.spec import Prefetch
from shardfx.passes.bucket import channel, collective_of
from shardfx.passes.edit import hoist


def prefetch(graph: fx.Graph, option: Prefetch) -> None:
    gathers, reductions = defaultdict(list), []
    for node in body(graph):
        if node.target is exchange.start:
            collective = collective_of(node)
            if collective.cargo == "gradient":
                reductions.append(node)
            elif collective.cargo == "weight" and not _feeds_another(node):
                gathers[channel(node)].append(node)
    for starts in gathers.values():
        turns = _turns(starts, reductions)
        for index, start in enumerate(starts):
            backward = info(start).origin.phase == "backward"
            ahead = option.backward if backward else option.forward
            if not ahead:
                continue
            anchor = turns[max(0, index - ahead + (backward and option.at == "post"))]
            if index and anchor < starts[index - 1]:
                anchor = starts[index - 1].next
            hoist([start], anchor)


def _wait(start: fx.Node) -> fx.Node:
    return next(iter(start.users))


def _feeds_another(start: fx.Node) -> bool:
    """Whether this is an early step of a weight's route. It moves along with the last one."""
    users = [user for result in _wait(start).users for user in result.users]
    return all(user.target is exchange.start and collective_of(user).cargo == "weight" for user in users)


def _turns(starts: list[fx.Node], reductions: list[fx.Node]) -> list[fx.Node]:
    """Where each bucket's turn begins: at the reduction that ends the turn before, or else at its wait."""
    turns = [_wait(start) for start in starts]
    for index in range(1, len(starts)):
        before = starts[index - 1]
        low, high = (bisect.bisect(reductions, node) for node in (_wait(before), starts[index]))
        params = set(collective_of(before).params)
        own = (node for node in reductions[low:high] if params.intersection(collective_of(node).params))
        turns[index] = next(own, turns[index])
    return turns
