"""What capture gives to the passes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.skips import Skips

# "train" gives the loss and gradients, "evaluate" the loss alone, and "forward" the model's output.
# "autograd" gives the model's output, and then takes that output's gradients and gives the others.
Mode = Literal["train", "evaluate", "forward", "autograd"]
WITH_LOSS = ("train", "evaluate")
WITH_BACKWARD = ("train", "autograd")


@dataclass(frozen=True)
class Trace:
    """One call of a model as a functional graph on full tensors.

    The graph holds placeholders (each with a `port`), calls of torch ops and `operator.getitem`, and
    one flat tuple of outputs. Every node but the output has an `Info`. Forward nodes come first.
    """

    graph: fx.Graph
    # One for each output: results (the loss first), then the gradients that exist, then changed buffers.
    outputs: tuple[Port, ...]
    constants: Mapping[str, torch.Tensor]
    # The axes of each dim that `shardfx::constrain(x, site)` asks for, by site.
    constraints: tuple[tuple[Axes, ...], ...]
    # Makes what the user's call returns from the `result` tensors and, if some vary, the call's sizes.
    rebuild: Callable[..., Any]
    skips: Skips | None = None
    # If Python read any tensor's values, the tensors from outside that they came from.
    read: tuple[torch.Tensor, ...] | None = None
    grads_read: tuple[str, ...] = ()  # the parameters whose `.grad` the code looked at
    writes: tuple[Any, ...] = ()  # what the code changes in Python state
