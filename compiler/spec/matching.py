"""Give tensors the layouts that a spec's statements name them for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType

from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.spec.values import Annotation


def match_layouts(
    annotations: Sequence[Annotation],
    values: Mapping[str, Shape | None],
    noun: str,
    *,
    aliases: Mapping[str, tuple[str, ...]] = MappingProxyType({}),
    required: bool = True,
) -> dict[str, tuple[Axes, ...]]:
    """The axes of each dim, for those of `values` that a statement matches.

    A shape of None is a value that is not a tensor. `aliases` has all the names of a tied tensor under
    its first. Unless `required` is false, every statement must match something.
    """
    names = {first: tuple(dict.fromkeys((first, *aliases.get(first, ())))) for first in values}
    matched: dict[str, list[tuple[Annotation, list[str]]]] = {}
    for annotation in annotations:
        pattern, used = annotation.pattern, False
        for first, shape in values.items():
            # Wildcards pass over what has no dims.
            test = pattern.matches if shape else pattern.matches_literally
            if shape is not None and (hits := list(filter(test, names[first]))):
                matched.setdefault(first, []).append((annotation, hits))
                used = True
        if required and not used:
            if passed := next(filter(pattern.matches, values), None):
                what = "is not a tensor" if values[passed] is None else "has no dims"
                raise pattern.span.error(
                    f"no {noun} that can be split matches this pattern",
                    f"{passed} {what}. Remove the statement, or name another {noun}.",
                )
            splittable = [name for first, shape in values.items() if shape for name in names[first]]
            raise pattern.unmatched(splittable, noun)
    return {first: _last(matched[first], values[first] or ()) for first in values if first in matched}


def _last(matches: list[tuple[Annotation, list[str]]], shape: Shape) -> tuple[Axes, ...]:
    """The last statement's layout. A statement that no later one overrides by name must agree with it."""
    winner, (name, *_) = matches[-1]
    dims = winner.layout.dims(name, shape)
    overridden: set[str] = set()
    for annotation, hits in reversed(matches):
        if overridden.isdisjoint(hits) and annotation.layout.dims(hits[0], shape) != dims:
            raise winner.layout.span.error(
                f"{name} is tied to {hits[0]}, which line {annotation.span.line} gives the different "
                f"layout {annotation.layout}",
                "They are one tensor. Give both names the same layout, or name only one of them.",
            )
        overridden.update(hits)
    return dims
