"""Rules that users give for their own ops."""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import argument, info, operands
from shardfx.compiler.ir.rule import Local, Rule
from shardfx.compiler.ops.kernels import KERNELS, Backward, Forward, Terms
from shardfx.compiler.rules.table import RULES
from shardfx.compiler.state.code import is_users
from shardfx.compiler.torch_private import overloads_of, tensor_arguments

_EXAMPLE = '"m k, k n -> m n"'


@dataclass(frozen=True, eq=False)
class UserRule:
    """A rule from `register_rule`, with the kinds of calls that it has been tried on."""

    text: str
    summed: bool = False
    checked: set[tuple[str, str]] = field(default_factory=set)

    def __call__(self, node: fx.Node) -> Rule:
        return _apply(self.text, node)


FUNCTION_RULES: weakref.WeakKeyDictionary[type, UserRule] = weakref.WeakKeyDictionary()


def register_rule(op: Any, rule: str, *, summed: str | Iterable[str] = ()) -> None:
    """Say how a custom op or an `autograd.Function` may be split, so that it can run on shards.

    `rule` names the dims of each tensor argument and each result, like `"m k, k n -> m n"`. Dims with one
    name are split alike, `_` is a dim that must not be split, and `...` stands for any batch dims. A name
    that a result lacks must be in `summed`, which promises that the shards' results add up to the full
    result. The op is called on shards with its other arguments unchanged. A custom op's backward op needs a
    rule of its own. A Function's backward is split as its forward is.
    """
    overloads = overloads_of(op)
    is_function = isinstance(op, type) and issubclass(op, torch.autograd.Function)
    if not (overloads or is_function):
        raise CompileError(
            f"register_rule needs an op, but got {op!r}. Pass what torch.library.custom_op returned, "
            "torch.ops.NAMESPACE.NAME, or a subclass of torch.autograd.Function. A plain Python function is "
            "traced through, and needs no rule."
        )
    if is_function and not is_users(op.__module__):
        raise CompileError(
            f"{op.__name__} is a Function of {op.__module__}, which is traced and takes no rule. Register "
            "the rule for a subclass of your own, and call that."
        )
    sums = set(re.findall(r"[^\s,]+", summed if isinstance(summed, str) else " ".join(summed)))
    try:
        _check(rule, sums)
    except ValueError as error:
        name = op.__name__ if is_function else overloads[0]
        raise CompileError(f"The rule {rule!r} for {name} is wrong: {error}.") from None
    if is_function:
        FUNCTION_RULES[op] = UserRule(rule, bool(sums))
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
    return _parse(node, text, terms, right.split(","))


def terms_of(text: str, operands: Sequence[bool], results: Sequence[bool] | None = None) -> Terms:
    """Match a rule to a kernel's call. The flags tell tensors from None, whose term may be left out."""

    def present(side: str, flags: Sequence[bool] | None, noun: str) -> tuple[str, ...]:
        terms = side.split(",")
        if flags is not None and len(terms) > sum(flags):
            terms = [term for term, is_tensor in zip(terms, flags, strict=False) if is_tensor]
        if flags is not None and len(terms) != sum(flags):
            raise CompileError(
                f"the rule {text!r} does not fit this call, which has {sum(flags)} tensor {noun}. "
                "Correct its register_rule call."
            )
        return tuple(terms)

    left, right = text.split("->")
    return Terms(text, present(left, operands, "arguments"), present(right, results, "results"))


def kernel_rule(node: fx.Node) -> Rule | None:
    """The user's rule for the code that a kernel op runs."""
    kernel = KERNELS[node.target]
    if kernel.terms is None:
        return None
    text, ins, outs = kernel.terms
    is_backward = isinstance(kernel, Backward)
    outs += ("_",) * isinstance(kernel, Forward)

    def with_local_sizes(local: Local) -> fx.Node:
        return local.same(sizes=[size for index in range(len(outs)) for size in local.result_shape(index)])

    rule = _parse(node, text, ins + ("_",) * is_backward, outs)
    return replace(rule, local=with_local_sizes, context=len(ins) if is_backward else None)


def _parse(node: fx.Node, text: str, ins: Sequence[str], outs: Sequence[str]) -> Rule:
    try:
        parsed = Rule.parse(node, f"{','.join(ins)} -> {','.join(outs)}")
        grown = [name for name in parsed.sizes if not any(name in places for places in parsed.operands)]
        if grown and not isinstance(KERNELS.get(node.target), Backward):
            raise ValueError(f"{grown[0]} is longer in a result than in every argument")
    except ValueError as error:
        raise CompileError(
            f"The rule {text!r} does not fit {info(node).origin}: {error}. Correct its register_rule call."
        ) from None
    return parsed
