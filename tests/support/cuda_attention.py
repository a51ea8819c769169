"""CPU stand-ins for torch's six CUDA attention ops, so that `ops/attention/cuda.py` can run with values.

Each asserts what its op requires, returns what it returns, and has NaN where the real one writes nothing.

| Kernel    | Limits count from | Logsumexp of a query without keys | Other                                  |
|-----------|-------------------|-----------------------------------|----------------------------------------|
| flash     | the bottom right  | +inf                              | ignores a limit < 0 or >= the keys     |
| efficient | the top left      | 0, and padded to 32 queries       | skips causal blocks of a bias gradient |
| cuDNN     | the top left      | -inf, with NaN as the output      | gives a bias no gradient               |

Each draws its own dropout mask. They are a reading of the kernels' sources and bug reports, and only
`make gpu-check` can confirm that reading.
"""

import contextlib
import itertools
import math
import zlib
from types import SimpleNamespace
from unittest import mock

import torch
from torch.nn import functional

from shardfx.compiler.ops.attention import cuda, tiles

_BLOCK = 4  # of the efficient kernel; the real one has 64 or 128 queries
_HALVES = (torch.float16, torch.bfloat16)


class _Call:
    """One attention of [batch, heads, seq, width] tensors, computed as the fused kernels do."""

    def __init__(self, kernel, query, key, value, bias, visible, scale, dropout, seed):
        self.dtype, self.scale, self.group = query.dtype, scale, query.shape[1] // key.shape[1]
        self.query = query.float()
        self.key, self.value = (x.float().repeat_interleave(self.group, 1) for x in (key, value))
        self.scores = self.query @ self.key.mT * scale + (0 if bias is None else bias.float())
        self.scores = self.scores.where(visible, -math.inf)
        self.kept = 1.0
        if dropout:
            generator = torch.Generator().manual_seed(zlib.crc32(f"{kernel} {int(seed)}".encode()))
            self.kept = (torch.rand(self.scores.shape, generator=generator) >= dropout) / (1 - dropout)

    def forward(self, empty_out, empty_logsumexp):
        logsumexp = self.scores.logsumexp(-1)
        empty = logsumexp == -math.inf
        out = ((self.scores.softmax(-1) * self.kept) @ self.value).masked_fill(empty[..., None], empty_out)
        return out.to(self.dtype), logsumexp.masked_fill(empty, empty_logsumexp)

    def backward(self, grad, out, logsumexp):
        """Like the kernels, this trusts the output and the logsumexp that it is given."""
        grad, weights = grad.float(), (self.scores - logsumexp[..., None]).exp()
        row_sums = (grad * out.float()).sum(-1, keepdim=True)
        scores = weights * ((grad @ self.value.mT) * self.kept - row_sums)
        shared = (scores.mT @ self.query * self.scale, (weights * self.kept).mT @ grad)
        key, value = (x.unflatten(1, (-1, self.group)).sum(2) for x in shared)
        return [x.to(self.dtype) for x in (scores @ self.key * self.scale, key, value, scores)]


def _dense_call(kernel, query, key, value, bias, causal, *options):
    assert all(x.stride(-1) == 1 for x in (query, key, value))
    if bias is not None:
        assert bias.dtype == query.dtype and bias.shape[2:] == (query.shape[2], key.shape[2])
        assert bias.shape[2] == 1 or bias.stride(2) % 8 == 0
    visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool)
    return _Call(kernel, query, key, value, bias, visible.tril() if causal else visible, *options)


def _flash_calls(tensors, segments, dropout, causal, seed, scale, window_size_left, window_size_right):
    """Yield each segment's queries, keys and call. Without segments, the whole batch is one."""
    query, key, value = tensors
    query_starts, key_starts, most_queries, most_keys = segments
    assert query.dtype in _HALVES and query.shape[-1] == value.shape[-1] and query.shape[-1] % 8 == 0
    spans = [(slice(0, query.shape[1]), slice(0, key.shape[1]))]
    if query_starts is not None:
        assert query_starts.dtype == key_starts.dtype == torch.int32
        assert query_starts.diff().max() <= most_queries and key_starts.diff().max() <= most_keys
        ranges = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in segments[:2])
        spans = zip(*ranges, strict=True)
    limits = (window_size_left, 0 if causal else window_size_right)
    left, right = (limit if limit is not None and 0 <= limit < most_keys else math.inf for limit in limits)
    for rows, columns in spans:
        # Positions count back from the last query and the last key.
        ahead = (
            torch.arange(columns.start - columns.stop, 0) - torch.arange(rows.start - rows.stop, 0)[:, None]
        )
        parts = (_by_head(query)[:, :, rows], _by_head(key)[:, :, columns], _by_head(value)[:, :, columns])
        visible = (-left <= ahead) & (ahead <= right)
        yield rows, columns, _Call("flash", *parts, None, visible, scale, dropout, seed)


def _by_head(x):
    """A view of flash's [batch, seq, heads, width] or [tokens, heads, width] with heads before positions."""
    return x.transpose(1, 2) if x.dim() == 4 else x.transpose(0, 1)[None]


class StandIns:
    def __init__(self):
        self.launched = []  # as in "flash forward"
        self.seed = None  # of the device's generator

    @contextlib.contextmanager
    def seeded(self, problem):
        self.seed = problem.seed
        yield
        self.seed = None

    def flash_forward(self, *args, **options):
        tensors, segments, (dropout, causal, _) = args[:3], args[3:7], args[7:]
        out = torch.full_like(tensors[0], math.nan)
        logsumexp = torch.full(_by_head(out).shape[:3], math.nan)
        for rows, _, call in _flash_calls(tensors, segments, dropout, causal, self.seed, **options):
            _by_head(out)[:, :, rows], logsumexp[:, :, rows] = call.forward(0.0, math.inf)
        return out, logsumexp if out.dim() == 4 else logsumexp[0]

    def flash_backward(self, grad, *args, **options):
        tensors, (out, logsumexp), segments, (dropout, causal, state, _) = (
            args[:3],
            args[3:5],
            args[5:9],
            args[9:],
        )
        assert logsumexp.is_contiguous() and state.dtype == torch.uint64
        saved = (_by_head(grad), _by_head(out), logsumexp if out.dim() == 4 else logsumexp[None])
        grads, seed = [torch.full_like(x, math.nan) for x in tensors], state.view(torch.int64)[0]
        for rows, columns, call in _flash_calls(tensors, segments, dropout, causal, seed, **options):
            parts = call.backward(*(x[:, :, rows] for x in saved))
            for whole, part, span in zip(grads, parts[:3], (rows, columns, columns), strict=True):
                _by_head(whole)[:, :, span] = part
        return grads

    def efficient_forward(self, query, key, value, bias, _, dropout, causal, *, scale):
        assert query.shape[1] == key.shape[1] and (bias is None or bias.shape[:2] == query.shape[:2])
        call = _dense_call("efficient", query, key, value, bias, causal, scale, dropout, self.seed)
        out, logsumexp = call.forward(0.0, 0.0)
        padded = functional.pad(logsumexp, (0, -query.shape[2] % 32), value=math.inf)
        return out.transpose(1, 2).contiguous().transpose(1, 2), padded, None, None

    def efficient_backward(self, grad, query, key, value, bias, out, logsumexp, *rest, scale):
        seed, _, dropout, wanted, causal = rest
        assert logsumexp.shape[2] % 32 == 0 and out.transpose(1, 2).is_contiguous()
        call = _dense_call("efficient", query, key, value, bias, causal, scale, dropout, seed)
        *grads, scores = call.backward(grad, out, logsumexp[..., : query.shape[2]])
        if causal:
            rows, columns = (torch.arange(size) // _BLOCK for size in scores.shape[2:])
            scores[..., rows[:, None] < columns] = math.nan
        return *grads, scores if wanted[3] else None

    def cudnn_forward(self, query, key, value, bias, _, dropout, causal, *, scale):
        call = _dense_call("cudnn", query, key, value, bias, causal, scale, dropout, self.seed)
        out, logsumexp = call.forward(math.nan, -math.inf)
        return out, logsumexp[..., None]

    def cudnn_backward(self, grad, query, key, value, out, logsumexp, seed, _, bias, *rest, scale):
        *_, dropout, causal = rest
        assert logsumexp.shape == (*query.shape[:3], 1) and logsumexp.is_contiguous()
        call = _dense_call("cudnn", query, key, value, bias, causal, scale, dropout, seed)
        return call.backward(grad, out, logsumexp[..., 0])[:3]

    def op(self, name):
        def launch(*args, **kwargs):
            self.launched.append(name)
            return getattr(self, name.replace(" ", "_"))(*args, **kwargs)

        return SimpleNamespace(default=launch)


_OPS = {
    "_flash_attention_forward": "flash forward",
    "_flash_attention_backward": "flash backward",
    "_scaled_dot_product_efficient_attention": "efficient forward",
    "_scaled_dot_product_efficient_attention_backward": "efficient backward",
    "_scaled_dot_product_cudnn_attention": "cudnn forward",
    "_scaled_dot_product_cudnn_attention_backward": "cudnn backward",
}


@contextlib.contextmanager
def cuda_attention():
    """Inside, attention on CPU tensors takes the CUDA path. Gives a list of the launched kernels."""
    stand_ins, switches = StandIns(), torch.backends.cuda

    # Like torch's own checks, these also refuse a kernel that is switched off.
    def takes_halves(is_enabled):
        return lambda params: (
            is_enabled() and params.query.dtype in _HALVES and params.query.shape[-1] % 8 == 0
        )

    with (
        mock.patch.object(tiles, "choose", cuda.choose),
        mock.patch.multiple(
            cuda,
            aten=SimpleNamespace(**{op: stand_ins.op(name) for op, name in _OPS.items()}),
            _seeded=stand_ins.seeded,
        ),
        mock.patch.multiple(
            switches,
            can_use_cudnn_attention=takes_halves(switches.cudnn_sdp_enabled),
            can_use_flash_attention=takes_halves(switches.flash_sdp_enabled),
            can_use_efficient_attention=lambda params: switches.mem_efficient_sdp_enabled(),
        ),
    ):
        yield stand_ins.launched
