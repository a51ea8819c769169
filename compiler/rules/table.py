"""The table of rules and expansions, by op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from torch import fx

from shardfx.compiler.ir.rule import Rule

RuleMaker = Callable[[fx.Node], Rule | None]
_Maker = TypeVar("_Maker", bound=RuleMaker)
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Expansion(NamedTuple):
    function: Callable[..., Any]
    covers: Callable[[fx.Node], bool]


RULES: dict[Any, RuleMaker] = {}
EXPANSIONS: dict[Any, Expansion] = {}


def rule(*ops: Any) -> Callable[[_Maker], _Maker]:
    """Register the rule of some ops. It may give None for a call that it does not cover."""

    def register(maker: _Maker) -> _Maker:
        RULES.update(dict.fromkeys(ops, maker))
        return maker

    return register


def expansion(
    *ops: Any, when: Callable[[fx.Node], bool] = lambda node: True
) -> Callable[[_Function], _Function]:
    """Register an op's meaning in smaller ops, as a function with the op's signature.

    It replaces an op that has a rule only where a split reaches a dim that the rule cannot split, so fused
    kernels stay wherever they can. It covers the calls that `when` accepts, and may still return
    `NotImplemented`. Repeated expansion must end, so `when` refuses any call of the op that it makes itself.
    """

    def register(function: _Function) -> _Function:
        EXPANSIONS.update(dict.fromkeys(ops, Expansion(function, when)))
        return function

    return register
