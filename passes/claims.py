"""The state of propagation: which factor of each op is split over which axes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import fx

from shardfx.compiler import markers
from shardfx.compiler.graph import body, is_getitem, operands, result_types, shape
from shardfx.compiler.layout import Layout, Split
from shardfx.compiler.mesh import Mesh
from shardfx.compiler.rule import Assignment, Claim, Places, Rule
from shardfx.compiler.rules import rule_for
from shardfx.passes.annotate import is_constraint


@dataclass(eq=False)
class Op:
    """One op, as propagation sees it."""

    node: fx.Node
    index: int  # in graph order
    rule: Rule
    has_rule: bool
    operands: list[fx.Node]
    results: dict[int, fx.Node]  # the node of each result that is used
    claims: tuple[Claim, ...] = ()
    carried: tuple[tuple[str, tuple[int, ...]], ...] = ()
    # For an axis, the only factors that it may split here, because an annotation says so.
    pins: dict[str, set[str]] = field(default_factory=dict)

    @property
    def assignment(self) -> Assignment:
        return Assignment(self.rule, self.claims, self.carried, self.has_rule)

    def uses(self, axis: str) -> bool:
        return any(axis in claim.split.axes for claim in self.claims) or axis in dict(self.carried)

    def splits(self, places: Places) -> list[tuple[int, Split]]:
        return [found for claim in self.claims if (found := claim.on(places))]


class Claims:
    """Every op of a graph with its claims, and who makes and uses each value."""

    def __init__(self, graph: fx.Graph, mesh: Mesh, rules: dict[fx.Node, Rule | None]) -> None:
        """`rules` is a cache, filled here."""
        self.mesh = mesh
        self.ops: list[Op] = []
        self.makers: dict[fx.Node, tuple[Op, int]] = {}
        self.users: dict[fx.Node, list[tuple[Op, int]]] = {node: [] for node in graph.nodes}
        for node in body(graph):
            if is_getitem(node) or node.target is markers.emit:
                continue
            if node not in rules:
                rules[node] = _identity_rule(node) if is_constraint(node) else rule_for(node)
            ins, rule = operands(node), rules[node]
            picks = {user.args[1]: user for user in node.users if is_getitem(user)}
            whole = Rule({}, ({},) * len(ins), ({},) * len(result_types(node)))
            op = Op(node, len(self.ops), rule or whole, rule is not None, ins, picks or {0: node})  # type: ignore[arg-type]
            self.ops.append(op)
            self.makers.update({value: (op, index) for index, value in op.results.items()})
            for index, value in enumerate(ins):
                self.users[value].append((op, index))

    def admit(self, op: Op, claim: Claim) -> bool:
        """Add `claim` to `op` if it is new and agrees with what is there. It may refine earlier claims."""
        axes = claim.split.axes
        if any(axis in axes for axis, _ in op.carried):
            return False
        kept = [held for held in op.claims if not any(axis in axes for axis in held.split.axes)]
        replaced = {held for held in op.claims if held not in kept}
        if replaced and not any(
            replaced == {Claim(claim.factor, split) for split in splits}
            for splits in coarsenings(claim.split, self.mesh)
        ):
            return False
        fresh = [axis for axis in axes if not any(axis in held.split.axes for held in replaced)]
        if any(axis in op.pins and claim.factor not in op.pins[axis] for axis in fresh):
            return False
        if not all(held.split.fits_with(claim.split) for held in kept if held.factor == claim.factor):
            return False
        op.claims = (*kept, claim)
        return True

    def wanted(self, op: Op, index: int) -> list[tuple[int, Split]]:
        """The splits that `op` can take its operand with: its own, and those that it only has to slice."""
        own = op.splits(op.rule.operands[index])
        return own + [
            (dim, coarse)
            for dim, split in own
            for splits in coarsenings(split, self.mesh)
            for coarse in splits
        ]

    def layout(self, value: fx.Node) -> Layout | None:
        """The layout of an op's result so far, or None for a graph input."""
        if value not in self.makers:
            return None
        op, index = self.makers[value]
        return op.assignment.result_layout(index)


def coarsenings(split: Split, mesh: Mesh) -> Iterator[tuple[Split, ...]]:
    """What is left of an uneven split over several axes as its minor axes go, one by one."""
    major: tuple[Split, ...] = ()
    while len(split.axes) > 1:
        coarse = split.without_minor_axis(mesh)
        yield major + coarse
        major, split = major + coarse[:-1], coarse[-1]


def _identity_rule(node: fx.Node) -> Rule:
    names = [f"d{dim}" for dim in range(len(shape(node)))]
    return Rule.of(node, [names], [names])
