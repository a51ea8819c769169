"""Attention's kernels on a GPU, and the choice among them. None of this waits for the device."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from shardfx.compiler.errors import warn
from shardfx.compiler.ops.attention.backends import allowed_backends
from shardfx.compiler.ops.attention.kernels import MATH, AttentionKernel
from shardfx.compiler.ops.attention.problem import Problem, additive, heads_inside, upload
from shardfx.compiler.torch_private import any_sdpa_backend

aten = torch.ops.aten

# The score of a hidden key where -inf would give NaNs. fp16 can hold it, and its weight is exactly 0.
_HIDDEN = -(2.0**15)


def choose(p: Problem) -> AttentionKernel | None:
    """Return the first allowed kernel that can run `p`, or None if `p` must be cut into tiles.

    The choice depends on `p` alone. Backward must get its forward's kernel, since each kernel draws its own
    dropout mask and has its own logsumexp for a query that sees no key.
    """
    allowed = allowed_backends(p.backends)
    # Some kernels take less in backward, which torch checks only if there is one.
    with torch.enable_grad(), any_sdpa_backend():
        p = p._replace(query=p.query.detach().requires_grad_())
        for name in allowed:
            if name in _KERNELS and _KERNELS[name][0](p):
                return _KERNELS[name][1]
        if not p.is_plain:
            return None
        # torch would raise. Here the cause may be a mask that sharding has added, so the step must go on.
        name = "efficient" if _takes_efficient(p) else "math"
    warn(
        f"sdpa_kernel allows only the backends [{p.backends}], and none of them can run an attention of this "
        f"model with its mask, dtype and head size. It runs on the {name} backend instead. Add that backend "
        "to sdpa_kernel to silence this warning."
    )
    return _KERNELS[name][1]


@contextlib.contextmanager
def _seeded(p: Problem) -> Iterator[None]:
    """Seed the GPU's generator inside the block, because the kernels take dropout's seed from it.

    The generator's offset is then 0.
    """
    if not (p.dropout and p.query.is_cuda):
        yield
        return
    with torch.random.fork_rng([p.query.device]):
        torch.cuda.default_generators[p.query.device.index].manual_seed(p.seed)
        yield


def _seed_and_offset(p: Problem) -> Tensor:
    if not p.dropout:
        return p.query.new_empty(2, dtype=torch.int64)
    return upload(torch.tensor([p.seed, 0], device="cpu"), p.query.device)


def _is_boolean(mask: Tensor | None) -> bool:
    return mask is not None and mask.dtype == torch.bool


def _blank_unseeing(p: Problem, out: Tensor, logsumexp: Tensor) -> tuple[Tensor, Tensor]:
    """Give zeros, and no gradient, to the queries from which the mask hides every key."""
    if p.mask is None:
        return out, logsumexp
    unseeing = logsumexp < _HIDDEN / 2 if _is_boolean(p.mask) else logsumexp == -math.inf
    return out.masked_fill_(unseeing[..., None], 0), logsumexp.masked_fill_(unseeing, math.inf)


def _bias(p: Problem, hidden: float = -math.inf) -> Tensor | None:
    """The mask with its rows aligned to 16 elements, and still not copied along the dims that broadcast."""
    if p.mask is None:
        return None
    queries, keys = p.lengths
    bias = additive(p.mask, p.query.dtype, hidden).expand(-1, -1, -1, keys)
    padded = functional.pad(bias, (0, -keys % 16)).contiguous()
    return padded[..., :keys].expand(len(p.query), -1, queries, keys)


def _takes_cudnn(p: Problem) -> bool:
    # It gives a bias no gradient. With dropout it gets no bias at all: activation checkpointing may run one
    # forward without gradients and again with them, and both must draw the same mask.
    if not p.is_plain or p.mask_grad or (p.dropout and p.mask is not None and not _is_boolean(p.mask)):
        return False
    # The values of the mask do not matter to the choice, so it need not be converted.
    return cuda.can_use_cudnn_attention(cuda.SDPAParams(*p[:4], p.dropout, p.causal, True))


def _cudnn(p: Problem) -> tuple[Tensor, Tensor]:
    # It lays its result out like the query, and backward must get the same layout.
    args = (heads_inside(p.query), p.key, p.value, _bias(p, _HIDDEN), True, p.dropout, p.causal)
    with _seeded(p):
        out, logsumexp, *_ = aten._scaled_dot_product_cudnn_attention.default(*args, scale=p.scale)
    return _blank_unseeing(p, out, logsumexp.reshape(p.query.shape[:3]))


def _cudnn_backward(p: Problem, grad: Tensor, out: Tensor, logsumexp: Tensor) -> tuple[Any, ...]:
    grad, query, out = map(heads_inside, (grad, p.query, out))
    tensors = (grad, query, p.key, p.value, out, logsumexp.contiguous()[..., None])
    state = [x.clone() for x in _seed_and_offset(p)] if p.dropout else _seed_and_offset(p).unbind()
    grads = aten._scaled_dot_product_cudnn_attention_backward.default(
        *tensors, *state, _bias(p, _HIDDEN), None, None, *p.lengths, p.dropout, p.causal, scale=p.scale
    )
    return *grads, None


def _flash_width(p: Problem) -> int:
    """Return the head size for the flash kernel: a multiple of 8, with a spare element if keys are masked."""
    return -(-max(p.query.shape[-1] + (p.mask is not None), p.value.shape[-1]) // 8) * 8


def _takes_flash(p: Problem) -> bool:
    queries, keys = p.lengths
    if p.mask is not None and not (_is_boolean(p.mask) and p.mask.shape[1:3] == (1, 1) and p.scale > 2**-15):
        return False
    # It drops a limit that is wider than the keys, though that may hide some of them from more queries.
    if queries > keys and (p.behind, p.ahead) != (None, None):
        return False
    if p.key_documents is not None and not _are_runs(p):
        return False
    probe = p.query.new_empty(1, 1, 8, _flash_width(p)).requires_grad_()
    return cuda.can_use_flash_attention(cuda.SDPAParams(probe, probe, probe, None, p.dropout, False, False))


def _are_runs(p: Problem) -> bool:
    """Whether the host can see that each document is one run of keys, whose last ones are its queries."""
    assert p.query_documents is not None and p.key_documents is not None
    queries, keys = p.lengths
    asking, asked = p.query_documents.mT, p.key_documents
    if not (asking.is_cpu and asked.is_cpu and asked.shape[1] == 1 and queries <= keys == asked.shape[3]):
        return False
    return torch.equal(asking, asked[..., keys - queries :]) and bool((asked.diff() >= 0).all())


def _segments(p: Problem) -> tuple[Tensor | None, Tensor | None, int, int]:
    """Return the flash kernel's cumulative lengths of queries and keys, and the maximum length of each."""
    if p.key_documents is None:
        return None, None, *p.lengths
    (queries, keys), ids = p.lengths, p.key_documents[:, 0, 0].expand(len(p.query), -1)
    row, column = functional.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True).nonzero(as_tuple=True)
    row, column = functional.pad(row, (0, 1), value=len(ids)), functional.pad(column, (0, 1))
    starts = torch.stack([row * queries + (column - (keys - queries)).clamp(min=0), row * keys + column])
    # Told that no document has more than one query, the kernel would take each to have exactly one.
    most_queries, most_keys = starts.diff().amax(1).clamp(min=2).tolist()
    query_starts, key_starts = upload(starts.int(), p.query.device)
    return query_starts, key_starts, most_queries, most_keys


def _flash_tensor(p: Problem, x: Tensor, last: Tensor | float | None = None) -> Tensor:
    """Return `x` as [batch, seq, heads, width], or with documents as [batch * seq, heads, width]."""
    x, missing = x.transpose(1, 2), _flash_width(p) - x.shape[-1]
    x = functional.pad(x, (0, missing)) if missing else x
    if last is not None:
        x[..., -1] = last
    return x if p.key_documents is None else x.flatten(0, 1)


def _flash_operands(p: Problem) -> tuple[Tensor, ...]:
    """Return the query, key and value for the flash kernel, which takes no mask.

    To mask padding, an extra element in each query and key adds `_HIDDEN` to the padding's scores.
    """
    if p.mask is None:
        return tuple(_flash_tensor(p, x) for x in (p.query, p.key, p.value))
    penalty = additive(p.mask[:, 0].mT, p.key.dtype, _HIDDEN)
    return _flash_tensor(p, p.query, 1 / p.scale), _flash_tensor(p, p.key, penalty), _flash_tensor(p, p.value)


def _from_flash(x: Tensor, like: Tensor, width: int) -> Tensor:
    return x.view(len(like), like.shape[2], *x.shape[-2:])[..., :width].transpose(1, 2)


def _flash_limits(p: Problem) -> tuple[bool, dict[str, Any]]:
    """Return the flash kernel's `is_causal` and its keyword arguments.

    The kernel measures its window from the diagonal that ends at the last query and the last key.
    """
    shift = p.lengths[1] - p.lengths[0]
    left = None if p.behind is None else p.behind + shift
    right = None if p.ahead is None else p.ahead - shift
    return right == 0, {"scale": p.scale, "window_size_left": left, "window_size_right": right}


def _flash(p: Problem) -> tuple[Tensor, Tensor]:
    causal, options = _flash_limits(p)
    with _seeded(p):
        out, logsumexp, *_ = aten._flash_attention_forward.default(
            *_flash_operands(p), *_segments(p), p.dropout, causal, False, **options
        )
    if p.key_documents is not None:
        logsumexp = logsumexp.unflatten(1, (len(p.query), -1)).transpose(0, 1)
    return _blank_unseeing(p, _from_flash(out, p.query, p.value.shape[-1]), logsumexp)


def _flash_backward(p: Problem, grad: Tensor, out: Tensor, logsumexp: Tensor) -> tuple[Any, ...]:
    causal, options = _flash_limits(p)
    if p.key_documents is not None:
        logsumexp = logsumexp.transpose(0, 1).flatten(1)
    tensors = (_flash_tensor(p, grad), *_flash_operands(p), _flash_tensor(p, out), logsumexp.contiguous())
    state = _seed_and_offset(p).view(torch.uint64)
    grads = aten._flash_attention_backward.default(
        *tensors, *_segments(p), p.dropout, causal, state, state[1], **options
    )
    return *(_from_flash(x, like, like.shape[-1]) for x, like in zip(grads, p[:3], strict=True)), None


def _takes_efficient(p: Problem) -> bool:
    # The kernel's limits are on dtypes and the last dim, so one head stands for all.
    params = cuda.SDPAParams(p.query[:, :1], p.key[:, :1], p.value[:, :1], None, p.dropout, p.causal, False)
    return p.is_plain and cuda.can_use_efficient_attention(params)


def _efficient_bias(p: Problem) -> Tensor | None:
    bias = _bias(p)
    return None if bias is None else bias.expand(*p.query.shape[:3], -1)


def _efficient(problem: Problem) -> tuple[Tensor, Tensor]:
    p = problem.ungrouped()
    args = (p.query, p.key, p.value, _efficient_bias(p), True, p.dropout, p.causal)
    with _seeded(p):
        out, logsumexp, _, _ = aten._scaled_dot_product_efficient_attention.default(*args, scale=p.scale)
    return out, logsumexp[..., : p.query.shape[2]]


def _efficient_backward(problem: Problem, grad: Tensor, out: Tensor, logsumexp: Tensor) -> tuple[Any, ...]:
    p = problem.ungrouped()
    padded = functional.pad(logsumexp, (0, -logsumexp.shape[-1] % 32), value=math.inf).contiguous()
    # The kernel takes `out` to have the strides that its forward gave, and does not check.
    tensors = (grad, p.query, p.key, p.value, _efficient_bias(p), heads_inside(out), padded)
    seed_and_offset = (torch.tensor(p.seed, device="cpu"), torch.tensor(0, device="cpu"))
    query, key, value, logits = aten._scaled_dot_product_efficient_attention_backward.default(
        *tensors, *seed_and_offset, p.dropout, [True, True, True, p.mask_grad], p.causal, scale=p.scale
    )
    if p.mask_grad and p.causal:
        logits.tril_()  # the kernel skips the blocks above the diagonal, and nothing has cleared them
    return query, problem.regroup(key), problem.regroup(value), logits


CUDNN = AttentionKernel(_cudnn, _cudnn_backward)
FLASH = AttentionKernel(_flash, _flash_backward)
EFFICIENT = AttentionKernel(_efficient, _efficient_backward)
_KERNELS: dict[str, tuple[Callable[[Problem], bool], AttentionKernel]] = {
    "cudnn": (_takes_cudnn, CUDNN),
    "flash": (_takes_flash, FLASH),
    "efficient": (_takes_efficient, EFFICIENT),
    "math": (lambda p: p.is_plain, MATH),
}
