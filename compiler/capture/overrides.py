"""The torch functions that capture replaces before they fall apart into ATen ops."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardfx.compiler.capture.attention_backends import AttentionBackends
from shardfx.compiler.capture.flex import flex_attention
from shardfx.compiler.capture.precision import AUTOCAST_DIFFERS, as_cuda_autocasts
from shardfx.compiler.ops.attention import Attention
from shardfx.compiler.ops.attention.kernels import scores
from shardfx.compiler.ops.attention.problem import additive, repeat_heads
from shardfx.compiler.torch_private import redispatch


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Use `native_dropout`, because on the CPU `F.dropout` writes in place and saves a float mask."""
    if not training or not 0 < p < 1:
        return functional.dropout(input, p, training, inplace)
    dropped = torch.native_dropout(input, p, True)[0]
    return input.copy_(dropped) if inplace else dropped


def autocast_operand(x: Tensor) -> Tensor:
    device = x.device.type
    casts = torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device)) if casts else x


def set_item(x: Tensor, index: Any, value: Any) -> None:
    """Run `x[index] = value`, as a `where` if a mask would give the gradient a data-dependent shape."""
    masked = isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == x.shape[: index.dim()]
    if masked and isinstance(value, Tensor) and value.requires_grad and value.dim() <= x.dim() - index.dim():
        x.copy_(torch.where(index[..., *[None] * (x.dim() - index.dim())], value, x))
    else:
        x[index] = value


def _four_dims(x: Tensor, batch: torch.Size) -> Tensor:
    """Return `x` with four dims, by adding leading ones or by broadcasting them to `batch` and merging."""
    if x.dim() < 4:
        return x.view((1,) * (4 - x.dim()) + x.shape)
    if x.dim() == 4 and len(batch) == 1:
        return x
    return x.expand(*batch, *x.shape[-3:]).flatten(0, -4)


def _attention(
    fused_dropout: bool,
    backends: str | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    query, key, value = map(autocast_operand, (query, key, value))
    if not query.dtype == key.dtype == value.dtype:
        raise TypeError(f"attention needs one dtype, but has {query.dtype}, {key.dtype} and {value.dtype}")
    mask = None if attn_mask is None else additive(autocast_operand(attn_mask), query.dtype)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        key, value = repeat_heads(key, query.shape[-3]), repeat_heads(value, query.shape[-3])
    own = 3 if enable_gqa else 2  # the dims that do not broadcast
    leading = torch.broadcast_shapes(*(x.shape[:-own] for x in (query, key, value)))
    query, key, value = (
        x if x.shape[:-own] == leading else x.expand(*leading, *x.shape[-own:]) for x in (query, key, value)
    )
    if dropout_p and not fused_dropout:
        if enable_gqa:
            key, value = repeat_heads(key, query.shape[-3]), repeat_heads(value, query.shape[-3])
        with torch.autocast(query.device.type, enabled=False):
            logits = scores(query, key, mask, is_causal, scale)
            # Only a mask can hide every key from a query, which then gets zeros.
            weights = logits.softmax(-1) if mask is None else torch.ops.aten._safe_softmax(logits, -1)
            return (_dropout(weights, dropout_p) @ value.to(weights.dtype)).to(query.dtype)
    shape = (*query.shape[:-1], value.shape[-1])
    query, key, value = (_four_dims(x, query.shape[:-3]) for x in (query, key, value))
    mask = None if mask is None else _four_dims(mask, torch.Size(shape[:-3]))
    seeds = None
    if dropout_p:
        seeds = torch.randint(-(2**31), 2**31, query.shape[:3], dtype=torch.int32, device=query.device)
    options = (float(dropout_p), float(scale), None, 0 if is_causal else None, backends)
    out: Tensor = Attention.apply(query, key, value, mask, None, None, seeds, *options)  # type: ignore[no-untyped-call]
    return out if len(shape) == 4 else out.reshape(shape)


# torch turns a mode off inside the function that it handles, but these call functions that must be replaced.
_OUTER = (functional.multi_head_attention_forward, torch.autograd.backward, torch.autograd.grad)


class Replacements(TorchFunctionMode):
    def __init__(
        self, device: torch.device, backends: AttentionBackends, more: Mapping[Any, Callable[..., Any]]
    ) -> None:
        super().__init__()
        self._for_cuda = device.type == "cuda"

        def attention(*args: Any, **kwargs: Any) -> Tensor:
            return _attention(device.type == "cuda", backends.of_caller(), *args, **kwargs)

        self._table: dict[Any, Callable[..., Any]] = {
            functional.dropout: _dropout,
            functional.scaled_dot_product_attention: attention,
            torch.ops.higher_order.flex_attention: functools.partial(flex_attention, attention),
            Tensor.__deepcopy__: lambda x, memo: x.detach().clone().requires_grad_(x.requires_grad),
            **more,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _OUTER:
            with self:
                return redispatch(func, types, args, kwargs or {})
        if self._for_cuda and func not in self._table and getattr(func, "__name__", "") in AUTOCAST_DIFFERS:
            return as_cuda_autocasts(func, *args, **kwargs or {})
        return self._table.get(func, func)(*args, **kwargs or {})
