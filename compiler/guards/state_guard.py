"""The Python states in which one compiled step is right, and the values that it takes from them.

A state that is new is traced. If that gives the step's graph, apart from its inputs, the step serves it too.
"""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.capture.tracing import OutputSpec
from shardfx.compiler.guards.graph_hash import (
    GraphHash,
    Site,
    first_difference,
    lifted_ports,
    same_number,
)
from shardfx.compiler.guards.numbers import Formula, Number, Substitution, Uses, is_number
from shardfx.compiler.guards.reads import never_read, watch_unopened
from shardfx.compiler.ir.graph import Origin, info, placeholders
from shardfx.compiler.ir.sizes import NO_SIZES, Bindings
from shardfx.compiler.ir.trace import Trace
from shardfx.compiler.state.contents import DeepSnapshot
from shardfx.compiler.state.effects import Write, holds_substitute
from shardfx.compiler.state.places import Location
from shardfx.compiler.state.python_state import State, differences, prefixes
from shardfx.compiler.state.summaries import is_cache, is_scalar

_VARIANTS = 8
# A value that no code names is ignored once it has changed so often to no effect, unless the trace uses it.
_IDLE_CHANGES = 3


# Traces the step's call again, with this loss and these arguments other than tensors.
Retrace = Callable[[Any, Mapping[str, object]], Trace]


def equal_values(one: Tensor, other: Tensor) -> bool:
    if one is other or (one.shape, one.dtype) != (other.shape, other.dtype):
        return one is other
    return torch.allclose(one.cpu(), other.cpu(), rtol=0, atol=0, equal_nan=True)


@dataclass
class Variant:
    """One state in which a trace was made, and those that are known to give the same."""

    summaries: Mapping[str, Hashable]
    numbers: Sequence[int | float]  # in the order of `GraphHash.numbers`
    constants: Mapping[str, str | Tensor]  # the path of each, unless the trace made it or none leads to it
    read: Sequence[tuple[str | Tensor, Tensor]]  # the tensors whose values Python read, and those values
    output_spec: OutputSpec
    writes: Sequence[Write]
    absent: Mapping[str, bool] = field(default_factory=dict)  # for each gradient that the step reads
    free: Mapping[str, type] = field(default_factory=dict)  # the numbers that may have any value
    formulas: Mapping[int, Formula] = field(default_factory=dict)  # for `numbers`, from those
    conditions: Sequence[tuple[Formula, str]] = ()
    ignored: Collection[str] = ()
    watches: Sequence[tuple[str, DeepSnapshot]] = ()  # for the values that the walk left unopened
    spent: bool = False  # each call needs a trace, as this one changed globals or read too much to watch

    @staticmethod
    def of(trace: Trace, graph_hash: GraphHash, state: State) -> Variant:
        """Return the variant for a `trace` that has just been made in `state`."""
        paths = {id(tensor): path for path, tensor in reversed(state.tensors.items())}
        grads = {f"{name}.grad": state.tensor(f"{name}.grad") for name in trace.grads_read}
        paths |= {id(grad): path for path, grad in grads.items()}
        constants = {name: paths.get(id(tensor), tensor) for name, tensor in trace.constants.items()}
        read = [(paths.get(id(tensor), tensor), tensor.detach().clone()) for tensor in trace.read or ()]
        after = state.now()
        filled = {
            path: after.summaries[path]
            for path in after.walk.value_guards
            if is_cache(after.values.get(path))
        }
        assert isinstance(trace.rebuild, OutputSpec)
        variant = Variant(
            {**state.summaries, **filled}, graph_hash.numbers, constants, read, trace.rebuild, trace.writes
        )
        variant.absent = {path: grad is None for path, grad in grads.items()}
        variant.spent = bool(after.changes(state))
        return variant

    def changes(self, state: State) -> list[str]:
        changed = differences(self.summaries, state.summaries)
        if not changed:
            self.summaries = state.summaries  # the same object, so that the next call need not compare
        unfree = (path for path in changed if self.free.get(path) is not type(state.values.get(path)))
        return [path for path in unfree if not any(map(self.ignored.__contains__, prefixes(path)))]

    def changed_inside(self) -> list[str]:
        """Return the paths of the unopened values whose watched contents have changed."""
        return [path for path, contents in self.watches if not contents.is_unchanged()]

    def holds(self, state: State) -> bool:
        """Whether the conditions hold that `changes` and `changed_inside` do not check."""
        holders = (write.holder for write in self.writes if not isinstance(write.holder, Location))
        if self.spent or not all(id(holder) in state.container_ids for holder in holders):
            return False
        if any((state.tensor(path) is None) != absent for path, absent in self.absent.items()):
            return False
        if not all(equal_values(_tensor(source, state), values) for source, values in self.read):
            return False
        try:
            self.numbers_in(state)
            return all(repr(formula(state.values)) == outcome for formula, outcome in self.conditions)
        except (ArithmeticError, TypeError, ValueError):
            return False  # the trace will show the user's line

    def numbers_in(self, state: State) -> dict[int, float]:
        return {index: float(formula(state.values)) for index, formula in self.formulas.items()}


def _tensor(source: str | Tensor, state: State) -> Tensor:
    tensor: Tensor = state.tensor(source) if isinstance(source, str) else source
    return tensor


def _settled(value: Any, state: State) -> Any:
    return value.formula(state.values) if type(value) is Number else value


class StateGuard:
    """Decides in which Python states a compiled step may be reused.

    `trace` is the trace to compile, with the numbers at the sites `lifted` as inputs. Its constants and its
    `rebuild` follow the state that was last passed to `bind`.
    """

    def __init__(self, trace: Trace, state: State, retrace: Retrace, moving: Collection[Site]) -> None:
        self.graph_hash, self.retrace = GraphHash.of(trace), retrace
        self.variants = [Variant.of(trace, self.graph_hash, state)]  # the latest to serve comes first
        self._constants: dict[str, Tensor] = {}
        self.trace = replace(trace, constants=self._constants, rebuild=self._rebuild, read=None, writes=())
        self.lifted = frozenset(() if trace.skips else moving)  # the host draws skips too, with fixed numbers
        self._ports = lifted_ports(trace.graph, self.lifted)
        self.misses = 1  # the calls in a row that were traced
        self.seconds = 0.0  # that a trace takes
        self._idle: Counter[str] = Counter()
        self._has_changed_inside = False
        self._watch(self.variants[0], state, set())
        self.bind(state)

    def _watch(self, variant: Variant, state: State, idle: Collection[str]) -> None:
        """Complete a new variant with what its trace reads of the `idle` and the unopened values."""
        if variant.spent:
            return
        same_trace = functools.partial(self._traces_alike, variant, state)
        variant.ignored = never_read(state, idle, same_trace)
        watches = watch_unopened(state, same_trace, variant.ignored, self._has_changed_inside)
        variant.watches, variant.spent = watches or (), watches is None

    def _traces_alike(self, variant: Variant, state: State, loss: Any) -> bool:
        return self._difference(variant, state, self.retrace(loss, dict(state.inputs))) is None

    def find(self, state: State) -> Variant | None:
        for index, variant in enumerate(self.variants):
            if not variant.changes(state) and variant.holds(state) and not variant.changed_inside():
                self.variants.insert(0, self.variants.pop(index))
                self.misses = 0
                return variant
        return None

    def nearest(self, state: State) -> Variant:
        return min(self.variants, key=lambda variant: _distance(variant, state))

    def distance(self, state: State) -> int:
        return _distance(self.nearest(state), state)

    def bind(self, state: State) -> None:
        """Take this call's values from `state`, which has just been found or adopted."""
        variant, self._state = self.variants[0], state
        self._constants |= {name: _tensor(source, state) for name, source in variant.constants.items()}
        numbers = variant.numbers_in(state)
        for index, (name, dtype) in self._ports.items():
            number = numbers.get(index, variant.numbers[index])
            self._constants[name] = torch.tensor(number, dtype=dtype, device="cpu")

    def _rebuild(self, tensors: Sequence[Tensor], sizes: Bindings = NO_SIZES) -> Any:
        output_spec = self.variants[0].output_spec
        others = {name: _settled(value, self._state) for name, value in output_spec.others.items()}
        return replace(output_spec, others=others)(tensors, sizes)

    def finish(self) -> None:
        """Do to Python state what the step's code would."""
        for write in self.variants[0].writes:
            write.apply(_settled(write.value, self._state))

    def moved(self, graph_hash: GraphHash) -> set[Site]:
        """Return the sites at which `graph_hash`, which has the program's ops, has other numbers."""
        pairs = enumerate(zip(self.graph_hash.numbers, graph_hash.numbers, strict=True))
        return {
            graph_hash.sites[index]
            for index, pair in pairs
            if index not in self._ports and not same_number(*pair)
        }

    def adopt(self, trace: Trace, graph_hash: GraphHash, state: State) -> Variant:
        """Add a variant for `state`, whose `trace` has been found to match the compiled program."""
        before, variant = self.nearest(state), Variant.of(trace, graph_hash, state)
        changed = before.changes(state)
        inside = before.changed_inside()
        self._has_changed_inside |= bool(inside)
        roots = {state.unnamed_root(path) for path in (*changed, *inside)}
        if None not in roots and before.holds(state) and self._difference(before, state, trace) is None:
            sources = {
                prefix
                for path in variant.constants.values()
                if isinstance(path, str)
                for prefix in prefixes(path)
            }
            self._idle.update(root for root in roots if root and root not in sources)
        else:
            self._idle.clear()
        self._watch(variant, state, [root for root, count in self._idle.items() if count >= _IDLE_CHANGES])
        self.misses += 1
        paths = [path for path in (*before.free, *changed) if is_number(state.values.get(path))]
        # Where formulas have not helped so far, trying at every call would double its cost.
        if paths and not variant.spent and (self.misses <= _IDLE_CHANGES + 2 or self.misses.bit_count() == 1):
            variant = self._with_formulas(variant, before, paths, state) or variant
        self.variants = [variant, *self.variants][:_VARIANTS]
        return variant

    def _with_formulas(
        self, plain: Variant, before: Variant, paths: list[str], state: State
    ) -> Variant | None:
        """Generalize `plain` to any values at `paths`, if a trace with `Number`s there agrees with it."""
        uses = Uses()
        substitution = Substitution(
            state, paths, lambda path: Number(state.values[path], path, operator.itemgetter(path), uses)
        )
        if not substitution.substitutes:
            return None
        try:
            with substitution.substituted() as loss:
                trace = self.retrace(loss, dict(state.inputs))
        except Exception:
            return None  # the code takes plain numbers only, which the trace before this one has had
        graph_hash = GraphHash.of(trace)
        formulas = {
            index: uses.sentinels[number]
            for index, number in enumerate(graph_hash.numbers)
            if number in uses.sentinels
        }
        # A sentinel that Python has read back, or that is not in the graph, may have decided something.
        hidden = uses.sentinels.keys() - set(graph_hash.numbers) or (formulas and trace.read is not None)
        if hidden or graph_hash.ops != self.graph_hash.ops:
            return None
        substituted = Variant.of(trace, graph_hash, state)
        held = [
            (formula, repr(formula(state.values)))
            for index, formula in formulas.items()
            if index not in self._ports
        ]
        variant = replace(
            substituted, formulas=formulas, conditions=uses.conditions + held, ignored=plain.ignored
        )
        variant.free = {path: type(number.value) for path, number in substitution.substitutes.items()}
        variant.watches = plain.watches
        now = variant.numbers_in(state)
        for index, number in enumerate(plain.numbers):
            # A number that has moved and has no formula was read by a path that the walk does not know.
            unexplained = (
                index not in now
                and index not in before.formulas
                and not same_number(before.numbers[index], number)
            )
            if unexplained or not same_number(now.get(index, graph_hash.numbers[index]), number):
                return None
        loose = (write.value for write in substituted.writes if type(write.value) is not Number)
        same = all(
            _same_source(source, plain.constants[name]) for name, source in substituted.constants.items()
        )
        return variant if same and not substituted.spent and not any(map(holds_substitute, loose)) else None

    def audit(self) -> Origin | None:
        """Trace again. If the guards missed a difference, return its origin and invalidate all variants."""
        state = self._state
        origin = self._difference(self.variants[0], state, self.retrace(state.loss, state.inputs))
        if origin is not None:
            for variant in self.variants:
                variant.spent = True
        return origin

    def _difference(self, variant: Variant, state: State, trace: Trace) -> Origin | None:
        now = variant.numbers_in(state)
        numbers = tuple(now.get(index, number) for index, number in enumerate(variant.numbers))
        if origin := first_difference(replace(self.graph_hash, numbers=numbers), trace):
            return origin
        for node in placeholders(trace.graph):
            port = info(node).port
            if port and port.kind == "constant":
                tensor = _tensor(variant.constants[port.name], state)
                if not isinstance(tensor, Tensor) or not equal_values(tensor, trace.constants[port.name]):
                    return next((info(user).origin for user in node.users if user.op != "output"), Origin())
        assert isinstance(trace.rebuild, OutputSpec)
        ours = {name: _settled(value, state) for name, value in variant.output_spec.others.items()}
        return None if _texts(ours) == _texts(trace.rebuild.others) else Origin()


def _distance(variant: Variant, state: State) -> int:
    return sum(not is_number(state.values.get(path)) for path in variant.changes(state))


def _same_source(one: str | Tensor, other: str | Tensor) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return equal_values(one, other)
    return str(one) == str(other)


def _texts(values: Mapping[str, object]) -> dict[str, str]:
    return {name: repr(value) for name, value in values.items() if is_scalar(value)}
