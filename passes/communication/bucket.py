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
from shardfx.compiler.ir.queries import collective_of, parameter_behind
from shardfx.compiler.spec import Bucket
from shardfx.passes.communication.plan_times import shard_bytes

DEFAULT_LIMIT_BYTES = 25 * 2**20
# By default a bucket holds at most 1 / this of the model, so that there is compute left to overlap it.
_DEFAULT_DIVISOR = 4
# The last buckets of gradients shrink to this, since there is little compute left to hide them.
_LAST_BYTES = 2**20
# Activation collectives are merged only while latency, not bandwidth, decides their time.
_SMALL_BYTES = 64 * 2**10
# A bucket of gradients does not wait for the one before it, if it has at most 1 / this of that one's bytes.
_NEGLIGIBLE_DIVISOR = 256


def plan_buckets(sizes: Sequence[int], limit_bytes: int) -> list[list[int]]:
    """Consecutive runs of items that stay within the limit. An item above it stands alone."""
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
    across_layers: bool,
    whole_layers: bool = False,
) -> list[list[int]]:
    """Buckets that end where layers do, so that repeated layers get the same program."""
    runs = [list(run) for _, run in itertools.groupby(range(len(sizes)), layers.__getitem__)]
    parts = [
        [run[at] for at in part]
        for run in runs
        for part in (
            [range(len(run))]
            if whole_layers and layers[run[0]]
            else plan_buckets([sizes[i] for i in run], limit_bytes)
        )
    ]
    if not across_layers:
        return parts
    merged = plan_buckets([sum(sizes[index] for index in part) for part in parts], limit_bytes)
    return [[index for at in bucket for index in parts[at]] for bucket in merged]


def bucket(graph: fx.Graph, option: Bucket | None, on_gpu: bool, offloaded: Collection[str] = ()) -> None:
    """On a GPU a layer is one bucket by default, because each launch's latency grows with the ranks."""
    stored_bytes = sum(_bytes(node) for node in placeholders(graph) if parameter_behind(node))
    role = defaultdict(list)
    for node in body(graph):
        if node.target is markers.communicate:
            role[collective_of(node).role].append(node)

    def buckets(nodes: Iterable[fx.Node]) -> list[list[fx.Node]]:
        return [part for run in _alike(nodes, on_gpu) for part in _fill(run, option, stored_bytes, on_gpu)]

    small_bytes = min(_SMALL_BYTES, option.limit_bytes or 0) if option else _SMALL_BYTES
    for half in (None, 0, 1):
        for members in _independent([it for it in role["activation"] if info(it).half == half], small_bytes):
            _wait_at_first_use(_merge(members, at_first=False))
    for level in _levels(role["weight"], upward=True):
        for members in buckets(level):
            _wait_at_first_use(_merge(members, at_first=True))
    for level in _levels(role["gradient"], upward=False):
        _place_gradient_waits(
            graph, [_merge(members, at_first=False) for members in buckets(level)], offloaded
        )


def channel(node: fx.Node, any_dtype: bool = False) -> Hashable:
    """Equal for collectives that do the same thing to different tensors."""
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


def _bytes(node: fx.Node) -> int:
    """The most that one rank holds of the node or of its operand."""
    kind = tensor_type(node)
    layouts = [info(value).layout for value in (node, *node.all_input_nodes)]
    return max(layout.largest_numel(kind.shape) for layout in layouts) * kind.dtype.itemsize


def _alike(nodes: Iterable[fx.Node], on_gpu: bool) -> list[list[fx.Node]]:
    runs = defaultdict(list)
    for node in sorted(nodes):
        node_info, when = info(node), section(node)
        # A gather only moves bytes, so a layer's fp32 norms can share the launch of its bf16 weights.
        any_dtype = on_gpu and collective_of(node).kind == "all_gather"
        runs[channel(node, any_dtype), node_info.stage, when.task, when.microbatches, node_info.phase].append(
            node
        )
    return list(runs.values())


def _fill(
    nodes: list[fx.Node], option: Bucket | None, stored_bytes: int, on_gpu: bool
) -> list[list[fx.Node]]:
    sizes, collective = [_bytes(node) for node in nodes], collective_of(nodes[0])
    if option:
        limit_bytes, across_layers = option.limit_bytes or 0, True
    else:
        limit_bytes = min(DEFAULT_LIMIT_BYTES, max(sum(sizes), stored_bytes) // _DEFAULT_DIVISOR)
        # A gathered weight or an unscattered gradient is extra memory for as long as its bucket lives.
        across_layers = collective.role == "gradient" and collective.kind != "reduce_scatter"

    def cut(part: Sequence[int], most_bytes: int) -> list[list[int]]:
        own, layers = [sizes[at] for at in part], [info(nodes[at]).layer for at in part]
        found = plan_layer_buckets(own, layers, most_bytes, across_layers, whole_layers=on_gpu and not option)
        return [[part[at] for at in piece] for piece in found]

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
    members, depth = set(nodes), dict[fx.Node, int]()
    levels = defaultdict(list)
    order = body(nodes[0].graph) if nodes else []
    for node in reversed(order) if upward else order:
        found = [depth[other] for other in (node.users if upward else node.all_input_nodes) if other in depth]
        if node in members:
            levels[max(found, default=0)].append(node)
        if found or node in members:
            depth[node] = max(found, default=0) + (node in members)
    return [levels[level] for level in sorted(levels)]


def _independent(nodes: list[fx.Node], limit_bytes: int) -> list[list[fx.Node]]:
    """Group small collectives whose results are not used before the last of them starts."""
    groups: list[list[fx.Node]] = []
    for node in nodes:
        group = groups[-1] if groups else []
        if (
            group
            and (channel(node), section(node)) == (channel(group[0]), section(group[0]))
            and sum(map(_bytes, [*group, node])) <= limit_bytes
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
    """Other microbatches run between two tasks, but none after the last one."""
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
        start = wait.all_input_nodes[0]
        urgent = collective_of(wait).kind == "reduce_scatter" or any(
            user.target is not markers.emit for user in _users(wait)
        )
        urgent |= any(name in offloaded for name in collective_of(wait).params)
        # A final norm's bucket comes right after the head's, and takes no memory to speak of.
        larger = (
            later
            for later in reversed(later_starts[channel(start)])
            if _bucket_bytes(later) * _NEGLIGIBLE_DIVISOR > _bucket_bytes(start)
        )
        anchor = next(larger, end) if urgent else end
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
