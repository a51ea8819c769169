"""The op that marks where a user asked for a layout. The passes remove it."""

from __future__ import annotations

from typing import Any

import torch

from shardfx.compiler.ir.library import define


def _copy(x: torch.Tensor, site: int) -> torch.Tensor:
    return x.clone()


CONSTRAIN = define("constrain(Tensor x, int site) -> Tensor", _copy, _copy)


class Constrain(torch.autograd.Function):
    """The identity, with the same constraint on the value and on its gradient."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, site: int) -> Any:
        ctx.site = site
        return CONSTRAIN(x, site)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return Constrain.apply(grad, ctx.site), None  # type: ignore[no-untyped-call]
