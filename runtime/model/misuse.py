"""An error for `.backward()` on a result that has none."""

from __future__ import annotations

from typing import NoReturn

import torch

from shardfx.compiler.errors import RunError


def refuse_backward(result: torch.Tensor) -> torch.Tensor:
    """Make `result.backward()` raise a helpful error. `result` stays a plain tensor, and is saved as one."""
    vars(result).update(backward=_no_backward, __getstate__=dict)
    return result


def _no_backward(*args: object, **kwargs: object) -> NoReturn:
    raise RunError(
        "A value that a sharded model returns has no autograd graph, so do not call .backward() on it. "
        "sharded.forward_backward(...) runs the backward pass itself and adds to .grad. To scale the loss or "
        "train on another one, pass a function as shardfx.compile(..., loss=function), or pass autograd=True."
    )
