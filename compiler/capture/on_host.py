"""Runs eager code that was written for a GPU on the CPU, beside a model that is still there."""

from __future__ import annotations

from typing import Any

import torch

from shardfx.compiler.ir.operands import map_tensors
from shardfx.compiler.torch_private import TorchDispatchMode


class OnHost(TorchDispatchMode):
    """Ops get copies of the tensors that are on a GPU, and make their results in host memory."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(
            (args, kwargs or {}), lambda tensor: tensor.cpu() if tensor.is_cuda else tensor
        )
        if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
            kwargs = kwargs | {"device": torch.device("cpu")}
        return func(*args, **kwargs)
