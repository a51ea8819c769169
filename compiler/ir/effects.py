"""What a call does beside giving its value, which decides what passes may do with it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch

from shardfx.compiler.torch_private import OpOverload, schema

# | effect       | the call                                                              |
# |--------------|-----------------------------------------------------------------------|
# | pure         | gives new memory, and the same values for the same arguments          |
# | view         | is pure, but its result may share memory with its first operand       |
# | mutates      | writes to the memory of its first operand, and gives that             |
# | communicates | must run even if nothing reads its result, since other ranks wait     |
# | opaque       | gives new memory, and nothing more is known, as of a user's custom op |
Effect = Literal["pure", "view", "mutates", "communicates", "opaque"]
_Function = TypeVar("_Function", bound=Callable[..., Any])

_EFFECTS: dict[Any, Effect] = {operator.getitem: "pure", torch.ops.aten._unsafe_view.default: "view"}


def declare(effect: Effect) -> Callable[[_Function], _Function]:
    """State the effect of a Python function that graphs call. One that has none stated is opaque."""

    def register(function: _Function) -> _Function:
        _EFFECTS[function] = effect
        return function

    return register


def effect_of(target: Any) -> Effect:
    if effect := _EFFECTS.get(target):
        return effect
    return _EFFECTS.setdefault(target, _from_schema(target)) if isinstance(target, OpOverload) else "opaque"


def _from_schema(op: OpOverload) -> Effect:
    if op.is_view:
        return "view"
    if schema(op).is_mutable:
        return "mutates"
    known = op.namespace in ("aten", "shardfx") and torch.Tag.nondeterministic_seeded not in op.tags
    return "pure" if known else "opaque"
