"""What an op's dims have to do with each other. Rules state facts; they never choose collectives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import fx

from shardfx.compiler.ir.graph import TensorType, operands, result_types, shape
from shardfx.compiler.ir.layout import Layout, Reduction, Shape, Split
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.sizes import same


class Place(NamedTuple):
    """Where a named factor sits in a tensor: index `i` of `dim` has the digit `i // stride % size`."""

    dim: int
    stride: int = 1


class Factor(NamedTuple):
    """A named part of a dim."""

    name: str
    size: int
    stride: int = 1


Places = Mapping[str, Place]
# What a dim is called: one name, names for parts of it, or None if it must not be split.
Name = str | tuple[Factor, ...] | None
Names = Sequence[Name]


def dim_names(term: str, dims: Shape) -> list[str | None]:
    """Return the name that a term like `... k _` gives each dim of a shape."""
    words: list[str | None] = [None if word == "_" else word for word in term.split()]
    if "..." in words:
        at, count = words.index("..."), len(dims) - len(words) + 1
        words[at : at + 1] = [f"...{back}" for back in range(count, 0, -1)]
    if len(words) != len(dims):
        raise ValueError(f"'{term.strip()}' does not describe shape {list(dims)}")
    return words


class Local(Protocol):
    """One rank's view of an op that is split, for a rule that must adapt the call to its shards."""

    @property
    def node(self) -> fx.Node:
        """The op on full tensors."""

    def arg(self, name: str) -> Any:
        """An argument by its name in the schema, with tensors as this rank's nodes."""

    def operand_shape(self, index: int) -> Shape: ...

    def result_shape(self, index: int = 0) -> Shape: ...

    def is_split(self, factor: str) -> bool: ...

    def member(self, axes: Axes) -> int:
        """This rank's place in its group over `axes`."""

    def positions(self, factor: str) -> fx.Node:
        """An int64 vector of the digits of `factor` that this rank holds, ascending and never empty."""

    def same(self, /, **changed: Any) -> fx.Node:
        """Call the op itself, with some arguments changed."""

    def call(self, target: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        """Call an op or a module-level function of tensors that gives the op's local results."""

    def prepare(self, kind: TensorType, target: Callable[..., Any], *args: Any) -> fx.Node:
        """Like `call`, for a tensor of type `kind` that the op then takes as an operand."""


@dataclass(frozen=True)
class Rule:
    """Named factors that an op's operands and results share.

    Splitting a factor splits it in every tensor that has it. A result that lacks it is left with a
    `reduction` still to do (it is partial), and an operand that lacks it must be replicated. A dim with no
    name is never split. A rank with an empty shard of any factor does not run the op, so a rule need not care
    for that case.
    """

    sizes: Mapping[str, int]
    operands: tuple[Places, ...]
    results: tuple[Places, ...]
    reduction: Reduction = "sum"
    # Sets of operands in which the op is jointly linear: if all of one set are partial, so is the result.
    linear: tuple[tuple[int, ...], ...] = ()
    # Makes the call on shards. Without it, the op is called with its arguments as they are.
    local: Callable[[Local], fx.Node] | None = None
    # Axes over which no result is left partial, whatever factor it lacks. Only passes give a rule any.
    complete: frozenset[str] = frozenset()
    # An operand that each shard takes as another op's same shard left it, so the two ops are split alike.
    context: int | None = None

    @staticmethod
    def of(node: fx.Node, ins: Sequence[Names], outs: Sequence[Names], **fields: Any) -> Rule:
        """A rule from the names of dims. A dim of size 1 is never split, so it may broadcast."""
        sizes: dict[str, int] = {}

        def places(names: Names, dims: Shape) -> Places:
            by_factor = {}
            for dim, (called, length) in enumerate(zip(names, dims, strict=True)):
                if called is None or length <= 1:
                    continue
                for name, size, stride in [(called, length, 1)] if isinstance(called, str) else called:
                    if size <= 1:
                        continue
                    if not same(sizes.setdefault(name, size), size) or name in by_factor:
                        raise ValueError(f"factor {name} cannot be dim {dim} of shape {list(dims)}")
                    by_factor[name] = Place(dim, stride)
            return by_factor

        in_places = tuple(places(names, shape(at)) for names, at in zip(ins, operands(node), strict=True))
        out_places = tuple(
            places(names, kind.shape) if kind else {}
            for names, kind in zip(outs, result_types(node), strict=True)
        )
        return Rule(sizes, in_places, out_places, **fields)

    @staticmethod
    def parse(node: fx.Node, text: str, **fields: Any) -> Rule:
        """A rule from text like `m k, k n -> m n`. `_` is an unsplit dim, and `...` any broadcast dims."""
        left, right = (side.split(",") for side in text.split("->"))
        ins, outs = operands(node), result_types(node)
        if (len(left), len(right)) != (len(ins), len(outs)):
            raise ValueError(f"the op has {len(ins)} tensor operands and {len(outs)} results")
        return Rule.of(
            node,
            [dim_names(term, shape(at)) for term, at in zip(left, ins, strict=True)],
            [dim_names(term, kind.shape) if kind else () for term, kind in zip(right, outs, strict=True)],
            **fields,
        )

    def factor_split(self, places: Places, dim: int, split: Split) -> FactorSplit | None:
        """`split` of a tensor's `dim` as a split of the named factor that holds it, if one does."""
        for name, place in places.items():
            inside = split.stride % place.stride == 0 and place.stride * self.sizes[name] % split.extent == 0
            if place.dim == dim and inside:
                return FactorSplit(name, split.restrided(split.stride // place.stride))
        return None


class FactorSplit(NamedTuple):
    """A split of one named factor."""

    factor: str
    split: Split

    def on(self, places: Places) -> tuple[int, Split] | None:
        """The dim and split that this means for a tensor, if the tensor has the factor."""
        place = places.get(self.factor)
        return place and (place.dim, self.split.restrided(self.split.stride * place.stride))


def splits_of(factor_splits: Sequence[FactorSplit], *factors: str) -> tuple[Split, ...]:
    return tuple(split for factor, split in factor_splits if factor in factors)


@dataclass(frozen=True)
class Assignment:
    """How one op is split: the factors that are, and the partial sums that pass through it."""

    rule: Rule
    factor_splits: tuple[FactorSplit, ...] = ()
    carried: tuple[tuple[str, tuple[int, ...]], ...] = ()  # (axis, the operands that are partial over it)
    has_rule: bool = True  # if not, `rule` only says that nothing is split

    @staticmethod
    def elementwise(sizes: Shape, layout: Layout) -> Assignment:
        """Return the assignment for a linear op of one tensor that keeps its shape and its layout."""
        places = {f"d{dim}": Place(dim) for dim in range(len(sizes))}
        rule = Rule(dict(zip(places, sizes, strict=True)), (places,), (places,))
        factor_splits = tuple(FactorSplit(f"d{dim}", split) for dim, split in layout.splits)
        return Assignment(rule, factor_splits, tuple((axis, (0,)) for axis in layout.partial_axes))

    @property
    def axes(self) -> Axes:
        claimed = tuple(axis for factor_split in self.factor_splits for axis in factor_split.split.axes)
        return claimed + tuple(axis for axis, _ in self.carried)

    def operand_layout(self, index: int) -> Layout:
        return self._operand_layouts[index]

    @functools.cached_property
    def _operand_layouts(self) -> tuple[Layout, ...]:
        return tuple(map(self._operand_layout, range(len(self.rule.operands))))

    def _operand_layout(self, index: int) -> Layout:
        if index == self.rule.context:
            return self._result_layout({})
        partial_axes = [axis for axis, members in self.carried if index in members]
        return _layout(
            self.factor_splits, tuple(self.rule.operands[index].items()), tuple(partial_axes), "sum"
        )

    def result_layout(self, index: int) -> Layout:
        return self._result_layouts[index]

    @functools.cached_property
    def _result_layouts(self) -> tuple[Layout, ...]:
        return tuple(map(self._result_layout, self.rule.results))

    def _result_layout(self, places: Places) -> Layout:
        reduced = [
            axis
            for factor_split in self.factor_splits
            if factor_split.factor not in places
            for axis in factor_split.split.axes
            if axis not in self.rule.complete
        ]
        partial_axes = reduced + [axis for axis, _ in self.carried]
        return _layout(self.factor_splits, tuple(places.items()), tuple(partial_axes), self.rule.reduction)


# Layers repeat, so a graph has few different layouts.
@functools.lru_cache(maxsize=4096)
def _layout(
    factor_splits: tuple[FactorSplit, ...],
    places: tuple[tuple[str, Place], ...],
    partial_axes: Axes,
    reduction: Reduction,
) -> Layout:
    return Layout.of(
        filter(None, (factor_split.on(dict(places)) for factor_split in factor_splits)),
        partial_axes,
        reduction,
    )
