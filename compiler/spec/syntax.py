"""Run the grammar over a source, and reword lark's errors for users."""

from __future__ import annotations

import functools
import re
from importlib import resources
from typing import Literal

import lark

from shardfx.compiler.errors import SpecError
from shardfx.compiler.spec.source import Source, suggestion

Tree = lark.Tree[lark.Token]

_FORMS = {
    "mesh": "mesh AXIS=N ..., as in mesh dp=4 tp=2, or mesh auto",
    "input": "input PATTERN LAYOUT, as in input ** (dp, ...)",
    "pad": "pad PATTERN VALUE [dim=N] [side=right|left] [multiple=N], as in pad labels -100",
    "param": "param PATTERN LAYOUT, as in param **.q_proj.weight (tp, _)",
    "output": "output PATTERN LAYOUT, as in output layers.* (dp, tp, _)",
    "fsdp": "fsdp AXES [stage=1|2|3], as in fsdp dp or fsdp (dp, cp)",
    "bucket": "bucket SIZE, as in bucket 25MiB, or bucket off",
    "prefetch": "prefetch [forward=N] [backward=N] [at=pre|post]",
    "microbatches": "microbatches N [exact=false]",
    "pipeline": "pipeline AXIS [schedule=NAME] [split=MODULE,...] [chunks=N]",
    "recompute": "recompute PATTERN [keep=matmuls], as in recompute layers.*",
    "offload": "offload params|activations PATTERN, as in offload params layers.{0..15}",
    "memory": "memory SIZE, as in memory 72GiB",
    "tensor": "tensor AXIS, as in tensor tp",
    "precision": "precision compute=bf16 [reduce=fp32] [params=bf16]",
    "attention": "attention method=gather|ring|all_to_all",
    "experts": "experts method=gather|all_to_all",
    "overlap": "overlap on, or overlap off",
    "eager": "eager PATTERN, as in eager vision_tower",
}
_EXAMPLES = {"layout": "(dp, _, tp)", "pattern": "layers.*.{attn,mlp}"}
_WORD = re.compile(r"\w+|\S")


@functools.cache
def _parser() -> lark.Lark:
    grammar = resources.files(__package__).joinpath("grammar.lark").read_text(encoding="utf-8")
    return lark.Lark(
        grammar, parser="lalr", lexer="contextual", start=["spec", *_EXAMPLES], propagate_positions=True
    )


def statements(source: Source) -> list[Tree]:
    try:
        return subtrees(_parser().parse("\n".join(source.lines) + "\n", start="spec"))
    except lark.UnexpectedInput as error:
        first = _WORD.search(source.lines[error.line - 1])
        assert first is not None, "a blank line always parses"
        if first[0].lower() in _FORMS:
            raise _unexpected(source, error, f"The form is {_FORMS[first[0].lower()]}.") from None
        span = source.span(error.line, first.start() + 1, len(first[0]))
        hint = suggestion(first[0], _FORMS, "statements")
        if re.fullmatch(r"\s*(\S*[/\\]\S*|\S+\.\w+)\s*", "".join(source.lines)):
            hint = "To read a spec from a file, pass a pathlib.Path, or a name that ends in .shard."
        raise span.error(f"unknown statement {first[0][:40]}", hint) from None


def alone(source: Source, rule: Literal["layout", "pattern"]) -> Tree:
    try:
        return _parser().parse("\n".join(source.lines).rstrip(), start=rule)
    except lark.UnexpectedInput as error:
        raise _unexpected(source, error, f"A {rule} looks like {_EXAMPLES[rule]}.") from None


def subtrees(tree: Tree) -> list[Tree]:
    return [child for child in tree.children if isinstance(child, lark.Tree)]


def tokens(tree: Tree) -> list[lark.Token]:
    return [child for child in tree.children if isinstance(child, lark.Token)]


def _unexpected(source: Source, error: lark.UnexpectedInput, hint: str) -> SpecError:
    line = source.lines[error.line - 1].rstrip()
    word = _WORD.match(line, error.column - 1)
    if word is None:
        return source.span(error.line, len(line) + 1).error("this line ends too soon", hint)
    return source.span(error.line, error.column, len(word[0])).error(f"unexpected {word[0][:40]}", hint)
