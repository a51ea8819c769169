"""One call of attention, with the structure of its mask, and the parts that can be cut from it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Problem(NamedTuple):
    """Query `i` sees key `j` if `i - behind <= j <= i + ahead`, their documents are equal, and `mask` allows.

    A limit of None is no limit, so causal attention has `ahead=0`. Masks and documents have four dims, and
    broadcast to [batch, heads, queries, keys].
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None  # boolean, or added to the scores
    query_documents: Tensor | None = None
    key_documents: Tensor | None = None
    seed: int = 0  # of dropout
    dropout: float = 0.0
    scale: float = 1.0
    behind: int | None = None
    ahead: int | None = None
    mask_grad: bool = False  # whether backward must give the mask a gradient, which not every kernel can
    backends: str | None = None  # the kernels that `sdpa_kernel` allowed, as `current_backends` gives them

    @property
    def lengths(self) -> tuple[int, int]:
        return self.query.shape[2], self.key.shape[2]

    @property
    def causal(self) -> bool:
        return self.ahead == 0

    @property
    def is_plain(self) -> bool:
        """Whether a mask and `is_causal` say it all, which is what most kernels take."""
        return self.behind is None and not self.ahead and self.key_documents is None

    @property
    def is_one_tile(self) -> bool:
        """Whether it is plain, and `reach` and `part` would leave it as it is."""
        (batch, heads, queries, width), keys = self.query.shape, self.key.shape[2]
        is_trimmed = self.causal and not 1 < keys <= queries
        return self.is_plain and not is_trimmed and bool(batch and heads and queries and width and keys)

    def ungrouped(self) -> Problem:
        """Return this problem with the key and value heads repeated, one for each query head."""
        heads = self.query.shape[1]
        return self._replace(key=repeat_heads(self.key, heads), value=repeat_heads(self.value, heads))

    def regroup(self, grad: Tensor) -> Tensor:
        """The gradient of the key or value, from that of its ungrouped form."""
        heads = self.key.shape[1]
        return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)

    def reach(self, start: int, stop: int) -> tuple[slice, slice]:
        """Return the queries from `start` to `stop` that have keys in their window, and those keys."""
        first, last = 0, self.key.shape[2]
        if self.ahead is not None:
            start = max(start, -self.ahead)
        if self.behind is not None:
            stop, first = min(stop, last + self.behind), max(0, start - self.behind)
        if self.ahead is not None:
            last = min(last, stop + self.ahead)
        return slice(start, stop), slice(first, last)

    def part(self, queries: slice, keys: slice) -> Problem:
        """The problem of some queries and keys, without the limits that hide none of them."""
        lengths, shift = (queries.stop - queries.start, keys.stop - keys.start), queries.start - keys.start
        behind = None if self.behind is None or self.behind - shift >= lengths[0] - 1 else self.behind - shift
        ahead = None if self.ahead is None or self.ahead + shift >= lengths[1] - 1 else self.ahead + shift
        tensors: Any = self[:6]
        if lengths != self.lengths:
            masks = (x if x is None else cut(x, queries, keys) for x in self[3:6])
            tensors = (self.query[:, :, queries], self.key[:, :, keys], self.value[:, :, keys], *masks)
        options = (self.dropout, self.scale, behind, ahead, self.mask_grad, self.backends)
        return Problem._make((*tensors, self.seed + queries.start, *options))

    def dense(self) -> Problem:
        """Return this problem with its window and documents written into the mask."""
        device, mask = self.query.device, self.mask
        if self.behind is not None or self.ahead is not None:
            visible = torch.ones((1, 1, *self.lengths), dtype=torch.bool, device=device)
            visible = visible if self.ahead is None else visible.tril_(self.ahead)
            mask = hide(mask, visible if self.behind is None else visible.triu_(-self.behind))
        if self.query_documents is not None and self.key_documents is not None:
            mask = hide(mask, upload(self.query_documents, device) == upload(self.key_documents, device))
        return self._replace(mask=mask, query_documents=None, key_documents=None, behind=None, ahead=None)


def cut(mask: Tensor, queries: slice, keys: slice) -> Tensor:
    """Slice a tensor that broadcasts to [batch, heads, queries, keys], leaving its dims of size 1 alone."""
    full_slice = slice(None)
    return mask[
        :, :, full_slice if mask.shape[2] == 1 else queries, full_slice if mask.shape[3] == 1 else keys
    ]


def hide(mask: Tensor | None, visible: Tensor) -> Tensor:
    """Return a mask that hides what `mask` hides, and also every position where `visible` is False."""
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else mask.where(visible, -math.inf)


def additive(mask: Tensor, dtype: torch.dtype, hidden: float = -math.inf) -> Tensor:
    if mask.dtype != torch.bool:
        return mask if mask.dtype == torch.float32 != dtype and mask.is_cpu else mask.to(dtype)
    return torch.zeros((), dtype=dtype, device=mask.device).where(mask, hidden)


def repeat_heads(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] == heads:
        return x
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], *x.shape[-2:]).flatten(-4, -3)


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy `x` to `device`, through pinned memory so that the host does not wait for the device."""
    if x.is_cpu and device.type == "cuda":
        x = x.contiguous().pin_memory()
    return x.to(device, non_blocking=True)


def heads_inside(x: Tensor) -> Tensor:
    """Return `x` with the memory layout [batch, seq, heads, dim], which the fused kernels write."""
    _, heads, seq, width = x.shape
    if x.stride() == (seq * heads * width, width, heads * width, 1):
        return x
    return x.transpose(1, 2).contiguous().transpose(1, 2)
