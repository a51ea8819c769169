"""The memory that a call holds only while it runs, beside its operands and its results."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.torch_private import TorchDispatchMode


def workspace_bytes(function: Callable[..., Any], *args: Any, **kwargs: Any) -> int:
    """Run `function` on meta tensors, and return the most that it held beyond its results."""
    with _LiveBytes(tensors_in((args, kwargs))) as live:
        results = function(*args, **kwargs)
    return max(0, live.peak - sum(result.nbytes for result in tensors_in(results)))


class _LiveBytes(TorchDispatchMode):
    def __init__(self, operands: list[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak = 0
        self._sizes = weakref.WeakKeyDictionary({operand.untyped_storage(): 0 for operand in operands})

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = op(*args, **(kwargs or {}))
        for result in tensors_in(results):
            self._sizes.setdefault(storage := result.untyped_storage(), storage.nbytes())
        self.peak = max(self.peak, sum(self._sizes.values()))
        return results
