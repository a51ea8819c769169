"""Mark the values that may wait in host memory. `insert_copies` moves them, once their order is known.

Needs a localized graph. Values that share memory get the same mark, so that they move together.

    y = mm(x, w); v = reshape(y); ...; dw = mm(v, dz)   =>   y and v are `offloaded` as y
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from torch import fx

from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir import markers
from shardfx.compiler.ir.edit import reachable
from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.ir.graph import (
    Port,
    TensorType,
    body,
    info,
    outputs,
    phase,
    placeholders,
    section,
    update,
)
from shardfx.compiler.ir.queries import memory_bases, parameter_behind
from shardfx.compiler.ops.kernels import is_context

_Aliases = dict[fx.Node, list[fx.Node]]


def mark_offloaded(graph: fx.Graph, modules: Collection[str], parameters: Collection[str]) -> None:
    """Mark `parameters`, the running sums of their gradients, and what `modules` keep for backward."""
    if not (modules or parameters):
        return
    aliases, weights = aliases_of(graph), weights_of(graph)
    marked = [
        base
        for base, readers in saved_for_backward(aliases, weights)
        if all(info(reader).origin.within(modules) for reader in readers)
    ]
    marked += (total for total in _running_sums(graph, aliases, parameters) if total not in weights)
    for base in marked:
        for node in aliases[base]:
            update(node, offloaded=base.name)
    for node in placeholders(graph):
        if parameter_behind(node) in parameters:
            update(node, offloaded=node.name)
    # Copies start between blocks, so a module outside the model's layers needs blocks of its own.
    owners = {*modules, *(name.rpartition(".")[0] for name in parameters)}
    for node in body(graph):
        node_info = info(node)
        if not node_info.layer and node_info.origin.within(owners):
            update(node, layer=node_info.origin.module)


def aliases_of(graph: fx.Graph) -> _Aliases:
    """Return the tensors that may share memory, under the node that allocates it."""
    aliases = defaultdict(list)
    for node, base in memory_bases(graph, through_writes=True).items():
        is_value = node.op != "output" and node.target is not markers.emit
        if is_value and isinstance(info(node).type, TensorType):
            aliases[base].append(node)
    return dict(aliases)


def weights_of(graph: fx.Graph) -> set[fx.Node]:
    """Return the values that are computed from parameters alone, on this stage or on another."""
    weights = set(filter(parameter_behind, placeholders(graph)))
    for node in body(graph):
        inputs, collective = node.all_input_nodes, info(node).collective
        if weights.issuperset(inputs) and (inputs or (collective and collective.params)):
            weights.add(node)
    return weights


def saved_for_backward(aliases: _Aliases, weights: set[fx.Node]) -> Iterator[tuple[fx.Node, list[fx.Node]]]:
    """Yield each activation that one microbatch keeps for its backward, with the nodes that read it there."""
    for base, nodes in aliases.items():
        if base.op == "placeholder" or base in weights or phase(base) != "forward" or is_context(base):
            continue
        users = [user for node in nodes for user in node.users]
        readers = [user for user in users if phase(user) == "backward"]
        is_output = any(user.target is markers.emit for user in users)
        if readers and not is_output and not _crosses_microbatches(base, users):
            yield base, readers


def _crosses_microbatches(node: fx.Node, users: Iterable[fx.Node]) -> bool:
    own = section(node).microbatches
    return any(user.target is not markers.emit and section(user).microbatches != own for user in users)


def _running_sums(graph: fx.Graph, aliases: _Aliases, parameters: Collection[str]) -> Iterator[fx.Node]:
    """Yield the memory in which these parameters' gradients are summed over microbatches."""

    def terms(node: fx.Node) -> list[fx.Node]:
        inputs = node.all_input_nodes
        if flops(node):  # its factors are activations, but it may add to a total
            inputs = inputs[:1] if effect_of(node.target) == "mutates" else []
        return [term for term in inputs if term.op != "placeholder" and phase(term) == "backward"]

    grads = {Port("grad", name) for name in parameters}
    for node in reachable((emit for emit in outputs(graph) if info(emit).port in grads), terms):
        if _crosses_microbatches(node, (user for alias in aliases.get(node, ()) for user in alias.users)):
            yield node
