"""The parameters that shards have replaced. A script that still holds one would train nothing with it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import empty_wrapper

_REPLACED: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


class MissingGradient(torch.Tensor):
    """The `.grad` of a replaced parameter. It has no memory, and raises when it is used."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:  # type: ignore[override]
        raise RunError(
            "This parameter was taken from the model before shardfx replaced it by its shard, so it has no "
            "gradient and changing it trains nothing. Take the parameters afterwards, from "
            "sharded.parameters()."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "MissingGradient(of a parameter that shardfx has replaced by its shard)"


def add(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        parameter.grad = None
        _REPLACED[id(parameter)] = parameter


def is_replaced(parameter: torch.Tensor) -> bool:
    return id(parameter) in _REPLACED


def mark_missing_gradients() -> None:
    """Give replaced parameters a `.grad` that raises. Clipping and manual updates would skip a None."""
    for parameter in _REPLACED.values():
        if parameter.requires_grad and parameter.grad is None:
            parameter.grad = empty_wrapper(MissingGradient, parameter)
