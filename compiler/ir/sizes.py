"""Sizes that vary from call to call, as polynomials over the inputs' dims. This module does not import torch.

A `Size` stands wherever an int would in a shape, a layout or an op's arguments. It carries a hint: its value
in the call being compiled.

    a + b, a * b, a // b, a % b    give a Size, or an int if nothing varies any more
    a == b, hash(a), gcd(a, b)     go by structure: `==` is true only if the two are equal in every call
    a < b, bool(a), same(a, b)     go by the hints, and record a guard, which a later call must pass
    int(a), range(a), a / b        record the guard that `a` equals its hint

So code that was written for ints stays right, and at worst makes a program for one size, unless it draws a
conclusion from `!=`: that needs `same`. A choice that only bears on speed should use `hint`, and no guard.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from types import MappingProxyType
from typing import Any, TypeVar

Bindings = Mapping[str, int]
NO_SIZES: Bindings = MappingProxyType({})
_Value = TypeVar("_Value")
_remembered = functools.lru_cache(maxsize=4096)  # every layer repeats the same arithmetic


class HostInt:
    """A number among an op's arguments that the host works out for each call."""

    __slots__ = ()

    def value(self, bindings: Bindings) -> Any:
        raise NotImplementedError


@dataclass(eq=False)
class SizeConstraints:
    """All that one compile has assumed of its symbols."""

    conditions: dict[Formula, bool] = field(default_factory=dict)  # each with its outcome
    pinned: dict[str, str] = field(default_factory=dict)  # by symbol: the line that needed its value
    _sealed: bool = False

    def symbol(self, name: str, hint: int) -> int:
        """A new size. It is typed as the int that it stands in for."""
        size: int = _size({(Symbol(name, hint, self),): 1})
        return size

    @contextlib.contextmanager
    def sealed(self) -> Iterator[None]:
        """Wrap a run of the program, during which an unbound size must not fall back to its hint."""
        self._sealed = True
        try:
            yield
        finally:
            self._sealed = False

    def decide(self, condition: Formula) -> bool:
        assert not self._sealed, f"{condition} was not bound to this call's sizes"
        return self.conditions.setdefault(condition, bool(condition.hint))


@dataclass(frozen=True, eq=False, repr=False)
class Symbol(HostInt):
    """One of a call's sizes. Those of different compiles are never equal, so caches cannot mix up guards."""

    name: str
    hint: int
    guards: SizeConstraints

    def value(self, bindings: Bindings) -> int:
        return bindings[self.name]

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class Formula(HostInt):
    """A function of sizes that is no polynomial: a floor division, a comparison, or a float."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    @functools.cached_property
    def hint(self) -> Any:
        return self.function(*map(hint, self.args))

    @property
    def guards(self) -> SizeConstraints:
        return next(arg.guards for arg in self.args if isinstance(arg, Size | Formula))

    def value(self, bindings: Bindings) -> Any:
        return self.function(*[arg.value(bindings) if isinstance(arg, HostInt) else arg for arg in self.args])

    def __repr__(self) -> str:
        if self.function is operator.floordiv:
            return "({}//{})".format(*self.args)
        return f"{self.function.__name__}({', '.join(map(repr, self.args))})"


Atom = Symbol | Formula
# The coefficient of each product of atoms, which are sorted by their text.
_Terms = Mapping[tuple[Atom, ...], int]


def _arithmetic(on_sizes: Callable[[Any, Any], Any], on_floats: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def apply(left: Any, right: Any) -> Any:
        if isinstance(left, float) or isinstance(right, float):
            return on_floats(float(left), float(right))
        known = isinstance(left, _INTEGERS) and isinstance(right, _INTEGERS)
        return on_sizes(left, right) if known else NotImplemented

    return apply, lambda self, other: apply(other, self)


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[Size, Any], bool]:
    return lambda self, other: decide(function, self, other)


def _terms(size: int | Size) -> _Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def _size(terms: _Terms) -> Any:
    terms = {product: count for product, count in terms.items() if count}
    return Size(terms) if any(terms) else terms.get((), 0)


@_remembered
def _add(left: int | Size, right: int | Size) -> Any:
    terms = dict(_terms(left))
    for product, count in _terms(right).items():
        terms[product] = terms.get(product, 0) + count
    return _size(terms)


@_remembered
def _multiply(left: int | Size, right: int | Size) -> Any:
    if left == 1 or right == 1:
        return right if left == 1 else left
    terms: dict[tuple[Atom, ...], int] = {}
    for first, count in _terms(left).items():
        for second, times in _terms(right).items():
            product = tuple(sorted(first + second, key=repr)) if first and second else first + second
            terms[product] = terms.get(product, 0) + count * times
    return _size(terms)


@_remembered
def _floor_divide(top: Any, bottom: Any) -> Any:
    if bottom == 1 or top == 0:
        return top
    _, top, bottom = _cofactors(top, bottom)
    if isinstance(bottom, Size):
        return as_size(Formula(operator.floordiv, (top, bottom)))
    top, bottom = (top, bottom) if bottom > 0 else (-top, -bottom)
    quotient = _size({product: count // bottom for product, count in _terms(top).items()})
    rest = top - quotient * bottom
    return (
        quotient + as_size(Formula(operator.floordiv, (rest, bottom))) if isinstance(rest, Size) else quotient
    )


class Size(HostInt):
    """A polynomial with integer coefficients that is not a constant."""

    __slots__ = ("_hash", "hint", "terms")

    def __init__(self, terms: _Terms) -> None:
        self.terms, self._hash = terms, hash(frozenset(terms.items()))
        self.hint: int = self.of_atoms(operator.attrgetter("hint"))

    @property
    def guards(self) -> SizeConstraints:
        return next(filter(None, self.terms))[0].guards

    def of_atoms(self, value: Callable[[Atom], Any]) -> Any:
        total = 0
        for product, count in self.terms.items():
            for atom in product:
                count *= value(atom)
            total += count
        return total

    def value(self, bindings: Bindings) -> Any:
        return self.of_atoms(lambda atom: atom.value(bindings))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Size) and self.terms == other.terms)

    def __repr__(self) -> str:
        texts = sorted(
            (
                count < 0,
                not product,
                "*".join(map(repr, product if abs(count) == 1 else (abs(count), *product))),
            )
            for product, count in self.terms.items()
        )
        text = "".join("+-"[negative] + (text or "1") for negative, _, text in texts).removeprefix("+")
        return f"({text})" if len(texts) > 1 else text

    __add__, __radd__ = _arithmetic(_add, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda left, right: _add(left, -right), operator.sub)
    __mul__, __rmul__ = _arithmetic(_multiply, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_floor_divide, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda top, bottom: top - top // bottom * bottom, operator.mod)
    __truediv__, __rtruediv__ = _arithmetic(lambda top, bottom: int(top) / int(bottom), operator.truediv)
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))

    def __neg__(self) -> Any:
        return _multiply(self, -1)

    def __bool__(self) -> bool:
        return not same(self, 0)  # type: ignore[arg-type]

    def __index__(self) -> int:
        frame = sys._getframe(1)
        while frame.f_code.co_filename == __file__ and frame.f_back:
            frame = frame.f_back
        pin(self, f"{frame.f_code.co_filename}:{frame.f_lineno}")
        return self.hint


_INTEGERS = (int, Size)


def as_size(atom: Atom) -> Any:
    return Size({(atom,): 1})


def hint(size: Any) -> Any:
    """The value in the call being compiled, with no guard."""
    return size.hint if isinstance(size, Size | Formula) else size


def decide(comparison: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    if isinstance(left, _INTEGERS) and isinstance(right, _INTEGERS):
        left, right = left - right, 0
    if not (isinstance(left, Size | Formula) or isinstance(right, Size | Formula)):
        return comparison(left, right)
    condition = Formula(comparison, (left, right))
    return condition.guards.decide(condition)


def same(left: int, right: int) -> bool:
    """Whether two sizes are equal in this call, and so in every call that its program serves."""
    return left == right or decide(operator.eq, left, right)


def fixed(size: int) -> int:
    """Return the size's hint, and guard on it. Use this only for a size with few possible values."""
    value: int = hint(size)
    same(size, value)
    return value


def pin(size: Any, place: str) -> None:
    """Serve only the calls in which `size` equals its hint, for the sake of the line `place`."""
    fixed(size)
    for symbol in symbols(size):
        symbol.guards.pinned.setdefault(symbol.name, place)


def symbols(value: Any) -> set[Symbol]:
    if isinstance(value, Size):
        return {symbol for product in value.terms for atom in product for symbol in symbols(atom)}
    if isinstance(value, Formula):
        return set().union(*map(symbols, value.args))
    return {value} if isinstance(value, Symbol) else set()


def gcd(*sizes: int) -> int:
    """Return the greatest common divisor that holds in every call. For `seq` and 2 it is always 1."""
    divisor = math.gcd(*(size for size in sizes if not isinstance(size, Size)))
    for size in sizes:
        if isinstance(size, Size):
            divisor = size if divisor == 0 else _cofactors(divisor, size)[0]
    return -divisor if hint(divisor) < 0 else divisor


def lcm(left: int, right: int) -> int:
    return left // gcd(left, right) * right


def slice_bounds(start: int | None, stop: int | None, size: int) -> tuple[int, int]:
    """Where `[start:stop]` begins and ends in a dim of `size`."""

    def place(index: int) -> int:
        return max(index + size, 0) if index < 0 else min(size, index)

    return 0 if start is None else place(start), size if stop is None else place(stop)


@_remembered
def _cofactors(left: Any, right: Any) -> tuple[Any, Any, Any]:
    """The greatest common divisor, and what is left of each."""
    # Only sizes that vary need sympy, which takes long to import.
    import sympy  # type: ignore[import-untyped]

    atoms = sorted({atom for size in (left, right) for product in _terms(size) for atom in product}, key=repr)
    ring, *_ = sympy.ring([f"x{at}" for at in range(len(atoms))], sympy.ZZ)

    def polynomial(size: Any) -> Any:
        terms = ((Counter(product), count) for product, count in _terms(size).items())
        return ring({tuple(powers[atom] for atom in atoms): count for powers, count in terms})

    def product(powers: Iterable[int]) -> tuple[Atom, ...]:
        return tuple(atom for atom, power in zip(atoms, powers, strict=True) for _ in range(power))

    factors = polynomial(left).cofactors(polynomial(right))
    common, left, right = (
        _size({product(at): int(count) for at, count in factor.items()}) for factor in factors
    )
    return common, left, right


def map_sizes(value: _Value, function: Callable[[Any], Any]) -> _Value:
    """Apply `function` to each size in nested containers and dataclasses. Return `value` if it has none."""
    if value is None or isinstance(value, int | str):
        return value
    result: Any = value
    if isinstance(value, Size | Formula):
        result = function(value)
    elif isinstance(value, list | tuple):
        items = [item if type(item) is int else map_sizes(item, function) for item in value]
        if any(map(operator.is_not, items, value)):
            result = getattr(type(value), "_make", type(value))(items)
    elif isinstance(value, dict):
        items = map_sizes(before := list(value.values()), function)
        result = value if items is before else dict(zip(value, items, strict=True))
    elif is_dataclass(value) and not isinstance(value, type):
        given = {member.name: getattr(value, member.name) for member in fields(value) if member.init}
        changed = map_sizes(given, function)
        result = value if changed is given else replace(value, **changed)
    return result  # type: ignore[no-any-return]


def guards_of(value: object) -> SizeConstraints | None:
    """Return the guards of the compile that the sizes in `value` belong to, or None if it has no sizes."""
    sizes: list[Size | Formula] = []
    map_sizes(value, lambda size: sizes.append(size) or size)  # type: ignore[func-returns-value]
    return sizes[0].guards if sizes else None


def varies(value: object) -> bool:
    """Whether there is a size that varies anywhere in `value`."""
    return guards_of(value) is not None


def at_hints(value: _Value) -> _Value:
    """Replace the sizes in `value` with their values in the call being compiled, for cost estimates."""
    return map_sizes(value, hint)


def bound(value: _Value, bindings: Bindings) -> _Value:
    """`value` with ints in place of its sizes."""
    return map_sizes(value, lambda size: size.value(bindings))
