"""The verifier: what must hold of a graph after each pass. It finds shardfx's own bugs, not users' mistakes.

The types of a rank's nodes are checked where there are values, as `runtime/execute/in_process.py` runs them.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir import collectives, markers
from shardfx.compiler.ir.accumulators import final_total
from shardfx.compiler.ir.code import offloaded_among
from shardfx.compiler.ir.effects import effect_of
from shardfx.compiler.ir.graph import body, info, is_getitem, operands, outputs, phase, section
from shardfx.compiler.ir.inplace import with_strides
from shardfx.compiler.ir.program import Program, Start, Wait
from shardfx.compiler.ir.queries import is_constraint, is_view, memory_bases

aten = torch.ops.aten


class Dialect(enum.IntEnum):
    """How far a graph has come."""

    CAPTURED = enum.auto()  # ATen ops as they were traced
    CANONICAL = enum.auto()  # functional; only `reshape` and `permute` rearrange; an `emit` for each output
    STAGED = enum.auto()  # forward flows up the stages
    ASSIGNED = enum.auto()  # each op has an assignment, and each value that assignment's layout
    RESHARDED = enum.auto()  # each operand has the layout that its op needs
    LOWERED = enum.auto()  # each reshard has become single steps
    SCHEDULED = enum.auto()  # one pipeline rank's, with sends and recvs
    ASYNC = enum.auto()  # each collective is a `start` and a `wait`
    LOCAL = enum.auto()  # one rank's shapes, and an exchange on each `start`
    OWNED = enum.auto()  # ops may overwrite their operands


class InvalidGraph(AssertionError):
    pass


# The first and the last dialect that may have each of these calls.
_LIFETIMES: dict[Any, tuple[Dialect, Dialect]] = {
    markers.reshard: (Dialect.RESHARDED, Dialect.RESHARDED),
    markers.contribute: (Dialect.RESHARDED, Dialect.ASYNC),
    markers.communicate: (Dialect.LOWERED, Dialect.SCHEDULED),
    markers.shard: (Dialect.LOWERED, Dialect.ASYNC),
    markers.join: (Dialect.LOWERED, Dialect.ASYNC),
    markers.collect: (Dialect.LOWERED, Dialect.ASYNC),
    collectives.start: (Dialect.SCHEDULED, Dialect.OWNED),
    collectives.wait: (Dialect.SCHEDULED, Dialect.OWNED),
}
_SIMPLIFIED_AWAY = {aten.view.default, aten._unsafe_view.default, aten.t.default, aten.transpose.int}

# Gives the nodes that break a rule, each with what is wrong.
_Check = Callable[[fx.Graph, Dialect], Iterator[tuple[fx.Node, str]]]


def verify_graph(graph: fx.Graph, dialect: Dialect, when: str = "") -> None:
    for first, last, check in _CHECKS:
        for node, problem in check(graph, dialect) if first <= dialect <= last else ():
            place = f" from {info(node).origin}" if node.op != "output" else ""
            raise InvalidGraph(
                f"{node.name}{place} {problem} {when}".rstrip() + ". This is a bug in shardfx."
            )


def verify_copies(program: Program) -> None:
    """Check that only uploads read host memory, and that nothing can touch a value while it is downloaded."""
    on_host: set[int | None] = set(offloaded_among(program, "param"))
    in_flight: set[int | None] = set()

    def require(holds: bool, problem: str) -> None:
        if not holds:
            raise InvalidGraph(f"The program of rank {program.rank} {problem}. This is a bug in shardfx.")

    for instruction in program.code:
        kind = instruction.exchange.collective.kind if isinstance(instruction, Start | Wait) else "compute"
        if isinstance(instruction, Wait):
            require(instruction.operands[0] in in_flight, f"waits for a {kind} that is not in flight")
            in_flight.remove(instruction.operands[0])
            on_host.update(instruction.results if kind == "download" else ())
            continue
        placed = all((number in on_host) == (kind == "upload") for number in instruction.operands)
        require(placed, f"has an operand of {kind} in the wrong memory, in {instruction.action}")
        require(
            kind != "download" or set(instruction.frees) == set(instruction.operands),
            "reads a value after downloading it",
        )
        in_flight.update(instruction.results if isinstance(instruction, Start) else ())
    require(not in_flight, "does not wait for all that it starts")
    gradients = set(offloaded_among(program, "grad"))
    require(on_host.intersection(program.results) == gradients, "leaves an output in the wrong memory")


def _order(graph: fx.Graph, dialect: Dialect) -> Iterator[tuple[fx.Node, str]]:
    seen: set[fx.Node] = set()
    for node in graph.nodes:
        if not seen.issuperset(node.all_input_nodes):
            yield node, "reads a value that is not made before it"
        seen.add(node)
    yield from (
        (node, "is an output but no emit") for node in outputs(graph) if node.target is not markers.emit
    )


def _vocabulary(graph: fx.Graph, dialect: Dialect) -> Iterator[tuple[fx.Node, str]]:
    nodes = body(graph)
    for node in {id(node.target): node for node in nodes}.values():
        first, last = _LIFETIMES.get(node.target, (dialect, dialect))
        if (
            not first <= dialect <= last
            or (node.target in _SIMPLIFIED_AWAY and dialect < Dialect.LOCAL)
            or (is_constraint(node) and dialect >= Dialect.RESHARDED)
        ):
            yield node, f"has no place in a {dialect.name.lower()} graph"
        if effect_of(node.target) == "mutates" and dialect < Dialect.SCHEDULED:
            yield node, "writes to its operand"
    for node in nodes if dialect < Dialect.OWNED else ():
        if info(node).overwrites is not None:
            yield node, "overwrites an operand before memory is assigned"


def _stages(graph: fx.Graph, dialect: Dialect) -> Iterator[tuple[fx.Node, str]]:
    for node in body(graph):
        # Parameters are sent before anything runs, and results at the end, so those can go either way.
        if phase(node) == "forward" and node.target is not markers.emit:
            for value in node.all_input_nodes:
                if value.op != "placeholder" and info(value).stage > info(node).stage:
                    yield node, f"reads {value.name} from a later stage"


def _result_layouts(graph: fx.Graph, dialect: Dialect) -> Iterator[tuple[fx.Node, str]]:
    for node in body(graph):
        node_info = info(node)
        if node_info.assignment is None:
            if hasattr(node.target, "_schema") and dialect < Dialect.LOWERED:
                yield node, "has no assignment"
            continue
        several = isinstance(node_info.type, tuple)
        for index, value in ((user.args[1], user) for user in node.users) if several else [(0, node)]:
            if isinstance(index, int) and info(value).layout != node_info.assignment.result_layout(index):
                yield value, "has another layout than its op gives"


def _operand_layouts(graph: fx.Graph, dialect: Dialect) -> Iterator[tuple[fx.Node, str]]:
    for node in body(graph):
        node_info = info(node)
        if node_info.assignment or node.target is markers.emit:
            for index, value in enumerate(operands(node)):
                needed = (
                    node_info.assignment.operand_layout(index) if node_info.assignment else node_info.layout
                )
                if info(value).layout != needed:
                    yield node, f"needs {value.name} in another layout"


def _starts_and_waits(graph: fx.Graph, dialect: Dialect) -> Iterator[tuple[fx.Node, str]]:
    for node in body(graph):
        if node.target is collectives.start:
            if [user.target for user in node.users] != [collectives.wait]:
                yield node, "does not have exactly one wait"
            if dialect >= Dialect.LOCAL and info(node).exchange is None:
                yield node, "has no exchange"


def _sections(graph: fx.Graph, dialect: Dialect) -> Iterator[tuple[fx.Node, str]]:
    for node in body(graph):
        own = section(node)
        for value in node.all_input_nodes:
            if value.op == "placeholder" or (source := section(value)) is own:
                continue
            maker = value.all_input_nodes[0] if value.target is with_strides else value
            later = source.microbatches[0] > own.microbatches[0] and maker.target is not final_total
            if source.task > own.task or later:
                yield node, f"runs in {own}, before {value.name} in {source}"
            if len(own.microbatches) > 1 and source.shift > own.shift and source.task == own.task:
                yield node, f"does not wait for {value.name}, which runs an action later"


def _overwrites(graph: fx.Graph, dialect: Dialect) -> Iterator[tuple[fx.Node, str]]:
    bases = memory_bases(graph)
    gone: dict[fx.Node, fx.Node] = {}  # each memory that was written over, with the node that did it
    for node in body(graph):
        if not (is_view(node) or is_getitem(node)):
            for value in node.all_input_nodes:
                if bases[value] in gone:
                    yield node, f"reads {value.name}, which {gone[bases[value]].name} has overwritten"
        node_info, values = info(node), operands(node)
        taken: list[Any] = [] if node_info.overwrites is None else [node.args[node_info.overwrites]]
        if node_info.exchange:
            taken += [
                operand
                for operand, tensor_spec in zip(values, node_info.exchange.tensor_specs, strict=False)
                if tensor_spec.donated
            ]
        for value in taken:
            if bases[value].op == "placeholder":
                yield node, f"overwrites the input {bases[value].name}"
            gone[bases[value]] = node


_CHECKS: tuple[tuple[Dialect, Dialect, _Check], ...] = (
    (Dialect.CANONICAL, Dialect.OWNED, _order),
    (Dialect.CANONICAL, Dialect.OWNED, _vocabulary),
    (Dialect.STAGED, Dialect.STAGED, _stages),
    (Dialect.ASSIGNED, Dialect.ASYNC, _result_layouts),
    (Dialect.RESHARDED, Dialect.ASYNC, _operand_layouts),
    (Dialect.SCHEDULED, Dialect.OWNED, _starts_and_waits),
    (Dialect.SCHEDULED, Dialect.OWNED, _sections),
    (Dialect.OWNED, Dialect.OWNED, _overwrites),
)
