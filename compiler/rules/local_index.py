"""Indexing into a dim of which a rank holds only some indices."""

from __future__ import annotations

import torch
from torch import fx

from shardfx.compiler.ir.graph import TensorType, shape
from shardfx.compiler.ir.rule import Local


def find_slots(
    index: torch.Tensor, positions: torch.Tensor, size: int, wrap: bool, ignored: int | None
) -> torch.Tensor:
    """Return where each index is in `positions`, or `len(positions)` if it is absent or `ignored`.

    An index outside the dim's `size` fails in the lookup, as it would have in the op.
    """
    count = positions.shape[0]
    table = positions.new_full((size,), count).scatter(0, positions, torch.arange(count, device=index.device))
    index = index.long()
    wanted = torch.where(index < 0, index + size, index) if wrap else index
    wanted = wanted if ignored is None else wanted.masked_fill(index == ignored, 0)
    slots = table.index_select(0, wanted.reshape(-1)).reshape(index.shape)
    return slots if ignored is None else slots.masked_fill(index == ignored, count)


def slots(
    local: Local, index: fx.Node, factor: str, size: int, *, wrap: bool = False, ignored: int | None = None
) -> fx.Node:
    """Convert `index` to indices into this rank's shard of `factor`. Those outside it point past its end."""
    kind = TensorType(shape(index), torch.int64)
    return local.prepare(kind, find_slots, index, local.positions(factor), size, wrap, ignored)
