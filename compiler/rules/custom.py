"""Rules that users give for their own ops."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import argument, info, operands
from shardfx.compiler.ir.rule import Rule
from shardfx.compiler.rules.table import RULES
from shardfx.compiler.torch_private import overloads_of, tensor_arguments

_EXAMPLE = '"m k, k n -> m n"'


@dataclass(frozen=True, eq=False)
class UserRule:
    """A rule from `register_rule`, with the kinds of calls that it has been tried on."""

    text: str
    checked: set[tuple[str, str]] = field(default_factory=set)

    def __call__(self, node: fx.Node) -> Rule:
        return _apply(self.text, node)


def register_rule(op: Any, rule: str, *, summed: str | Iterable[str] = ()) -> None:
    """Say how a custom op may be split, so that it need not run on full tensors.

    `rule` names the dims of each tensor argument and each result, like `"m k, k n -> m n"`. Dims with one
    name are split alike, `_` is a dim that must not be split, and `...` stands for any batch dims. A name
    that a result lacks must be in `summed`, which promises that the shards' results add up to the full
    result. The op is called on shards with its other arguments unchanged. Its backward op needs a rule of its
    own.
    """
    overloads = overloads_of(op)
    if not overloads:
        raise CompileError(
            f"register_rule needs an op, but got {op!r}. Pass what torch.library.custom_op returned, or "
            "torch.ops.NAMESPACE.NAME. A plain Python function is traced through, and needs no rule."
        )
    sums = set(re.findall(r"[^\s,]+", summed if isinstance(summed, str) else " ".join(summed)))
    try:
        _check(rule, sums)
    except ValueError as error:
        raise CompileError(f"The rule {rule!r} for {overloads[0]} is wrong: {error}.") from None
    RULES.update(dict.fromkeys(overloads, UserRule(rule)))


def _check(rule: str, summed: set[str]) -> None:
    if not isinstance(rule, str) or rule.count("->") != 1:
        raise ValueError(f"it must be text with one arrow, like {_EXAMPLE}")
    ins, outs = ([term.split() for term in side.split(",")] for side in rule.split("->"))
    for term in ins + outs:
        for word in term:
            if word != "..." and not word.isidentifier():
                raise ValueError(f"{word!r} is not a name, _ or ...; put spaces between names: {_EXAMPLE}")
            if word != "_" and term.count(word) > 1:
                raise ValueError(
                    f"{word} names two dims of one tensor; write _ for dims that must stay unsplit"
                )
    given = {word for term in ins for word in term} - {"_"}
    if new := sorted({word for term in outs for word in term} - given - {"_"}):
        raise ValueError(f"no argument has the dim {new[0]}, so a shard's size is unknown; write _ for it")
    missing = {word for word in given if any(word not in term for term in outs)}
    if unsummed := sorted(missing - summed):
        raise ValueError(
            f'a result lacks {unsummed[0]}; pass summed="{" ".join(sorted(missing))}" if the results of '
            "its shards add up to the full result, and otherwise write _ for it"
        )
    if unused := sorted(summed - missing):
        raise ValueError(f"{unused[0]} is in summed, but it is not an argument's dim that a result lacks")


def _apply(text: str, node: fx.Node) -> Rule:
    left, right = text.split("->")
    terms, names = left.split(","), tensor_arguments(node.target)
    if len(terms) == len(names) != len(operands(node)):
        terms = [term for term, name in zip(terms, names, strict=True) if argument(node, name) is not None]
    try:
        found = Rule.parse(node, f"{','.join(terms)} -> {right}")
        if grown := [name for name in found.sizes if not any(name in places for places in found.operands)]:
            raise ValueError(f"{grown[0]} is longer in a result than in every argument")
    except ValueError as error:
        raise CompileError(
            f"The rule {text!r} does not fit {info(node).origin}: {error}. Correct its register_rule call."
        ) from None
    return found
