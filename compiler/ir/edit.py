"""Moving and copying nodes without breaking the order of their dependencies."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable

from torch import fx

from shardfx.compiler.ir.graph import Info, body, call, info, placeholders, remove_dead, set_info, update
from shardfx.compiler.ir.sizes import Bindings, at_hints, bound, varies
from shardfx.compiler.torch_private import set_arguments


def hoist(nodes: Iterable[fx.Node], anchor: fx.Node) -> None:
    """Move `nodes` up to just before `anchor`, with whatever they need that would come too late."""
    _move(reachable(nodes, lambda node: node.all_input_nodes, lambda node: node > anchor), anchor)


def sink(nodes: Iterable[fx.Node], anchor: fx.Node) -> None:
    """Move `nodes` down to just before `anchor`, with whatever needs them and would come too early."""
    _move(descendants(nodes, lambda node: node < anchor), anchor)


def sink_past(nodes: Iterable[fx.Node], anchor: fx.Node) -> None:
    """Like `sink`, to just after `anchor`, which must not need them."""
    for node in sorted(descendants(nodes, lambda node: node < anchor), reverse=True):
        anchor.append(join_section(node, anchor))


def join_section(node: fx.Node, host: fx.Node) -> fx.Node:
    """Have a scheduled node run where `host` does, for the same microbatches as before."""
    own, there = info(node).section, info(host).section
    return update(node, section=there._replace(microbatches=own.microbatches)) if own and there else node


def ancestors(
    nodes: Iterable[fx.Node], within: Callable[[fx.Node], bool] = lambda node: True
) -> set[fx.Node]:
    """`nodes` and all that they depend on, as far as `within` holds."""
    return reachable(nodes, lambda node: node.all_input_nodes, within)


def descendants(
    nodes: Iterable[fx.Node], within: Callable[[fx.Node], bool] = lambda node: True
) -> set[fx.Node]:
    """`nodes` and all that depends on them, as far as `within` holds."""
    return reachable(nodes, lambda node: node.users, within)


def reachable(
    nodes: Iterable[fx.Node],
    step: Callable[[fx.Node], Iterable[fx.Node]],
    within: Callable[[fx.Node], bool] = lambda node: True,
) -> set[fx.Node]:
    """`nodes` and all that repeating `step` leads to, as far as `within` holds."""
    reached: set[fx.Node] = set()
    stack = list(nodes)
    while stack:
        node = stack.pop()
        if node not in reached and within(node):
            reached.add(node)
            stack.extend(step(node))
    return reached


def _move(nodes: set[fx.Node], anchor: fx.Node) -> None:
    for node in sorted(nodes):
        anchor.prepend(join_section(node, anchor))


def copy_for_users(
    graph: fx.Graph,
    copyable: Collection[fx.Node],
    home: Callable[[fx.Node], Hashable],
    adopt: Callable[[Info, fx.Node], Info],
    wants_copy: Callable[[fx.Node, fx.Node], bool] = lambda user, node: True,
) -> None:
    """Compute `copyable` values again for users whose `home` is another, once for each home.

    A copy goes just before its first user, and `adopt(info, user)` returns its `Info`.
    """
    copies: dict[tuple[fx.Node, Hashable], fx.Node] = {}
    # As they were at first: a copyable node may itself be given copies, which suit only its own home.
    inputs = {node: node.all_input_nodes for node in copyable}
    arguments = {node: (node.args, node.kwargs) for node in copyable}

    def serve(user: fx.Node) -> None:
        there = home(user)

        def foreign(node: fx.Node) -> bool:
            return node in copyable and home(node) != there and wants_copy(user, node)

        def missing(node: fx.Node) -> bool:
            return foreign(node) and (node, there) not in copies

        def local(node: fx.Node) -> fx.Node:
            return copies[node, there] if foreign(node) else node

        if not any(map(foreign, user.all_input_nodes)):
            return
        with graph.inserting_before(user):
            for node in sorted(reachable(user.all_input_nodes, inputs.__getitem__, missing)):
                args, kwargs = fx.map_arg(arguments[node], local)
                copies[node, there] = call(graph, node.target, args, adopt(info(node), user), kwargs)  # type: ignore[arg-type]
        set_arguments(user, *fx.map_arg((user.args, user.kwargs), local))

    for user in body(graph):
        serve(user)
    remove_dead(graph)


def copy_graph(graph: fx.Graph) -> fx.Graph:
    """A faster `Graph.graph_copy`, for the reason given in `call`."""
    copy, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in graph.nodes:
        new_node = copies[node] = copy.create_node(node.op, node.target, name=node.name)
        set_arguments(new_node, *fx.map_arg((node.args, node.kwargs), copies.__getitem__))
        new_node.meta.update(node.meta)
    return copy


def with_hints(graph: fx.Graph) -> fx.Graph:
    """Return `graph`, or a copy with hints in place of its symbolic sizes, for reports and pictures."""
    if not any(varies(info(node).type) for node in placeholders(graph)):
        return graph
    copy = copy_graph(graph)
    for node in placeholders(copy) + body(copy):
        node.args, node.kwargs = at_hints((node.args, dict(node.kwargs)))
        set_info(node, at_hints(info(node)))
    return copy


def bind_sizes(graph: fx.Graph, sizes: Bindings) -> None:
    """Put one call's ints in place of the sizes that vary."""
    for node in placeholders(graph) + body(graph):
        node.args, node.kwargs = fx.node.map_aggregate(
            (node.args, node.kwargs), lambda arg: bound(arg, sizes)
        )
        update(node, type=bound(info(node).type, sizes))
