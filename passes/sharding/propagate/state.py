"""The state of propagation: which factor of each op is split over which axes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from torch import fx

from shardfx.compiler.ir import markers
from shardfx.compiler.ir.graph import body, is_getitem, operands, result_types, shape
from shardfx.compiler.ir.layout import DimSplit, Layout, coarsenings
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.queries import is_constraint, results_of
from shardfx.compiler.ir.rule import Assignment, FactorSplit, Places, Rule
from shardfx.compiler.rules import rule_for, rule_key


@dataclass(eq=False)
class Op:
    """One op, as propagation sees it."""

    node: fx.Node
    index: int  # in graph order
    rule: Rule
    has_rule: bool
    operands: list[fx.Node]
    results: dict[int, fx.Node]  # the node of each result that is used
    factor_splits: tuple[FactorSplit, ...] = ()
    carried: tuple[tuple[str, tuple[int, ...]], ...] = ()
    # For an axis, the only factors that it may split here, because an annotation says so.
    pins: dict[str, set[str]] = field(default_factory=dict)
    placed: bool = False  # its splits are final, whatever its users want
    shares_sums: bool = False  # it may carry a partial sum that other ops read too

    @property
    def assignment(self) -> Assignment:
        return Assignment(self.rule, self.factor_splits, self.carried, self.has_rule)

    def uses(self, axis: str) -> bool:
        return any(axis in split.axes for _, split in self.factor_splits) or axis in dict(self.carried)

    def splits(self, places: Places) -> list[DimSplit]:
        return [place for factor_split in self.factor_splits if (place := factor_split.on(places))]


class Rules:
    """The rules of one graph's calls, each made once."""

    def __init__(self) -> None:
        self._rules: dict[Hashable, Rule | None] = {}

    def of(self, node: fx.Node) -> Rule | None:
        if node not in self._rules:
            if (key := rule_key(node)) not in self._rules:
                self._rules[key] = _identity_rule(node) if is_constraint(node) else rule_for(node)
            self._rules[node] = self._rules[key]
        return self._rules[node]


class PropagationState:
    """Every op of a graph with its split factors, and who makes and uses each value."""

    def __init__(self, graph: fx.Graph, mesh: Mesh, rules: Rules) -> None:
        self.mesh = mesh
        self.ops: list[Op] = []
        self.makers: dict[fx.Node, tuple[Op, int]] = {}
        self.users: dict[fx.Node, list[tuple[Op, int]]] = {node: [] for node in graph.nodes}
        for node in body(graph):
            if is_getitem(node) or node.target is markers.emit:
                continue
            ins, rule = operands(node), rules.of(node)
            known = rule or Rule({}, ({},) * len(ins), ({},) * len(result_types(node)))
            op = Op(node, len(self.ops), known, rule is not None, ins, dict(results_of(node)))
            self.ops.append(op)
            self.makers.update({value: (op, index) for index, value in op.results.items()})
            for index, value in enumerate(ins):
                self.users[value].append((op, index))

    def admit(self, op: Op, factor_split: FactorSplit) -> bool:
        """Add `factor_split` to `op` if it is new and agrees with what is there. It may refine others."""
        axes = factor_split.split.axes
        if any(axis in axes for axis, _ in op.carried):
            return False
        kept = [held for held in op.factor_splits if not any(axis in axes for axis in held.split.axes)]
        replaced = {held for held in op.factor_splits if held not in kept}
        if replaced and not any(
            replaced == {FactorSplit(factor_split.factor, split) for split in splits}
            for splits in coarsenings(factor_split.split, self.mesh)
        ):
            return False
        fresh = [axis for axis in axes if not any(axis in held.split.axes for held in replaced)]
        if any(axis in op.pins and factor_split.factor not in op.pins[axis] for axis in fresh):
            return False
        if not all(
            held.split.fits_with(factor_split.split) for held in kept if held.factor == factor_split.factor
        ):
            return False
        op.factor_splits = (*kept, factor_split)
        return True

    def wanted(self, op: Op, index: int) -> list[DimSplit]:
        """The splits that `op` can take its operand with: its own, and those that it only has to slice."""
        own = op.splits(op.rule.operands[index])
        return own + [
            (dim, coarse)
            for dim, split in own
            for splits in coarsenings(split, self.mesh)
            for coarse in splits
        ]

    def may_be_partial(self, value: fx.Node) -> bool:
        """Whether `value` may be a partial result. This is much quicker than `layout`, and usually false."""
        if value not in self.makers:
            return False
        op, index = self.makers[value]
        return bool(op.carried) or any(
            factor_split.factor not in op.rule.results[index] for factor_split in op.factor_splits
        )

    def layout(self, value: fx.Node) -> Layout | None:
        """The layout of an op's result so far, or None for a graph input."""
        if value not in self.makers:
            return None
        op, index = self.makers[value]
        return op.assignment.result_layout(index)


def _identity_rule(node: fx.Node) -> Rule:
    names = [f"d{dim}" for dim in range(len(shape(node)))]
    return Rule.of(node, [names], [names])
