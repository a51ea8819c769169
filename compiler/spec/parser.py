"""Turn text into a `Spec`, checking everything that can be checked without a model."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import TypeVar, get_args

from shardfx.compiler.errors import SpecError
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.spec import syntax
from shardfx.compiler.spec.patterns import Pattern
from shardfx.compiler.spec.reader import UNSPLIT_WORDS, Reader
from shardfx.compiler.spec.source import MAX_TEXT_BYTES, Source, Span
from shardfx.compiler.spec.syntax import Tree, subtrees, tokens
from shardfx.compiler.spec.values import (
    AUTO_AXES,
    MAX_RANKS,
    UNIT_BYTES,
    USUAL_CHUNKS,
    Annotation,
    Attention,
    Bucket,
    Budget,
    Dtype,
    ExpertMethod,
    Experts,
    Fsdp,
    LayoutSpec,
    MeshSpec,
    Method,
    Microbatches,
    Moment,
    Offload,
    Offloaded,
    Overlap,
    Pad,
    Pipeline,
    Precision,
    Prefetch,
    Recompute,
    Schedule,
    Side,
    Spec,
    Tensor,
)

MAX_AXES = 16
MAX_COUNT = 4096  # of microbatches, chunks and prefetched buckets
MAX_SIZE_BYTES = 2**40
MAX_DIMS = 64
MAX_MULTIPLE = 2**20
MAX_ERRORS = 10

_Value = TypeVar("_Value")


def parse(text: str | bytes, file: str = "<spec>") -> Spec:
    """The `Spec` that `text` writes. Raises `SpecError`, in which the text is called `file`."""
    if not isinstance(text, str | bytes):
        raise TypeError(f"a spec's text is a str or bytes, not {type(text).__name__}")
    source = Source(text, file)
    return _spec(source, syntax.statements(source))


def find_errors(text: str | bytes, file: str) -> list[SpecError]:
    """The first error of each faulty line, as far as the other lines make sense without it."""
    errors: dict[int, SpecError] = {}
    while len(errors) < MAX_ERRORS:
        try:
            source = Source(text, file, skipped=errors)
            statements = syntax.statements(source)
            # A faulty line may have been the mesh.
            if not errors or any(statement.data == "mesh" for statement in statements):
                _spec(source, statements)
            break
        except SpecError as error:
            if error.line in errors:
                break
            errors[error.line] = error
    return [errors[line] for line in sorted(errors)]


def _spec(source: Source, statements: list[Tree]) -> Spec:
    read = Reader(source)

    def each(keyword: str) -> list[Tree]:
        return [statement for statement in statements if statement.data == keyword]

    def one(keyword: str, build: Callable[[Reader, Tree], _Value]) -> _Value | None:
        matches = each(keyword)
        if len(matches) > 1:
            raise read.span(matches[1]).error(
                f"{keyword} is already given on line {matches[0].meta.line}", "Keep one of the two."
            )
        return build(read, matches[0]) if matches else None

    mesh = one("mesh", _mesh)
    if mesh is None:
        span = read.span(statements[0]) if statements else Span(source.file)
        raise span.error("this spec has no mesh", "Add a line such as: mesh dp=*")
    read.mesh_axes = mesh.axes
    pipeline = one("pipeline", _pipeline)
    read.pipeline_axis = pipeline.axis if pipeline else None
    return Spec(
        mesh=mesh,
        inputs=tuple(_annotation(read, statement) for statement in each("input")),
        params=tuple(_annotation(read, statement) for statement in each("param")),
        outputs=tuple(_annotation(read, statement) for statement in each("output")),
        fsdp=one("fsdp", _fsdp),
        bucket=one("bucket", _bucket),
        prefetch=one("prefetch", _prefetch) or Prefetch(span=mesh.span),
        microbatches=one("microbatches", _microbatches) or Microbatches(span=(pipeline or mesh).span),
        pipeline=pipeline,
        recompute=tuple(_recompute(read, statement) for statement in each("recompute")),
        tensor=one("tensor", _tensor),
        precision=one("precision", _precision),
        pads=tuple(_pad(read, statement) for statement in each("pad")),
        attention=one("attention", _attention),
        experts=one("experts", _experts),
        offload=tuple(_offload(read, statement) for statement in each("offload")),
        memory=one("memory", _memory),
        overlap=one("overlap", _overlap),
        eager=tuple(read.pattern(tokens(statement)[1]) for statement in each("eager")),
    )


def load_spec(spec: Spec | str | os.PathLike[str]) -> Spec:
    """A spec from a `Spec`, a path or text. A one-line `str` that ends in `.shard` is a path."""
    if isinstance(spec, Spec):
        return spec
    if not isinstance(spec, str | bytes | os.PathLike):
        raise TypeError(f"a spec is a Spec, a path or text, not {type(spec).__name__}")
    is_name = isinstance(spec, str) and spec.endswith(".shard") and len(spec.splitlines()) == 1
    if isinstance(spec, str | bytes) and not is_name:
        return parse(spec)
    return parse(read_spec(os.fspath(spec)), os.fspath(spec))


def read_spec(path: str) -> bytes:
    """A file's bytes, or enough of them to know that it is too long."""
    try:
        with open(path, "rb") as stream:
            return stream.read(MAX_TEXT_BYTES + 1)
    except (OSError, ValueError) as error:
        raise Span(path).error(
            f"cannot read this spec: {getattr(error, 'strerror', error)}",
            f"Check the path. The working directory is {os.getcwd()}.",
        ) from None


def parse_layout(text: str, mesh: Mesh) -> LayoutSpec:
    """One layout by itself, like `(dp, _, tp)`."""
    if not isinstance(text, str):
        raise TypeError(f'a layout is a str like "(dp, _)", not {type(text).__name__}')
    source = Source(text.strip(), "<layout>")
    return Reader(source, mesh.axes).layout(syntax.alone(source, "layout"))


def parse_pattern(text: str) -> Pattern:
    """One pattern by itself, like `layers.{0,1}.mlp`."""
    source = Source(text.strip(), "<pattern>")
    return Reader(source).pattern(tokens(syntax.alone(source, "pattern"))[0])


def _mesh(read: Reader, statement: Tree) -> MeshSpec:
    if not subtrees(statement):
        return MeshSpec(AUTO_AXES, (1, 1, None, 1, 1, 1), auto=True, span=read.span(statement))
    sizes: dict[str, int | None] = {}
    for option in subtrees(statement):
        axis, size = tokens(option)
        if axis.lower() in UNSPLIT_WORDS:
            raise read.span(axis).error(
                f"{axis} means an unsplit dim, so it cannot name an axis", "Rename it."
            )
        if axis in sizes:
            raise read.span(axis).error(f"axis {axis} is declared twice", "Rename or remove one of the two.")
        if len(sizes) == MAX_AXES:
            raise read.span(axis).error(f"this mesh has more than the limit of {MAX_AXES} axes")
        if size == "*" and None in sizes.values():
            raise read.span(size).error("only one size can be *", "Write a number for the other.")
        hint = "Write * for the size that fills the world size."
        sizes[str(axis)] = None if size == "*" else read.number(size, "an axis's size", 1, MAX_RANKS, hint)
    ranks = math.prod(count or 1 for count in sizes.values())
    if ranks > MAX_RANKS:
        raise read.span(statement).error(f"this mesh has {ranks} ranks, more than the limit of {MAX_RANKS}")
    return MeshSpec(tuple(sizes), tuple(sizes.values()), span=read.span(statement))


def _annotation(read: Reader, statement: Tree) -> Annotation:
    pattern = read.pattern(tokens(statement)[1])
    layout = read.layout(subtrees(statement)[0], in_mesh_order=statement.data == "param")
    return Annotation(pattern, layout, span=read.span(statement))


def _pad(read: Reader, statement: Tree) -> Pad:
    _, pattern, word = tokens(statement)
    text = {"false": "0", "true": "1"}.get(word.lower(), word.lower().replace("\N{MINUS SIGN}", "-"))
    if not re.fullmatch(r"[+-]?(inf|([0-9]{1,19}\.?|[0-9]{0,19}\.[0-9]+)(e[+-]?[0-9]{1,3})?)", text):
        raise read.span(word).error(
            "the value to pad with must be a number", "Write one such as 0, -100, 0.5, -inf or false."
        )
    value = int(text) if text.lstrip("+-").isdigit() else float(text)
    options = {name: values[0] for name, values in read.options(statement, "dim", "side", "multiple").items()}
    dim = read.number(options["dim"], "dim", -MAX_DIMS, MAX_DIMS - 1) if "dim" in options else 1
    side: Side = read.choice(options["side"], get_args(Side), "side") if "side" in options else "right"
    multiple = read.number(options["multiple"], "multiple", 1, MAX_MULTIPLE) if "multiple" in options else 1
    return Pad(read.pattern(pattern), value, dim, side, multiple, span=read.span(statement))


def _fsdp(read: Reader, statement: Tree) -> Fsdp:
    axes = read.ordered(read.axes(subtrees(statement)[0], []))
    options = read.options(statement, "stage")
    stage = read.number(options["stage"][0], "stage", 1, 3) if options else None
    return Fsdp(axes, stage, span=read.span(statement))


def _bucket(read: Reader, statement: Tree) -> Bucket:
    if tokens(statement)[1].lower() == "off":
        return Bucket(None, span=read.span(statement))
    hint = "Write a size such as 25MiB or 512KB, or off."
    return Bucket(_size(read, statement, "a bucket's size", hint), span=read.span(statement))


def _memory(read: Reader, statement: Tree) -> Budget:
    hint = "Write a size such as 72GiB or 22.5GB."
    return Budget(_size(read, statement, "the memory's size", hint), span=read.span(statement))


def _size(read: Reader, statement: Tree, what: str, hint: str) -> int:
    _, size, *unit = tokens(statement)
    if not unit:
        raise read.span(size).error(f"{what} needs a number and a unit", hint)
    scale = UNIT_BYTES[read.choice(unit[0], UNIT_BYTES, "unit")]
    if not 1 / Decimal(scale) <= Decimal(size) <= MAX_SIZE_BYTES / Decimal(scale):
        raise read.span(size).error(f"{what} must be from 1B to 1024GiB", hint)
    return round(Decimal(size) * scale)


def _prefetch(read: Reader, statement: Tree) -> Prefetch:
    options = read.options(statement, "forward", "backward", "at")
    forward, backward = (
        read.number(options[name][0], name, 0, MAX_COUNT) if name in options else 1
        for name in ("forward", "backward")
    )
    at: Moment = read.choice(options["at"][0], get_args(Moment), "value") if "at" in options else "pre"
    return Prefetch(forward, backward, at, span=read.span(statement))


def _microbatches(read: Reader, statement: Tree) -> Microbatches:
    count = read.number(tokens(statement)[1], "the number of microbatches", 1, MAX_COUNT)
    options = read.options(statement, "exact")
    exact = not options or read.choice(options["exact"][0], ("true", "false"), "value") == "true"
    return Microbatches(count, exact, stated=True, span=read.span(statement))


def _pipeline(read: Reader, statement: Tree) -> Pipeline:
    axis = read.axis(tokens(statement)[1])
    options = read.options(statement, "schedule", "split", "chunks", lists=["split"])
    schedule: Schedule = "1f1b"
    if "schedule" in options:
        schedule = read.choice(options["schedule"][0], get_args(Schedule), "schedule")
    chunks = usual = USUAL_CHUNKS.get(schedule, 1)
    if "chunks" in options:
        chunks = read.number(options["chunks"][0], "chunks", 1, MAX_COUNT)
        if chunks != usual and schedule != "interleaved":
            raise read.span(options["chunks"][0]).error(
                f"the {schedule} schedule has {'two stages' if usual == 2 else 'one stage'} a rank",
                "Remove chunks, or write schedule=interleaved.",
            )
    split = tuple(map(read.pattern, options.get("split", ())))
    return Pipeline(axis, schedule, split, chunks, span=read.span(statement))


def _recompute(read: Reader, statement: Tree) -> Recompute:
    options = read.options(statement, "keep")
    keeps = bool(options and read.choice(options["keep"][0], ("matmuls",), "value"))
    return Recompute(read.pattern(tokens(statement)[1]), keeps, span=read.span(statement))


def _offload(read: Reader, statement: Tree) -> Offload:
    _, word, pattern = tokens(statement)
    what: Offloaded = read.choice(word, get_args(Offloaded), "value")
    return Offload(what, read.pattern(pattern), span=read.span(statement))


def _tensor(read: Reader, statement: Tree) -> Tensor:
    return Tensor(read.axis(tokens(statement)[1]), span=read.span(statement))


def _precision(read: Reader, statement: Tree) -> Precision:
    options = read.options(statement, "compute", "reduce", "params")
    dtypes: dict[str, Dtype] = {
        name: read.choice(values[0], get_args(Dtype), "dtype") for name, values in options.items()
    }
    if "compute" not in dtypes and set(dtypes) != {"reduce"}:
        raise read.span(statement).error("precision needs a compute dtype", "Add compute=bf16.")
    return Precision(**dtypes, span=read.span(statement))


def _attention(read: Reader, statement: Tree) -> Attention:
    method: Method = read.choice(read.options(statement, "method")["method"][0], get_args(Method), "method")
    return Attention(method, span=read.span(statement))


def _overlap(read: Reader, statement: Tree) -> Overlap:
    return Overlap(
        read.choice(tokens(statement)[1], ("on", "off"), "value") == "on", span=read.span(statement)
    )


def _experts(read: Reader, statement: Tree) -> Experts:
    word = read.options(statement, "method")["method"][0]
    return Experts(read.choice(word, get_args(ExpertMethod), "method"), span=read.span(statement))
