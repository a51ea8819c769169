"""`flex_attention` in plain ops. Its mask goes to our attention op, where the `masks` pass can read it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from shardfx.compiler.ops.attention.problem import repeat_heads
from shardfx.compiler.torch_private import indexing_under_vmap, version


def _at_every_position(function: Callable[..., Tensor], scores: Tensor, *operands: Tensor) -> Tensor:
    """Return `function(*operands, batch, head, query, key)` for each element of `scores`."""
    indices = [torch.arange(size, device=scores.device) for size in scores.shape]
    for dim in reversed(range(4)):
        mapped = [0 if other == dim else None for other in range(4)]
        function = torch.vmap(function, in_dims=(*[0] * len(operands), *mapped))
    with indexing_under_vmap():
        return function(*operands, *indices)


def _visible(block_mask: tuple[Any, ...], scores: Tensor) -> Tensor | None:
    *_, query_block, key_block, mask_mod = block_mask
    if mask_mod is not noop_mask:
        return _at_every_position(mask_mod, scores)
    if block_mask[:2] == (1, 1):  # what torch passes for no mask
        return None
    blocks = BlockMask.from_kv_blocks(*block_mask[2:6]).to_dense().bool()
    rows, columns = (torch.arange(size, device=scores.device) for size in scores.shape[2:])
    return blocks[:, :, rows // query_block][..., columns // key_block]


def flex_attention(
    attention: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    *options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return what torch's higher-order op does. The scores are computed only if something reads them."""
    heads, changes = query.shape[1], list[bool]()

    def modified(score: Tensor, *position: Tensor) -> Tensor:
        before, result = version(scores), score_mod(score, *position)
        changes.append(result is not score or version(scores) != before)
        return result

    with torch.autocast(query.device.type, enabled=False):
        wide = torch.promote_types(query.dtype, torch.float32)
        scores = query.to(wide) @ repeat_heads(key, heads).to(wide).mT * scale
        visible = _visible(block_mask, scores)
        scores = _at_every_position(modified, scores, scores)
        if visible is not None:
            scores = torch.where(visible, scores, -math.inf)
        if any(changes):
            weights = torch.ops.aten._safe_softmax(scores, -1)
            out = weights.to(query.dtype) @ repeat_heads(value, heads)
        else:
            out = attention(query, key, value, visible, scale=scale, enable_gqa=key.shape[1] != heads)
        return out, scores.logsumexp(-1) / math.log(2), scores.detach().amax(-1) / math.log(2)
