"""The table of rules and expansions, by op."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import fx

from shardfx.compiler.rule import Rule

RuleMaker = Callable[[fx.Node], Rule | None]
_Maker = TypeVar("_Maker", bound=RuleMaker)
_Function = TypeVar("_Function", bound=Callable[..., Any])

RULES: dict[Any, RuleMaker] = {}
EXPANSIONS: dict[Any, Callable[..., Any]] = {}


def rule(*ops: Any) -> Callable[[_Maker], _Maker]:
    """Register the rule of some ops. It may give None for a call that it does not cover."""

    def register(maker: _Maker) -> _Maker:
        RULES.update(dict.fromkeys(ops, maker))
        return maker

    return register


def expansion(*ops: Any) -> Callable[[_Function], _Function]:
    """Register an op's meaning in smaller ops, as a function with the op's signature.

    It replaces the op only where a split reaches a dim that the op's rule needs whole, so fused kernels
    stay wherever they can. It may return `NotImplemented` for a call that it does not cover.
    """

    def register(function: _Function) -> _Function:
        EXPANSIONS.update(dict.fromkeys(ops, function))
        return function

    return register
