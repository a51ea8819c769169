"""Rows that a boolean mask picks, on their way into a loss or back to their places.

    cross_entropy(head(hidden[mask]), labels[mask])

Their number is not known to a trace. So a proxy keeps all rows, with zeros for those that were not picked,
and whatever ends it leaves these out.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardfx.compiler.capture.errors import refusal
from shardfx.compiler.capture.value_reads.unread import Opaque
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import Origin
from shardfx.compiler.torch_private import version

USES = (
    "Rows that a mask picks can go through linear layers, norms, activations, +, - and *, into a loss, sum() "
    "or mean(). This code uses them in another way. To count them, use mask.sum()."
)
# These treat each row alone, and have finite gradients at rows that were not picked.
_POINTWISE = {functional.relu, functional.gelu, functional.silu, torch.tanh, torch.sigmoid, torch.abs}
_ON_THE_LAST_DIM = {functional.linear, functional.layer_norm}
_CLASS_LOSSES = {functional.cross_entropy, functional.nll_loss}
_POINTWISE_LOSSES = {
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
    functional.binary_cross_entropy_with_logits,
}


class Selection:
    """One `x[mask]`. `require` has the step check that two masks are equal. Without it, they are refused."""

    def __init__(
        self,
        mask: Tensor,
        origin: Origin,
        message: CompileError,
        require: Callable[[Tensor, str], None] | None,
    ) -> None:
        self.mask, self.origin, self.message = mask.clone(), origin, message
        self._require, self._source, self._version = require, mask, version(mask)

    def require_same(self, other: Selection | Tensor) -> None:
        if isinstance(other, Selection):
            mask, source, mask_version = other.mask, other._source, other._version
        else:
            mask, source, mask_version = other, other, version(other)
        if source is not self._source or mask_version != self._version:
            if not self._require or mask.numel() != self.mask.numel():
                raise refusal(self.origin, self.message)
            cause = "this pairs the rows of two masks, which differ in this batch"
            self._require((mask.reshape(-1) == self.mask.reshape(-1)).all(), cause)

    def of(self, tensor: Tensor) -> MaskedRows:
        return MaskedRows(self, self.keep(tensor.flatten(0, self.mask.dim() - 1)))

    def keep(self, rows: Tensor, others: Any = 0) -> Tensor:
        others = others if isinstance(others, Tensor) else rows.new_full((), others)
        return rows.where(self.mask.reshape(-1, *[1] * (rows.dim() - 1)), others)


class MaskedRows(Opaque):
    __slots__ = ("rows", "selection")

    def __init__(self, selection: Selection, rows: Tensor) -> None:
        super().__init__(selection.origin, selection.message)
        self.selection, self.rows = selection, rows

    def __getattr__(self, name: str) -> Any:
        if name in ("device", "dtype", "ndim", "dim"):
            return getattr(self.rows, name)
        if name in ("contiguous", "to", "float", "long", "detach", "abs", "square", "tanh", "sigmoid"):
            return functools.partial(self._map, getattr(Tensor, name))
        if hasattr(Tensor, name) and not name.startswith("_"):
            self.refuse()
        raise AttributeError(name)

    @property
    def shape(self) -> tuple[Any, ...]:
        return _Count(self.origin, self.message), *self.rows.shape[1:]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def view(self, *shape: Any) -> MaskedRows:
        if tuple(shape[0] if isinstance(shape[0], list | tuple) else shape) != (-1, *self.rows.shape[1:]):
            self.refuse()
        return self

    reshape = view

    def sum(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.refuse() if args or kwargs else self.selection.keep(self.rows).sum()

    def mean(self, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or not self.rows.is_floating_point():
            self.refuse()
        total = self.selection.keep(self.rows).sum(dtype=torch.promote_types(self.dtype, torch.float32))
        count = self.selection.mask.sum() * (self.rows.numel() // self.rows.shape[0])
        return (total / count).to(self.dtype)

    def put(self, tensor: Tensor, mask: Any) -> None:
        """`tensor[mask] = self`"""
        if not is_mask(mask):
            self.refuse()
        self.selection.require_same(mask)
        rows = tensor.flatten(0, mask.dim() - 1)
        if (rows.shape, rows.dtype) != (self.rows.shape, self.dtype):
            self.refuse()
        tensor.copy_(self.selection.keep(self.rows, rows).view(tensor.shape))

    def _paired(self, other: Any) -> Any:
        """Another operand, as it lines up with `rows`."""
        if isinstance(other, MaskedRows) and other.ndim == self.ndim:
            self.selection.require_same(other.selection)
            return other.rows
        if isinstance(other, Opaque) or (isinstance(other, Tensor) and other.dim() >= self.ndim):
            self.refuse()
        return other

    def _map(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> MaskedRows:
        if any(isinstance(value, Opaque) for value in (*args, *kwargs.values())):
            self.refuse()
        return MaskedRows(self.selection, function(self.rows, *args, **kwargs))

    def _arithmetic(self, function: Callable[..., Tensor], other: Any) -> MaskedRows:
        return self._map(function, self._paired(other))

    def __pow__(self, exponent: Any) -> MaskedRows:
        return self._map(Tensor.square) if isinstance(exponent, int) and exponent == 2 else self.refuse()

    pow = __pow__
    __add__ = __radd__ = functools.partialmethod(_arithmetic, operator.add)
    __mul__ = __rmul__ = functools.partialmethod(_arithmetic, operator.mul)
    __sub__ = functools.partialmethod(_arithmetic, operator.sub)
    __len__ = __iter__ = __getitem__ = __setitem__ = __neg__ = __rsub__ = Opaque.refuse
    __iadd__ = __isub__ = __imul__ = __ipow__ = Opaque.refuse
    __truediv__ = __rtruediv__ = __matmul__ = __lt__ = __le__ = __gt__ = __ge__ = Opaque.refuse

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = next(iter(args), None), kwargs or {}
        if not isinstance(first, MaskedRows):
            leaves = (item for value in (*args, *kwargs.values()) for item in _items(value))
            next(item for item in leaves if isinstance(item, MaskedRows)).refuse()
        if func in _POINTWISE and not kwargs.get("inplace"):
            return first._map(func, *args[1:], **kwargs)
        if func in _ON_THE_LAST_DIM and first.ndim > (len(args[1]) if func is functional.layer_norm else 1):
            return first._map(func, *args[1:], **kwargs)
        if func in _CLASS_LOSSES or func in _POINTWISE_LOSSES:
            return first._loss(func, args[1], **kwargs)
        return first.refuse()

    def _loss(self, function: Callable[..., Tensor], target: Any, reduction: str, **options: Any) -> Any:
        legacy = options.get("size_average") is not None or options.get("reduce") is not None
        if not isinstance(target, MaskedRows) or legacy:
            self.refuse()
        self.selection.require_same(target.selection)
        if function in _CLASS_LOSSES and not target.rows.is_floating_point():
            labels = self.selection.keep(target.rows, options["ignore_index"])
            loss = function(self.rows, labels, reduction=reduction, **options)
            return MaskedRows(self.selection, loss) if reduction == "none" else loss
        if target.rows.shape != self.rows.shape or options.get("weight") is not None:
            self.refuse()
        self._paired(options.get("pos_weight"))
        losses = self._map(function, target.rows, reduction="none", **options)
        return losses if reduction == "none" else getattr(losses, reduction)()


class _Count(Opaque):
    """The number of rows that were picked."""

    __slots__ = ()
    __index__ = __float__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = Opaque.refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __lt__ = __le__ = __gt__ = __ge__ = Opaque.refuse


def is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool and index.dim() > 0


def _items(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)
