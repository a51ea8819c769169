"""Write what the planners chose as ordinary statements, with few patterns."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from shardfx.compiler.errors import SpecError
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.printing import numberless
from shardfx.compiler.spec import (
    Annotation,
    Fsdp,
    LayoutSpec,
    MeshSpec,
    Pattern,
    Pipeline,
    Spec,
    parse_pattern,
)
from shardfx.compiler.spec.values import USUAL_CHUNKS, Recompute
from shardfx.passes.search.plan_candidates import Candidate
from shardfx.passes.search.plan_rows import Rows

_Value = TypeVar("_Value", bound=Hashable)
_UNMATCHABLE = r"[\s(){},=*#]"


def patterns(values: Mapping[str, _Value], names: Collection[str]) -> Iterator[tuple[Pattern, _Value]]:
    """Patterns that match just the names in `values`, out of `names`, each for those with one value.

    A name that no pattern can match is left out.
    """
    matchable = {name: value for name, value in values.items() if not re.search(_UNMATCHABLE, name)}
    texts = dict(_families(matchable, names, max((numberless(name).count("*") for name in names), default=0)))
    # Siblings share a line, as in `layers.*.attention.{q,k,v}.weight`.
    lines = defaultdict(list)
    for text, value in texts.items():
        *parent, module, leaf = ["", *text.split(".")]
        lines[tuple(parent), leaf if module else text, value].append(module)
    for (parents, leaf, value), modules in lines.items():
        for some in (modules[at : at + 16] for at in range(0, len(modules), 16)):
            middle = some[0] if len(some) == 1 else f"{{{','.join(some)}}}"
            with contextlib.suppress(SpecError):  # too long, or with an empty segment
                yield parse_pattern(".".join(filter(None, (*parents, middle, leaf)))), value


def _families(
    values: Mapping[str, _Value], names: Collection[str], stars: int
) -> Iterator[tuple[str, _Value]]:
    """Yield patterns with their values, in which `*` replaces up to `stars` of a name's first numbers.

    Each pattern has as many wildcards as it can while all the names that it matches have the same value.
    """
    families = defaultdict(list)
    for name in names:
        families[numberless(name, stars) if stars else name].append(name)
    for family, members in families.items():
        distinct = {values[name] for name in members if name in values}
        if len(distinct) == 1 and all(name in values for name in members):
            yield family, distinct.pop()
        elif distinct:
            yield from _families(values, members, stars - 1)


def layouts(dims: Mapping[str, tuple[Axes | None, ...]], names: Collection[str]) -> tuple[Annotation, ...]:
    return tuple(Annotation(pattern, LayoutSpec(entries)) for pattern, entries in patterns(dims, names))


def param_dims(
    shapes: Mapping[str, Shape], by_axis: Mapping[str, Mapping[str, int]]
) -> dict[str, tuple[Axes, ...]]:
    """Return the axes of each parameter's dims. `by_axis` has the dim that an axis splits, by parameter."""
    splits: dict[str, list[Axes]] = {}
    for axis, dims in by_axis.items():
        for name, dim in dims.items():
            entries = splits.setdefault(name, [()] * len(shapes[name]))
            entries[dim] += (axis,)
    return {name: tuple(entries) for name, entries in splits.items()}


def input_dims(
    candidate: Candidate, shapes: Mapping[str, Shape], rows: Rows, tokens: int
) -> dict[str, tuple[Axes, ...]]:
    data = tuple(axis for axis in ("rep", "dp", "ep") if candidate.sizes[axis] > 1)
    splits = {}
    for name, sizes in shapes.items():
        wanted = [(("cp",) * (candidate.cp > 1), tokens), *[((), 0)] * len(sizes)]
        wanted.insert(rows.dim, (data, rows.size))
        splits[name] = tuple(
            axes if size == length else () for size, (axes, length) in zip(sizes, wanted, strict=False)
        )
    return {name: dims for name, dims in splits.items() if any(dims)}


def input_layouts(
    dims: Mapping[str, tuple[Axes, ...]], shapes: Mapping[str, Shape]
) -> tuple[Annotation, ...]:
    """Return a statement for `**` and then the exceptions, since a loop may pass other inputs than these."""

    def leading(name: str) -> tuple[Axes, ...]:
        last = max((dim for dim, axes in enumerate(dims.get(name, ())) if axes), default=-1)
        return dims.get(name, ())[: last + 1]

    if not dims:
        return ()
    usual = min(map(leading, dims), key=len)
    exceptions = {
        name: dims.get(name, ((),) * len(shapes[name])) for name in shapes if leading(name) != usual
    }
    return Annotation(parse_pattern("**"), LayoutSpec((*usual, None))), *layouts(exceptions, shapes)


def write(
    chosen: Candidate,
    given: Spec,
    inputs: tuple[Annotation, ...],
    params: tuple[Annotation, ...],
    layers: Collection[Pattern],
) -> Spec:
    """Return the spec `given`, completed with the choices of the candidate `chosen`."""
    sizes = {axis: size for axis, size in chosen.sizes.items() if size > 1 or axis in given.named_axes}
    sizes = sizes or {"dp": 1}
    sharded = tuple(axis for axis in ("dp", "cp", "ep") if chosen.sizes[axis] > 1)
    pipeline = Pipeline("pp", chosen.schedule, chunks=USUAL_CHUNKS.get(chosen.schedule, 1))
    recompute = tuple(
        Recompute(layer, chosen.recomputed == "matmuls") for layer in layers if chosen.recomputed
    )
    return replace(
        given,
        mesh=MeshSpec(tuple(sizes), tuple(sizes.values()), span=given.mesh.span),
        inputs=given.inputs or inputs,
        params=params + given.params,
        tensor=None,
        memory=None,
        fsdp=replace(given.fsdp or Fsdp(sharded), stage=chosen.stage) if chosen.stage else given.fsdp,
        microbatches=replace(given.microbatches, count=chosen.microbatches),
        pipeline=given.pipeline or (pipeline if chosen.pp > 1 else None),
        recompute=given.recompute or recompute,
    )


def ranges(names: Collection[str]) -> Iterator[Pattern]:
    """Yield patterns that match just `names`, with ranges for their last numbers."""
    families = defaultdict[tuple[str, str | None], list[int]](list)
    for name in names:
        parts = re.fullmatch(r"(.*\.|)(0|[1-9][0-9]*)(\..*|)", name)
        if not re.search(_UNMATCHABLE, name):
            families[(parts[1], parts[3]) if parts else (name, None)] += [int(parts[2])] if parts else []
    for (prefix, suffix), numbers in families.items():
        if suffix is None:
            yield parse_pattern(prefix)
        for some in (sorted(numbers)[at : at + 128] for at in range(0, len(numbers), 128)):
            runs = (
                [number for _, number in run]
                for _, run in itertools.groupby(enumerate(some), lambda pair: pair[1] - pair[0])
            )
            choices = ",".join(f"{run[0]}..{run[-1]}" if run[1:] else str(run[0]) for run in runs)
            yield parse_pattern(prefix + (f"{{{choices}}}" if some[1:] else choices) + (suffix or ""))
