"""Start each gather of weights some buckets before its use. Waits stay where they are.

The first gathers of a task start during the action before it.

In backward, with G a gather, c its bucket's gradient computation and R their reduction:

    off    G0 c0 R0 G1 c1 R1 G2 c2 R2
    post   G0 c0 G1 R0 c1 G2 R1 c2 R2
    pre    G0 G1 c0 G2 R0 c1 R1 c2 R2
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict

from torch import fx

from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.edit import ancestors, hoist, join_section
from shardfx.compiler.ir.graph import body, info, section, tensor_type, update
from shardfx.compiler.ir.queries import collective_of
from shardfx.compiler.spec import Prefetch
from shardfx.passes.communication.bucket import channel, is_negligible


def prefetch(graph: fx.Graph, option: Prefetch) -> None:
    gathers, reductions = defaultdict(list), []
    nodes = body(graph)
    work = dict(zip(nodes, itertools.accumulate(map(flops, nodes)), strict=True))
    mixed = any(_gathers_several_dtypes(node) for node in nodes if node.target is collectives.start)
    for node in nodes:
        if node.target is collectives.start:
            collective = collective_of(node)
            if collective.role == "gradient":
                reductions.append(node)
            elif collective.role == "weight" and not _feeds_another(node):
                gathers[channel(node, any_dtype=mixed), section(node).task].append(node)
    for starts in gathers.values():
        turns, counted = _turns(starts, reductions), _counted_buckets(starts, work)
        for index, start in enumerate(starts):
            backward = info(start).phase == "backward"
            ahead = option.backward if backward else option.forward
            if not ahead:
                continue
            earlier = counted[: bisect.bisect_left(counted, index)][-ahead:]
            if len(earlier) < ahead and section(start).task and _start_early(start):
                continue
            turn = earlier[0] + (backward and option.at == "post") if len(earlier) == ahead else 0
            anchor = turns[turn]
            if index and anchor < starts[index - 1]:
                anchor = starts[index - 1].next
            hoist([start], anchor)


def _gathers_several_dtypes(start: fx.Node) -> bool:
    dtypes = {tensor_type(value).dtype for value in start.all_input_nodes}
    return collective_of(start).kind == "all_gather" and len(dtypes) > 1


def _start_early(start: fx.Node) -> bool:
    """Move a gather out of its task, if it needs nothing but parameters."""
    needed, task = ancestors([start], lambda node: node.op != "placeholder"), section(start).task
    received = (collective_of(node).peer is not None for node in needed if info(node).collective)
    if any(section(node).task != task for node in needed) or any(received):
        return False
    first = start
    while section(first.prev).task == task and section(first.prev).shift >= 0:
        first = first.prev
    for node in sorted(needed):
        if node is first:
            first = first.next
        elif section(node).shift < 0:
            continue
        else:
            first.prepend(node)
        update(join_section(node, first), section=section(node)._replace(shift=-1))
    return True


def _counted_buckets(starts: list[fx.Node], work: dict[fx.Node, int]) -> list[int]:
    """Return the buckets that count as a step ahead. A bias or a lone norm hides no gather."""
    sizes = [sum(tensor_type(value).nbytes for value in start.all_input_nodes) for start in starts]
    done, largest = [work[_wait(start)] for start in starts], max(sizes)
    return [
        at
        for at in range(len(starts) - 1)
        if (done[at + 1] > done[at] or 2 * sizes[at] > largest)
        and not is_negligible(sizes[at], sizes[at + 1])
    ]


def _wait(start: fx.Node) -> fx.Node:
    return next(iter(start.users))


def _feeds_another(start: fx.Node) -> bool:
    """Whether this is an early step of a weight's route. It moves along with the last one."""
    users = [user for result in _wait(start).users for user in result.users]
    return all(user.target is collectives.start and collective_of(user).role == "weight" for user in users)


def _turns(starts: list[fx.Node], reductions: list[fx.Node]) -> list[fx.Node]:
    """Return where each bucket's turn begins: at the previous bucket's reduction, or else at its wait."""
    turns = [_wait(start) for start in starts]
    for index in range(1, len(starts)):
        before = starts[index - 1]
        low, high = (bisect.bisect(reductions, node) for node in (_wait(before), starts[index]))
        params = set(collective_of(before).params)
        own = (node for node in reductions[low:high] if params.intersection(collective_of(node).params))
        turns[index] = next(own, turns[index])
    return turns
