"""Merge collectives into buckets, make them asynchronous, and wait for each as late as is safe.

Needs a scheduled graph; leaves no `communicate` nodes. Only collectives and the cheap steps around them
move. The graph says when each gradient is ready, so the buckets are right from the first step.

    a = all_reduce(g1); ...; b = all_reduce(g2)   =>   ...; h = start(g1, g2); ...; a, b = wait(h)
"""

from __future__ import annotations

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace

from torch import fx

from shardfx.compiler.ir import collectives, markers
from shardfx.compiler.ir.edit import descendants, hoist, sink, sink_past
from shardfx.compiler.ir.graph import body, call, info, outputs, placeholders, section, tensor_type, update
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.queries import collective_of, parameter_behind
from shardfx.compiler.spec import Bucket
from shardfx.passes.communication.plan_times import carried_bytes, shard_bytes

_DEFAULT_BYTES = 25 * 2**20
# By default a bucket holds at most 1 / this of the model, so that there is compute left to overlap it.
_DEFAULT_DIVISOR = 4
# The last buckets of gradients shrink to this, since there is little compute left to hide them.
_LAST_BYTES = 2**20
# Activation collectives are merged only while latency, not bandwidth, decides their time.
_SMALL_BYTES = 64 * 2**10


def is_negligible(nbytes: int, other_bytes: int) -> bool:
    """Whether a bucket takes no memory to speak of beside another, like a final norm's beside a layer's."""
    return 256 * nbytes <= other_bytes


def plan_buckets(sizes: Sequence[int], limit_bytes: int) -> list[list[int]]:
    """Return consecutive runs of items that stay within the limit. An item above it stands alone."""
    buckets: list[list[int]] = []
    total = 0
    for index, size in enumerate(sizes):
        if not buckets or not limit_bytes or total + size > limit_bytes:
            buckets.append([])
            total = 0
        buckets[-1].append(index)
        total += size
    return buckets


def plan_layer_buckets(
    sizes: Sequence[int],
    layers: Sequence[str],
    limit_bytes: int,
    shared_bytes: int,
    whole_layers: bool = False,
) -> list[list[int]]:
    """Return buckets that end where layers do, so that repeated layers get the same program.

    Several layers share a bucket only while it stays within `shared_bytes`.
    """
    parts = list[list[int]]()
    for layer, indices in itertools.groupby(range(len(sizes)), layers.__getitem__):
        run = list(indices)
        pieces = plan_buckets([sizes[index] for index in run], limit_bytes)
        parts += [run] if whole_layers and layer else [[run[at] for at in piece] for piece in pieces]
    merged = plan_buckets([sum(sizes[index] for index in part) for part in parts], shared_bytes)
    return [[index for at in bucket for index in parts[at]] for bucket in merged]


def bucket(graph: fx.Graph, option: Bucket | None, on_gpu: bool, offloaded: Collection[str] = ()) -> None:
    """Merge collectives into buckets, and place their waits.

    On a GPU a layer is one bucket by default, because each launch's latency grows with the ranks.
    """
    stored_bytes = sum(shard_bytes(node) for node in placeholders(graph) if parameter_behind(node))
    role = defaultdict(list)
    for node in body(graph):
        if node.target is markers.communicate:
            role[collective_of(node).role].append(node)
    busy_links = {collective_of(node).axes for node in role["activation"] if info(node).half is not None}

    def buckets(nodes: Iterable[fx.Node]) -> list[list[fx.Node]]:
        runs = _alike(nodes, on_gpu)
        return [part for run in runs for part in _fill(run, option, stored_bytes, on_gpu, busy_links)]

    small_bytes = min(_SMALL_BYTES, option.limit_bytes or 0) if option else _SMALL_BYTES
    for half in (None, 0, 1):
        own = [node for node in role["activation"] if info(node).half == half]
        for members in _independent(own, small_bytes):
            _wait_at_first_use(_merge(members, at_first=False))
    for level in _levels(role["weight"], upward=True):
        for members in buckets(level):
            _wait_at_first_use(_merge(members, at_first=True))
    for level in _levels(role["gradient"], upward=False):
        waits = [_merge(members, at_first=False) for members in buckets(level)]
        _place_gradient_waits(graph, waits, offloaded)


def channel(node: fx.Node, any_dtype: bool = False) -> Hashable:
    """Return a key that is equal for collectives that do the same thing to different tensors."""
    collective = collective_of(node)
    if collective.ragged:
        return node
    dtype = None if any_dtype else tensor_type(node.all_input_nodes[0]).dtype
    return (
        collective.kind,
        collective.axes,
        collective.reduction,
        collective.shift,
        collective.unreduced,
        dtype,
    )


def _alike(nodes: Iterable[fx.Node], on_gpu: bool) -> list[list[fx.Node]]:
    runs = defaultdict(list)
    for node in sorted(nodes):
        node_info, when = info(node), section(node)
        # A gather only moves bytes, so a layer's fp32 norms can share the launch of its bf16 weights.
        any_dtype = on_gpu and collective_of(node).kind == "all_gather"
        key = channel(node, any_dtype), node_info.stage, when.task, when.microbatches, node_info.phase
        runs[key, _next_send(node)].append(node)
    return list(runs.values())


def _next_send(node: fx.Node) -> fx.Node | None:
    """Return the first send to another stage that needs a reduced gradient.

    Nothing may be delayed past it, because all stages rely on the order of their transfers.
    """
    if collective_of(node).role != "gradient":
        return None
    starts = (user for user in descendants([node], lambda _: True) if user.target is collectives.start)
    return min((start for start in starts if collective_of(start).kind == "send"), default=None)


def _fill(
    nodes: list[fx.Node], option: Bucket | None, stored_bytes: int, on_gpu: bool, busy_links: set[Axes]
) -> list[list[fx.Node]]:
    sizes, collective = list(map(carried_bytes, nodes)), collective_of(nodes[0])
    if option:
        limit_bytes = shared_bytes = option.limit_bytes or 0
    else:
        limit_bytes = shared_bytes = min(_DEFAULT_BYTES, max(sum(sizes), stored_bytes) // _DEFAULT_DIVISOR)
        if collective.role != "gradient" or collective.kind == "reduce_scatter":
            shared_bytes = 0  # a gathered weight or an unscattered gradient is extra memory while it waits
        elif collective.axes in busy_links:
            shared_bytes = _LAST_BYTES  # the halves' activations would queue behind a larger bucket

    def cut(part: Sequence[int], most_bytes: int) -> list[list[int]]:
        own, layers = [sizes[at] for at in part], [info(nodes[at]).layer for at in part]
        pieces = plan_layer_buckets(
            own, layers, most_bytes, min(most_bytes, shared_bytes), on_gpu and not option
        )
        return [[part[at] for at in piece] for piece in pieces]

    parts = cut(range(len(nodes)), limit_bytes)
    if collective.role == "gradient" and not option:
        parts = _taper(parts, sizes, cut)
    return [[nodes[at] for at in part] for part in parts]


def _taper(
    parts: Sequence[list[int]], sizes: Sequence[int], cut: Callable[[Sequence[int], int], list[list[int]]]
) -> list[list[int]]:
    """Cut `parts` again, from the end, so that no bucket is larger than all that follow it."""
    tapered, later_bytes = list[list[int]](), 0
    for part in reversed(parts):
        while part:
            limit_bytes = max(_LAST_BYTES, later_bytes)
            last = cut(part[::-1], limit_bytes)[0][::-1]
            tapered.append(last)
            # An embedding's gradient is far above the limit, and has no compute to hide an earlier bucket.
            later_bytes += min(2 * limit_bytes, sum(sizes[at] for at in last))
            part = part[: -len(last)]
    return tapered[::-1]


def _levels(nodes: list[fx.Node], upward: bool) -> list[list[fx.Node]]:
    """Sort chained collectives so that none depends on another of its level.

    Gradients count from the start of their chain, and weights, with `upward`, from its end.
    """
    members, depth = set(nodes), defaultdict[fx.Node, int](int)
    levels = defaultdict(list)
    order = body(nodes[0].graph) if nodes else []
    for node in reversed(order) if upward else order:
        level = max((depth[other] for other in (node.users if upward else node.all_input_nodes)), default=0)
        depth[node] = level + (node in members)
        if node in members:
            levels[level].append(node)
    return [levels[level] for level in sorted(levels)]


def _independent(nodes: list[fx.Node], limit_bytes: int) -> list[list[fx.Node]]:
    """Group small collectives whose results are not used before the last of them starts."""
    groups: list[list[fx.Node]] = []
    for node in nodes:
        group = groups[-1] if groups else []
        if (
            group
            and (channel(node), section(node)) == (channel(group[0]), section(group[0]))
            and sum(map(carried_bytes, [*group, node])) <= limit_bytes
            and all(user > node for member in group for user in member.users)
        ):
            group.append(node)
        else:
            groups.append([node])
    return groups


def _merge(members: list[fx.Node], at_first: bool) -> fx.Node:
    """Replace `members` by one start and its wait, where the first or the last of them was."""
    graph, anchor = members[0].graph, min(members) if at_first else max(members)
    values = [value for member in members for value in member.all_input_nodes]
    if at_first:
        hoist(values, anchor)
    else:
        sink_past([user for member in members for user in member.users], anchor)
    params = tuple(dict.fromkeys(name for member in members for name in collective_of(member).params))
    near = info(anchor)
    node_info = near.beside(None, collective=replace(collective_of(anchor), params=params))
    with graph.inserting_before(anchor):
        start = call(graph, collectives.start, values, node_info)
        wait = call(graph, collectives.wait, (start,), node_info.but(type=tuple(map(tensor_type, members))))
        for index, member in enumerate(members):
            result = info(member).but(collective=None, section=near.section)
            member.replace_all_uses_with(call(graph, operator.getitem, (wait, index), result))
    for member in members:
        graph.erase_node(member)
    return wait


def _users(wait: fx.Node) -> list[fx.Node]:
    return [user for result in wait.users for user in result.users]


def _wait_at_first_use(wait: fx.Node) -> None:
    first = min(_users(wait))
    if _may_go_before(wait, first):
        sink([wait], first)
    elif (last := _end_of_task(wait)) not in wait.users:
        sink_past([wait], last)


def _may_go_before(wait: fx.Node, anchor: fx.Node) -> bool:
    """Whether no other microbatch runs in between. They run between two tasks, but not after the last."""
    own, end = section(wait), section(wait.graph.output_node().prev)
    return own.task == section(anchor).task or own.microbatches == end.microbatches


def _end_of_task(node: fx.Node) -> fx.Node:
    while section(node.next).task == section(node).task:
        node = node.next
    return node


def _place_gradient_waits(graph: fx.Graph, waits: list[fx.Node], offloaded: Collection[str]) -> None:
    """Wait just before the next bucket starts if that frees memory or feeds more work, else at the end."""
    end = outputs(graph)[0]
    later_starts: dict[Hashable, list[fx.Node]] = defaultdict(list)  # the nearest last
    for wait in sorted(waits, reverse=True):
        start, collective = wait.all_input_nodes[0], collective_of(wait)
        urgent = collective.kind == "reduce_scatter" or any(name in offloaded for name in collective.params)
        urgent |= any(user.target is not markers.emit for user in _users(wait))
        larger = (
            later
            for later in reversed(later_starts[channel(start)])
            if not is_negligible(_bucket_bytes(later), _bucket_bytes(start))
        )
        anchor = min(next(larger, end) if urgent else end, _next_send(wait) or end)
        if _may_go_before(wait, anchor):
            sink([wait], anchor)
        else:
            _wait_in_the_next_action(wait)
        later_starts[channel(start)].append(start)


def _bucket_bytes(start: fx.Node) -> int:
    return sum(map(shard_bytes, start.all_input_nodes))


def _wait_in_the_next_action(wait: fx.Node) -> None:
    last = _end_of_task(wait)
    beyond, late = last.next, section(last)._replace(shift=1)
    for node in sorted(descendants([wait], lambda node: node < beyond)):
        beyond.prepend(update(node, section=late._replace(microbatches=section(node).microbatches)))
