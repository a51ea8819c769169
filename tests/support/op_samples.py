"""Calls of ATen ops to check rules on: torch's OpInfo samples, and ours where those leave gaps."""

import itertools
import re
import warnings

import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from shardfx.compiler.ops.attention import Attention
from shardfx.compiler.ops.ctc import CTC
from shardfx.compiler.ops.grouped import grouped_matmul
from shardfx.compiler.ops.head import HEAD, HEAD_BACKWARD
from shardfx.compiler.ops.random import RANDOM_BITS, SITE_KEY
from tests.support.rule_check import Recorder, describe

aten = torch.ops.aten

# Slow to sample, and made only of ops that other samples reach or that have no rule.
_LEFT_OUT = re.compile(
    r"linalg\.(?!vector_norm|cross|solve_triangular)|special\.|signal\.|masked\.|^lu|sparse|jiterator|svd"
    r"|pca|qr$|quantile|grid_sampler_3d|fractional|histogram|unique|chalf|cholesky|segment|linear_cross_entropy|attention"
    r"|gradient|diff|cov$|corrcoef|trapz|trapezoid"
)


def _record(function, *args, **kwargs):
    """The calls that `function` makes, forward and backward."""

    def trainable(tree):
        return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.requires_grad]

    with Recorder() as recorder:
        results, sources = trainable(function(*args, **kwargs)), trainable((args, kwargs))
        if results and sources:
            torch.autograd.grad(results, sources, [torch.randn_like(x) for x in results], allow_unused=True)
    return recorder.calls


def _opinfo_calls(limit):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, SpectralFuncInfo, UnaryUfuncInfo

    for op in op_db:
        if _LEFT_OUT.search(op.name):
            continue
        dtypes = (torch.float64, torch.float32, torch.int64, torch.complex128)
        dtype = next((dtype for dtype in dtypes if dtype in op.supported_dtypes("cpu")), None)
        if dtype is None:
            continue
        samples = op.sample_inputs("cpu", dtype, requires_grad=op.supports_autograd and dtype != torch.int64)
        plain = isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo | SpectralFuncInfo)
        for sample in itertools.islice(samples, 6 if plain else limit):
            yield from _record(op, sample.input, *sample.args, **sample.kwargs)


def _x(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def _attention_calls():
    masks = (None, _x(3, 1, 5, 7).detach(), _x(1, 6, 5, 7), _x(3, 1, 1, 7), torch.rand(3, 6, 1, 7) < 0.8)
    documents = (torch.randint(2, (3, 1, 5, 1)), torch.randint(2, (3, 1, 1, 7)))
    structures = [((None, None), (None, None)), ((None, None), (None, 0)), (documents, (2, 1))]
    for mask, (ids, limits), shared in itertools.product(masks, structures, (1, 3)):
        query, key, value = _x(3, 6, 5, 4), _x(3, shared, 7, 4), _x(3, shared, 7, 4)
        yield from _record(Attention.apply, query, key, value, mask, *ids, None, 0.0, 0.5, *limits)


def _indexing_calls():
    picks, rows = torch.tensor([[4, 0, -1], [1, 1, 3]]), torch.tensor([3, 0, 3, 1, 2])
    mask = torch.tensor([True, False, True, True, False])
    for indexing in (
        lambda x: x[picks],
        lambda x: x[:, picks],
        lambda x: x[picks, :, picks % 3],
        lambda x: x[torch.arange(5), rows],
        lambda x: x[torch.arange(5)[:, None] + 0, torch.arange(6)[None]],
        lambda x: x[torch.arange(5), torch.arange(5)],
        lambda x: (x > 0)[picks],
        lambda x: x.index_put((torch.arange(5), rows), x[:, 0] * 2),
        lambda x: x.index_put((picks,), x[0], accumulate=True),
        lambda x: x.index_put((mask,), x[0, 0].detach()),
        lambda x: aten.index_put(x, [None, torch.arange(6) > 2], x.new_ones(()).detach(), True).detach(),
        lambda x: aten._unsafe_index(x.detach(), [picks]),
        lambda x: aten._unsafe_index_put(x.detach(), [picks], x[0].detach(), True),
        lambda x: x.detach().scatter(1, rows.expand(5, 4, 5).mT, 2.0, reduce="multiply"),
        lambda x: x.detach().scatter(0, rows.expand(6, 4, 5).permute(2, 0, 1), x.detach(), reduce="add"),
    ):
        yield from _record(indexing, _x(5, 6, 4))
    for padding, scale in itertools.product((None, 1, 4), (False, True)):
        options = {"padding_idx": padding, "scale_grad_by_freq": scale}
        yield from _record(functional.embedding, picks % 5, _x(5, 4), **options)
    labels, weights = torch.tensor([[0, 4, 2], [2, 2, 2], [1, 3, 0]]), torch.rand(5, dtype=torch.float64)
    for reduction, weight in itertools.product(("none", "mean", "sum"), (None, weights)):
        options = {"weight": weight, "ignore_index": 2, "reduction": reduction}
        yield from _record(functional.nll_loss, _x(9, 5), labels.flatten(), **options)
        yield from _record(functional.nll_loss, _x(3, 5, 3), labels, **options)


def _other_calls():
    lengths = torch.tensor([6, 5, 4]), torch.tensor([2, 1, 2])
    yield from _record(
        CTC, _x(6, 3, 5).detach().log_softmax(-1), torch.randint(1, 5, (3, 2)), *lengths, 0, False
    )
    x, channel, spread = _x(3, 4, 6, 6), _x(4), torch.rand(4, dtype=torch.float64)
    for function in (
        lambda x: x.reshape(6, 2, 9, 4),
        lambda x: x[:, :, 2:],
        lambda x: x[..., -5::2],
        lambda x: torch.cat([x.new_empty(0), x[:, :2], x], 1),
        lambda x: functional.pad(x, (2, 4, -3, 0)),
        lambda x: x.masked_scatter(x[..., :1] > 0, _x(80, 6)),
        lambda x: x.split([2, 4], -1),
        lambda x: aten.unsafe_split_with_sizes(x, [2, 4], -1),
        lambda x: functional.interpolate(x, (4, 5), mode="bicubic", antialias=True),
        lambda x: functional.conv2d(x, _x(6, 2, 2, 3), _x(6), stride=(2, 3), groups=2),
        lambda x: functional.conv2d(x, _x(5, 4, 1, 1)),
        lambda x: functional.fold(functional.unfold(x, 2), 6, 2),
        lambda x: functional.pixel_shuffle(x, 2),
        lambda x: x.permute(1, 3, 0, 2).as_strided((4, 3, 36), (1, 144, 4)),
        lambda x: x.detach().mT.as_strided_scatter(_x(8, 54).detach(), (8, 54), (1, 8)),
        lambda x: x.as_strided((3, 5), (7, 2), 4),
        lambda x: functional.group_norm(x, 2, channel, channel),
        lambda x: torch._weight_norm(x, _x(3, 1, 1, 1), 0),
        lambda x: torch._weight_norm(x, _x(1, 1, 1, 6), 3),
    ):
        yield from _record(function, x)
    rows, experts = (torch.randint(-9, 9, sizes).float().requires_grad_() for sizes in ((7, 12), (3, 12, 8)))
    yield from _record(grouped_matmul, rows, experts, torch.tensor([2, 3, 7], dtype=torch.int32))
    x, channel = x.detach(), channel.detach()
    indices = [torch.arange(5)[:, None], torch.arange(3)[None]]
    with Recorder() as recorder:
        for training in (True, False):
            aten._native_batch_norm_legit_functional(
                x, channel, channel, channel, spread, training, 0.1, 1e-5
            )
        aten._native_batch_norm_legit_no_training(x, channel, None, channel, spread, 0.1, 1e-5)
        (whole := x.round().half()).sum(), whole.sum((0, 1, 2, 3))
        aten.copy(x, x[0].float()), aten.fill(x, x.sum()), aten.zero(x), aten.lift_fresh_copy(x)
        aten.floor_divide.Scalar(x, 2), aten.isin.Tensor_Scalar(x.round(), 1), x.view(torch.int64)
        aten._is_all_true(x > -9)
        for cap in (None, 3.0):
            head = (x[0, 0], x[0, 1, :, :5], x[0, 2, 0, :5], torch.tensor([4, 1, 0, 2, 2, 3]), -1, 0.5, cap)
            HEAD_BACKWARD(*head, x[1, 0, :, :1], HEAD(*head)[0], [True] * 3)
        RANDOM_BITS(SITE_KEY(torch.tensor(7), 3), indices, [5, 3])
    yield from recorder.calls
    # Autograd turns these into other ops, except in inference mode.
    with torch.inference_mode(), Recorder() as recorder:
        for before, after in (
            ((6, 4), (4, 6)),
            ((2, 3, 12), (6, 3, 4)),
            ((12, 5), (3, 2, 10)),
            ((0, 3), (0,)),
        ):
            aten.reshape(torch.randn(before), after)
    yield from recorder.calls


def sample_calls(limit):
    """Distinct calls by op: ours, and then those of up to `limit` samples of each OpInfo."""
    torch.manual_seed(0)
    ours, theirs = {}, {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for node in itertools.chain(_attention_calls(), _indexing_calls(), _other_calls()):
            ours.setdefault(node.target, {}).setdefault(describe(node), node)
        for node in _opinfo_calls(limit):
            theirs.setdefault(node.target, {}).setdefault(describe(node), node)
    return ours, theirs
