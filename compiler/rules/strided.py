"""Ops whose meaning depends on how an operand lies in memory, rewritten to depend only on its elements.

A global average pool of a channels-last image has one, so they are commoner than they look.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from shardfx.compiler.ir.graph import argument, is_getitem, tensor_type
from shardfx.compiler.rules.builders import aten
from shardfx.compiler.rules.table import expansion

STRIDED_OPS = (aten.as_strided.default, aten.as_strided_scatter.default)
_MOVE_THE_START = {"as_strided", "diagonal", "select", "slice"}


def _memory_order(sizes: Sequence[int], strides: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda dim: -strides[dim])


def _is_dense(sizes: Sequence[int], strides: Sequence[int]) -> bool:
    order = [dim for dim in _memory_order(sizes, strides) if sizes[dim] != 1]
    return all(
        strides[dim] == math.prod(sizes[minor] for minor in order[n + 1 :]) for n, dim in enumerate(order)
    )


def _starts_its_storage(node: fx.Node) -> bool:
    source = node.all_input_nodes[0] if node.all_input_nodes else None
    if source is None or not getattr((source if is_getitem(node) else node).target, "is_view", False):
        return True
    name = getattr(node.target, "__name__", "").split(".")[0]
    return not is_getitem(node) and name not in _MOVE_THE_START and _starts_its_storage(source)


def _stays_inside(node: fx.Node) -> bool:
    """Whether the window lies within its operand's own elements."""
    source, offset = argument(node, "self"), argument(node, "storage_offset")
    kind = tensor_type(source)
    if kind.stride is None or not _is_dense(kind.shape, kind.stride):
        return False
    steps = zip(argument(node, "size"), argument(node, "stride"), strict=True)
    last = (offset or 0) + sum((size - 1) * stride for size, stride in steps)
    return last < math.prod(kind.shape) and (offset is None or _starts_its_storage(source))


def _flattened(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return x.permute(_memory_order(x.shape, strides)).contiguous().view(-1)


def _unflattened(flat: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    order = _memory_order(sizes, strides)
    return flat.view([sizes[dim] for dim in order]).permute([order.index(dim) for dim in range(len(order))])


def _addresses(x: torch.Tensor, sizes: Sequence[int], strides: Sequence[int], offset: int | None) -> Any:
    addresses = torch.full((), offset or 0, device=x.device)
    for size, stride in zip(sizes, strides, strict=True):
        addresses = addresses[..., None] + torch.arange(size, device=x.device) * stride
    return addresses


def _covers(x: torch.Tensor, sizes: Sequence[int], strides: Sequence[int]) -> bool:
    return math.prod(sizes) == x.numel() and _is_dense(sizes, strides)


@expansion(aten.as_strided.default, when=_stays_inside)
def _as_strided(
    x: torch.Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Any:
    flat = _flattened(x, x.stride())
    if _covers(x, size, stride):
        return _unflattened(flat, size, stride)
    return aten.index.Tensor(flat, [_addresses(x, size, stride, storage_offset)])


@expansion(aten.as_strided_scatter.default, when=_stays_inside)
def _as_strided_scatter(
    x: torch.Tensor,
    src: torch.Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    storage_offset: int | None = None,
) -> torch.Tensor:
    src = src.to(x.dtype)
    if _covers(x, size, stride):
        flat = _flattened(src, stride)
    else:
        flat = _flattened(x, x.stride()).index_put((_addresses(x, size, stride, storage_offset),), src)
    return _unflattened(flat, x.shape, x.stride())
