"""Trace on sizes that vary. torch's fake tensors take them as SymInts, and the graph gets `Size`s back."""

from __future__ import annotations

import math
import operator
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir import sizes
from shardfx.compiler.ir.graph import TensorType, info, update
from shardfx.compiler.ir.sizes import Atom, Formula, Size, decide, fixed, hint, map_sizes
from shardfx.compiler.pytrees import SYMBOLIC
from shardfx.compiler.state.code import is_users
from shardfx.compiler.torch_private import ShapeEnvironment

# By the class of a sympy expression. These functions take Sizes, and record a guard for each choice.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, power: math.prod([base] * power),
    "PowByNatural": lambda base, power: math.prod([base] * power),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": max,
    "Min": min,
    "Abs": lambda size: max(size, -size),
    "And": lambda *conditions: all(conditions),
    "Or": lambda *conditions: any(conditions),
    "Not": operator.not_,
    "Where": lambda condition, yes, no: yes if condition else no,
    "ExprCondPair": lambda value, condition: (value, condition),
    "Piecewise": lambda *cases: next(value for value, condition in cases if condition),
}
_COMPARISONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
# These take or give floats, and are worked out on each call. They also take SymInts.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "Pow": operator.pow,
    "FloatPow": operator.pow,
    "FloatTrueDiv": operator.truediv,
    "IntTrueDiv": operator.truediv,
    "ToFloat": torch.sym_float,
    "OpaqueUnaryFn_sqrt": torch.sym_sqrt,
    "TruncToInt": math.trunc,
    "FloorToInt": math.floor,
    "CeilToInt": math.ceil,
    "RoundToInt": round,
}


def hinted(value: Any) -> Any:
    """Replace the SymInts in `value` with their hints, without adding guards."""
    return fx.node.map_aggregate(value, lambda leaf: leaf.node.hint if isinstance(leaf, SYMBOLIC) else leaf)


def _users_line() -> str:
    frames = (entry for entry in traceback.walk_stack(None) if is_users(entry[0].f_globals.get("__name__")))
    return next((f"{frame.f_code.co_filename}:{line}" for frame, line in frames), "torch")


def _formula(function: Callable[..., Any], *args: Any) -> Any:
    if len(args) > 2:
        return _formula(function, _formula(function, *args[:2]), *args[2:])
    formula = Formula(function, args)
    if not sizes.varies(args):
        return formula.hint
    return sizes.as_size(formula) if isinstance(formula.hint, int) else formula


def _in_terms_of(size: Any, symint: Callable[[int], Any]) -> Any:
    def symbol_for(atom: Atom) -> Any:
        shift = max(0, 2 - atom.hint)  # torch takes every symbol to be at least 2
        symbol = symint(sizes.as_size(atom) + shift)
        return symbol - shift if shift else symbol

    if isinstance(size, Formula):
        return size.function(*(_in_terms_of(arg, symint) for arg in size.args))
    return size.of_atoms(symbol_for) if isinstance(size, Size) else size


class Symbols:
    """The SymInts of one trace, or of one rank's kernels, and the sizes that they stand for."""

    def __init__(self) -> None:
        self.environment = ShapeEnvironment(
            lambda expression: sizes.pin(self._meanings[expression], _users_line())
        )
        self._symints: dict[int, Any] = {}
        self._meanings: dict[Any, Any] = {}  # by sympy expression

    def symint(self, size: int) -> Any:
        """The symbol for one of the sizes that `behind` gives."""
        if size not in self._symints:
            self._symints[size] = self.environment.symbol(hint(size))
            self._meanings[self._symints[size].node.expr] = size
        return self._symints[size]

    @staticmethod
    def behind(value: Any) -> list[int]:
        """Return the sizes that `value` is built from, each of which gets a symbol.

        There is one for each atom, so that a size comes back from torch as it went in.
        """
        atom_sizes: dict[int, None] = {}

        def record(atom_size: int) -> Any:
            return atom_sizes.setdefault(atom_size) or hint(atom_size)

        map_sizes(value, lambda size: _in_terms_of(size, record))
        return list(atom_sizes)

    def to_torch(self, value: Any, given: Mapping[int, Any] | None = None) -> Any:
        """Replace the sizes in `value` with SymInts. `given` may have one for each size `behind` it."""
        return map_sizes(value, lambda size: _in_terms_of(size, given.__getitem__ if given else self.symint))

    def read(self, value: Any) -> Any:
        """Replace the SymInts in `value` with sizes."""
        return fx.node.map_aggregate(
            value, lambda leaf: self._read(leaf.node.expr) if isinstance(leaf, SYMBOLIC) else leaf
        )

    def pin(self, value: Any) -> None:
        """Serve only the calls in which the SymInts in `value` have their hints."""
        fx.node.map_aggregate(value, lambda leaf: isinstance(leaf, SYMBOLIC) and bool(leaf == hinted(leaf)))

    def hints(self, symints: Sequence[Any]) -> dict[Any, int]:
        """Return the symbols that some SymInts are made of, with their values in the call being compiled."""
        used = {symbol for symint in symints for symbol in symint.node.expr.free_symbols}
        return {
            symint.node.expr: symint.node.hint
            for symint in self._symints.values()
            if symint.node.expr in used
        }

    def guard_outcome(self, nodes: Sequence[fx.Node], constants: Mapping[fx.Node, torch.Tensor]) -> None:
        """Guard the truth of the last of `nodes`, which are made from sizes and `constants` alone."""
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in constants}
        varying: list[Any] = []

        def copied(value: Any) -> Any:
            if isinstance(value, SYMBOLIC):
                varying.append(self.read(value))
                return graph.placeholder(f"size{len(varying)}")
            return copies[value] if isinstance(value, fx.Node) else value

        for node in nodes:
            if callable(node.target):
                args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), copied)
                device = {"device": "cpu"} if "device" in kwargs else {}
                copies[node] = graph.call_function(node.target, args, {**kwargs, **device})
        graph.output(copies[nodes[-1]])
        interpreter, tensors = fx.Interpreter(torch.nn.Module(), graph=graph), list(constants.values())

        def outcome(*values: Any) -> bool:
            return bool(interpreter.run(*tensors, *values))

        if sizes.varies(varying):
            decide(operator.eq, Formula(outcome, tuple(varying)), True)

    def keep_guards(self) -> None:
        """Record what torch has assumed so far."""
        for assumption in self.environment.assumptions():
            holds = self._read(assumption)
            assert holds, f"{assumption} does not hold in the call being compiled"

    def finish(self, graph: fx.Graph) -> None:
        """Once tracing is over: replace the SymInts in a graph's types and arguments."""
        self.keep_guards()
        self._meanings = {
            expression: size for expression, size in self._meanings.items() if expression.is_Symbol
        }
        # Written as `4 * (seq // 4)`, a size shows the rules that it has the factor.
        for symbol, divisor in self.environment.divisors().items():
            self._meanings[symbol] = divisor * (self._meanings[symbol] // divisor)
        for node in graph.nodes:
            if node.op != "output":
                kind = info(node).type
                update(
                    node, type=tuple(map(self._type, kind)) if isinstance(kind, tuple) else self._type(kind)
                )
                node.args, node.kwargs = self.read((node.args, node.kwargs))

    def read_leaves(self, leaves: Mapping[str, object]) -> dict[str, object]:
        """The plain values of a call's result, such as a count of tokens, with sizes in place of SymInts."""
        return {
            name: self.read(leaf) if isinstance(leaf, SYMBOLIC) else leaf for name, leaf in leaves.items()
        }

    def _type(self, kind: TensorType | None) -> TensorType | None:
        if kind is None:
            return None
        # Dims of 0 and 1 have meanings of their own, as in broadcasting.
        shape = tuple(size if size > 1 else fixed(size) for size in self.read(kind.shape))
        return TensorType(shape, kind.dtype, self.read(kind.stride))

    def _read(self, expression: Any) -> Any:
        if expression not in self._meanings:
            self._meanings[expression] = self._apply(expression, list(map(self._read, expression.args)))
        return self._meanings[expression]

    def _apply(self, expression: Any, args: list[Any]) -> Any:
        name = type(expression).__name__
        if not args:
            kind = bool if expression.is_Boolean else int if expression.is_Integer else float
            return kind(expression)
        if expression.is_Relational:
            return decide(getattr(operator, _COMPARISONS[expression.rel_op]), *args)
        real = any(isinstance(arg, float | Formula) for arg in args) or (name == "Pow" and args[1] < 0)
        if name in _ON_SIZES and not real:
            return _ON_SIZES[name](*args)
        if name in _FORMULAS:
            return _formula(_FORMULAS[name], *args)
        for size in args:
            sizes.pin(size, f"torch's {name}")
        return self._apply(expression.func(*map(hint, args)), [])
