"""Learn how a step uses the Python numbers that keep changing, so that it need not be traced for each value.

The step is traced once with a `Number` in place of each. Arithmetic on one gives another, with its formula. A
comparison, or a use that needs the plain value, gives a condition. An op on tensors gets a sentinel, which is
found again among the numbers of the graph.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import math
import numbers
import operator
import types
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from shardfx.compiler.state.places import Location
from shardfx.compiler.state.python_state import State
from shardfx.compiler.state.summaries import Substitute
from shardfx.compiler.state.walker import LOSS

# From the values of a state, by path.
Formula = Callable[[Mapping[str, Any]], Any]


def is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool | enum.Enum)


@dataclass
class Uses:
    """What one trace did with its `Number`s."""

    conditions: list[tuple[Formula, str]] = field(default_factory=list)  # each with the `repr` of its outcome
    sentinels: dict[float, Formula] = field(default_factory=dict)
    indices: dict[Hashable, int] = field(default_factory=dict)  # of the sentinels, by expression


def _apply(function: Callable[..., Any], *args: Any) -> Any:
    traced = next(arg for arg in args if type(arg) is Number)
    if any(isinstance(arg, Tensor) for arg in args):
        return NotImplemented  # so that the tensor's method is called
    if not all(isinstance(arg, numbers.Real) for arg in args):
        return function(*(arg.plain() if type(arg) is Number else arg for arg in args))
    parts = [arg.formula if type(arg) is Number else (lambda _, arg=arg: arg) for arg in args]
    value = function(*(arg.value if type(arg) is Number else arg for arg in args))
    expression = function, *(arg.expression if type(arg) is Number else repr(arg) for arg in args)
    result = Number(
        value, expression, lambda values: function(*[part(values) for part in parts]), traced.uses
    )
    return result if is_number(value) else result.plain()


class Number(Substitute):
    """A number that records its uses. It does not subclass float, whose value C code could read unseen."""

    __slots__ = ("expression", "formula", "uses", "value")
    __array_ufunc__ = None

    def __init__(self, value: Any, expression: Hashable, formula: Formula, uses: Uses) -> None:
        self.value, self.expression, self.formula, self.uses = value, expression, formula, uses

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return type(self.value)

    def plain(self) -> Any:
        self.uses.conditions.append((self.formula, repr(self.value)))
        return self.value

    def _for_torch(self) -> Any:
        if isinstance(self.value, numbers.Integral):
            return self.plain()  # it may be a size or a dim
        # Between 0 and 1, which every op accepts, and with more digits than anyone would write.
        sentinel = (
            self.uses.indices.setdefault(self.expression, len(self.uses.indices) + 1) * math.pi % 0.75 + 0.125
        )
        self.uses.sentinels[sentinel] = self.formula
        return sentinel

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def plain(value: Any) -> Any:
            return value._for_torch() if type(value) is Number else value

        args, kwargs = fx.node.map_aggregate((tuple(args), kwargs or {}), plain)
        return func(*args, **kwargs)

    def __bool__(self) -> bool:
        return bool(_apply(operator.ne, self, 0))

    def __deepcopy__(self, memo: Any) -> Number:
        return self

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.value, name)
        self.plain()
        return attribute


def _define_operators() -> None:
    def method(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: _apply(function, *args)

    def reflected(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, other: _apply(function, other, self)

    def conversion(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *args: function(self.plain(), *args)

    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        setattr(Number, f"__{name}__", method(getattr(operator, name)))
        setattr(Number, f"__r{name}__", reflected(getattr(operator, name)))
    for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs"):
        setattr(Number, f"__{name}__", method(getattr(operator, name)))
    for function in (round, math.floor, math.ceil, math.trunc):
        setattr(Number, f"__{function.__name__}__", method(function))
    for function in (float, operator.index, hash, repr, str, format):  # type: ignore[assignment]
        setattr(Number, f"__{function.__name__}__", conversion(function))
    Number.__int__ = lambda self: _apply(int, self).plain()  # type: ignore[attr-defined]


_define_operators()


def _is_changed_in_place(place: Location) -> bool:
    return place.scope.owned and isinstance(place.table, dict | list)


def _can_copy(owner: object) -> bool:
    if isinstance(owner, types.FunctionType | types.MethodType | types.ModuleType | functools.partial):
        return True
    is_own_dict = getattr(owner, "__dict__", None) is owner
    hooked = any(hasattr(type(owner), name) for name in ("__del__", "__copy__", "cache_info"))
    return owner is not None and not (isinstance(owner, type | Tensor) or hooked or is_own_dict)


class Substitution:
    """Puts substitutes, such as `Number`s, where a step reads them, and writes to no global for that.

    A module's attribute is set for the time of the trace. Of whatever else leads from there or from the loss
    to a value, the step gets a copy: of a function, with globals and cells of its own. A class cannot be
    copied, so a value that is reached through one is not substituted.
    """

    def __init__(self, state: State, paths: Iterable[str], substitute: Callable[[str], Any]) -> None:
        self._state, self._copies = state, dict[int, Any]()
        self._paths_to: defaultdict[int, list[str]] = defaultdict(list)
        for path, value in state.values.items():
            self._paths_to[id(value)].append(path)
        self._affected: dict[str, None] = {}
        self.substitutes: dict[str, Any] = {}
        for path in paths:
            if (trail := self._trail(path)) is not None:
                self._affected |= trail
                self.substitutes[path] = substitute(path)

    def _trail(self, path: str) -> dict[str, None] | None:
        """All the places that lead to `path`, or None if one cannot be given another value."""
        trail, waiting = dict[str, None](), [path]
        while waiting:
            if (path := waiting.pop()) not in trail:
                trail[path], place = None, self._state.walk.places.get(path)
                if place is None:  # the model itself
                    return None
                if path != LOSS and not _is_changed_in_place(place):
                    if not _can_copy(place.owner):
                        return None
                    waiting += self._paths_to[id(place.owner)]
        return trail

    @contextlib.contextmanager
    def substituted(self) -> Iterator[Any]:
        """Yield the loss to trace. Meanwhile the state's inputs hold their substitutes."""
        places = {path: self._state.walk.places[path] for path in self._affected}
        own = {path: place for path, place in places.items() if _is_changed_in_place(place)}
        try:
            for path, place in own.items():
                place.table[place.key] = self._value(path)
            yield self._value(LOSS) if LOSS in places else self._state.loss
        finally:
            for path, place in own.items():
                place.table[place.key] = self._state.values[path]

    def _value(self, path: str) -> Any:
        if path in self.substitutes:
            return self.substitutes[path]
        original = self._state.values[path]
        if id(original) not in self._copies:
            places = ((path, self._state.walk.places[path]) for path in self._affected)
            self._copy(original, {path: place for path, place in places if place.owner is original})
        return self._copies[id(original)]

    def _copy(self, original: Any, parts: Mapping[str, Location]) -> None:
        """Copy `original`. A mutable copy is registered before it is filled, as its parts may refer to it."""
        if isinstance(original, tuple | types.MethodType | functools.partial):
            new = {place.key: self._value(path) for path, place in parts.items()}
            self._copies.setdefault(id(original), _rebuilt(original, new))
            return
        duplicate = self._copies[id(original)] = _shell(original, parts.values())
        for path, place in parts.items():
            value = self._value(path)
            if isinstance(place.table, types.CellType):
                duplicate.__closure__[original.__code__.co_freevars.index(place.key)].cell_contents = value
            elif place.table is original:
                duplicate[place.key] = value
            elif place.table is getattr(original, "__globals__", NotImplemented):
                duplicate.__globals__[place.key] = value
            elif place.table is None:
                object.__setattr__(duplicate, place.key, value)
            else:
                vars(duplicate)[place.key] = value


def _rebuilt(original: Any, new: Mapping[Any, Any]) -> Any:
    if isinstance(original, tuple):
        items = [new.get(index, item) for index, item in enumerate(original)]
        return getattr(original, "_make", tuple)(items)
    if isinstance(original, types.MethodType):
        return types.MethodType(
            new.get("__func__", original.__func__), new.get("__self__", original.__self__)
        )
    func, args, keywords = (new.get(name, getattr(original, name)) for name in ("func", "args", "keywords"))
    return functools.partial(func, *args, **keywords)


def _shell(original: Any, parts: Iterable[Location]) -> Any:
    shell: Any
    if isinstance(original, types.ModuleType):
        shell = types.ModuleType(original.__name__)
    elif isinstance(original, types.FunctionType):
        replaced = {id(place.table) for place in parts}
        cells = tuple(
            types.CellType() if id(cell) in replaced else cell for cell in original.__closure__ or ()
        )
        shell = types.FunctionType(
            original.__code__, dict(original.__globals__), None, original.__defaults__, cells
        )
        shell.__kwdefaults__ = original.__kwdefaults__
    else:
        return copy.copy(original)
    vars(shell).update(vars(original))
    return shell
