"""Grouped matmuls, which autocast leaves alone, and which torch can trace only in bf16."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardfx.compiler.capture.overrides import autocast_operand
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ops.grouped import grouped_matmul, grouped_outer
from shardfx.compiler.spec import Spec
from shardfx.compiler.torch_private import redispatch

# While it is traced, transformers calls an op of its own in place of torch's. It may not be imported yet.
_NAMES = frozenset({"_grouped_mm", "grouped_mm_fallback"})
_NAMESPACES = ("torch", "torch._ops.aten", "torch._ops.transformers")
# Activation checkpointing runs a forward again inside these.
_BACKWARDS = (Tensor.backward, torch.autograd.backward)


class GroupedMatmuls(TorchFunctionMode):
    """Makes grouped matmuls follow the spec's `precision`, and with `traced`, turns them into our ops."""

    def __init__(self, spec: Spec, traced: bool = False) -> None:
        super().__init__()
        self._casts, self._traced = bool(spec.precision and spec.precision.compute), traced

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BACKWARDS:
            with self:
                return redispatch(func, types, args, kwargs or {})
        if getattr(func, "__name__", "").partition(".")[0] in _NAMES and func.__module__ in _NAMESPACES:
            return self._multiply(func, *args, **kwargs or {})
        return func(*args, **kwargs or {})

    def _multiply(
        self,
        op: Callable[..., Tensor],
        left: Tensor,
        right: Tensor,
        offs: Tensor | None = None,
        bias: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        if bias is not None or out_dtype not in (None, left.dtype):  # torch refuses both, in its own words
            return op(left, right, offs, bias, out_dtype)
        if self._casts:
            left, right = autocast_operand(left), autocast_operand(right)
        if not self._traced or offs is None or left.dim() != 2:
            return op(left, right, offs)
        stacked = right.dim() == 3
        sizes = (offs.shape[0], left.shape[1]) if stacked else (left.shape[1],)
        if left.dtype != right.dtype or right.shape[:-1] != sizes:
            raise CompileError(
                f"this multiplies {left.dtype} {list(left.shape)} by {right.dtype} {list(right.shape)} in "
                f"{offs.shape[0]} groups. Give both one dtype and inner size, and each matrix one offset."
            )
        return grouped_matmul(left, right, offs) if stacked else grouped_outer(left.T, right, offs)
