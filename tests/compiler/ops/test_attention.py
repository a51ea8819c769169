"""shardfx::attention equals torch's, whichever kernel runs."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD, Attention, cuda, kernels, tiles
from shardfx.compiler.ops.attention.problem import Problem, repeat_heads
from tests.support.traces import assert_matches_eager, targets

# The shapes of the query, key and value, that of the mask, and other arguments.
CASES = {
    "plain": ((2, 3, 5, 4), (2, 3, 7, 4), 4, None, {}),
    "causal and grouped": ((2, 6, 5, 4), (2, 2, 7, 4), 4, None, {"is_causal": True, "enable_gqa": True}),
    "mask of keys": ((2, 3, 5, 4), (2, 3, 7, 4), 4, (2, 1, 1, 7), {"scale": 0.3}),
    "mask of queries": ((2, 3, 5, 4), (2, 3, 7, 4), 4, (5, 1), {}),
    "wider value": ((2, 4, 5, 4), (2, 2, 7, 4), 6, (5, 7), {"enable_gqa": True}),
    "three dims": ((3, 5, 4), (3, 7, 4), 4, (3, 5, 7), {}),
    "five dims": ((2, 3, 2, 5, 4), (2, 3, 2, 7, 4), 4, (3, 1, 5, 7), {}),
    "broadcast key": ((2, 3, 5, 4), (1, 1, 7, 4), 4, None, {}),
    "dropout": ((2, 4, 5, 4), (2, 2, 7, 4), 4, (5, 7), {"dropout_p": 0.3, "enable_gqa": True}),
}


@pytest.mark.parametrize("learned", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_captured_attention_matches_torch(name, learned):
    query, key, width, mask, options = CASES[name]
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(shape) for shape in (query, key, (*key[:-1], width)))
    allowed = None
    if mask and learned:
        model.append(torch.randn(mask))
    elif mask:
        allowed = torch.rand(mask) < 0.6
        allowed[0] = False  # some queries see nothing

    def loss(model, allowed):
        tensors = [*model, allowed][:4]
        return functional.scaled_dot_product_attention(*tensors, **options).cos().sum()

    traced = assert_matches_eager(model, {"allowed": allowed}, loss)
    assert (ATTENTION in targets(traced)) == (name != "dropout")


def operands(dtype=torch.float64, device="cpu", queries=5, keys=6):
    torch.manual_seed(0)
    shapes = ((2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8), (1, 4, queries, keys))
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


@pytest.mark.parametrize("behind", [None, 2])
def test_dropout_inside_the_op_is_redrawn_in_backward_and_differs_between_shards(behind, monkeypatch):
    monkeypatch.setattr(tiles, "HOST_TILE_QUERIES", 2)
    seeds = torch.arange(40, dtype=torch.int32).view(2, 4, 5)

    def attend(*tensors, seeds=seeds):
        return Attention.apply(*tensors, None, None, seeds, 0.4, 0.5, behind, 0)

    assert torch.autograd.gradcheck(attend, [x.requires_grad_() for x in operands()], fast_mode=True)
    assert not torch.allclose(attend(*operands()), attend(*operands(), seeds=seeds + 1))


@pytest.mark.parametrize("mask_grad", [False, True])
@pytest.mark.parametrize("limits", [(None, None), (1, -1)])
def test_results_have_the_strides_that_tracing_promised(mask_grad, limits):
    def layouts(tensors):
        tensors, options = [*tensors, None, None, None], (0.0, 0.5, *limits)
        out, logsumexp = ATTENTION(*tensors, *options)
        grads = ATTENTION_BACKWARD(out, *tensors, out, logsumexp, *options, mask_grad)
        return [x if x is None else (x.shape, x.stride(), x.dtype) for x in (out, logsumexp, *grads)]

    assert layouts(operands(torch.bfloat16)) == layouts(operands(torch.bfloat16, "meta"))


def visible(queries, keys, behind, ahead):
    distance = torch.arange(keys) - torch.arange(queries)[:, None]
    return (distance >= -(99 if behind is None else behind)) & (distance <= (99 if ahead is None else ahead))


def drawn_problems(count):
    """Lengths, limits, padding with holes, and documents, with the mask that they stand for."""
    draw = random.Random(0)
    for _ in range(count):
        queries, keys = draw.choice([(7, 7), (7, 7), (4, 9), (9, 4), (1, 5)])
        tensors = operands(queries=queries, keys=keys)[:3]
        behind, ahead = draw.choice([None, None, -2, 0, 3]), draw.choice([None, 0, keys - queries, -2, 2])
        torch.manual_seed(draw.randrange(1000))
        dense, padding, documents = visible(queries, keys, behind, ahead), None, (None, None)
        if draw.random() < 0.5:
            padding = torch.rand(2, 1, 1, keys) < 0.7
            dense = dense & padding
        if draw.random() < 0.5:
            ids = torch.randint(3, (2, 1, 1, 9))
            ids = ids.sort().values if draw.random() < 0.8 else ids
            documents = ids[..., -queries:].mT, ids[..., -keys:]
            dense = dense & (documents[0] == documents[1])
        yield Problem(*tensors, padding, *documents, 0, 0.0, 0.5, behind, ahead), dense


def assert_same_as_dense(problem, dense):
    tensors = [x.clone().requires_grad_() for x in problem[:3]]
    expected = functional.scaled_dot_product_attention(*tensors, dense, scale=0.5, enable_gqa=True)
    grad = torch.randn_like(expected)
    out, logsumexp = tiles.forward(problem)
    grads = tiles.backward(problem, grad, out, logsumexp, False)[:3]
    torch.testing.assert_close((out, *grads), (expected, *torch.autograd.grad(expected, tensors, grad)))


@pytest.mark.parametrize("tile", [3, 512])
def test_any_structure_equals_its_dense_mask(tile, monkeypatch):
    monkeypatch.setattr(tiles, "HOST_TILE_QUERIES", tile)
    for problem, dense in drawn_problems(200):
        assert_same_as_dense(problem, dense)


def test_tiles_skip_the_keys_outside_a_window_or_a_document():
    query = torch.empty(1, 1, 8192, 8)
    ids = torch.arange(8192).view(1, 1, 1, -1) // 1000
    for structure in ({"behind": 500}, {"query_documents": ids.mT, "key_documents": ids}):
        found = tiles.tiles(Problem(query, query, query, ahead=0, **structure), mask_grad=False)
        assert sum(math.prod(tile.problem.lengths) for tile in found) < 8192 * 1100


def flash_by_its_manual(query, key, value, *rest, scale, window_size_left, window_size_right):
    """FlashAttention's forward in plain ops, for a test of what we ask of it."""
    query_starts, key_starts, most_queries, most_keys, _, causal = rest[:6]
    assert query.shape[-1] == value.shape[-1] and query.shape[-1] % 8 == 0
    if query_starts is not None:
        assert query_starts.diff().max() <= most_queries and key_starts.diff().max() <= most_keys
        parts = [
            x.split(starts.diff().tolist())
            for x, starts in zip((query, key, value), (query_starts, key_starts, key_starts), strict=True)
        ]
        limits = {"window_size_left": window_size_left, "window_size_right": window_size_right}
        found = [
            flash_by_its_manual(*(x[None] for x in part), None, None, *rest[2:], scale=scale, **limits)
            for part in zip(*parts, strict=True)
        ]
        return torch.cat([out[0] for out, _ in found]), torch.cat([it[0] for _, it in found], 1)
    query, key, value = (repeat_heads(x.transpose(1, 2), query.shape[2]) for x in (query, key, value))
    queries, keys = query.shape[2], key.shape[2]
    limits = (window_size_left, 0 if causal else window_size_right)
    left, right = (99 if it is None or not 0 <= it < most_keys else it for it in limits)
    seen = visible(queries, keys, left - (keys - queries), right + (keys - queries))
    scores = (query @ key.mT * scale).masked_fill(~seen, -math.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2), scores.logsumexp(-1)


def flash_backward_by_its_manual(grad, query, key, value, out, logsumexp, *rest, **options):
    tensors = [x.clone().requires_grad_() for x in (query, key, value)]
    out_again, again = flash_by_its_manual(*tensors, *rest, **options)
    # The kernel's weights are exp(scores - logsumexp), with the logsumexp that it is given.
    factor = (again.detach() - logsumexp).exp().mT[..., None]
    torch.testing.assert_close(out_again * factor, out)
    return torch.autograd.grad(out_again, tensors, grad * factor)


def test_what_flash_is_asked_for_equals_the_dense_mask(monkeypatch):
    manual = SimpleNamespace(
        _flash_attention_forward=SimpleNamespace(default=flash_by_its_manual),
        _flash_attention_backward=SimpleNamespace(default=flash_backward_by_its_manual),
    )
    monkeypatch.setattr(cuda, "aten", manual)
    monkeypatch.setattr(cuda.cuda, "can_use_flash_attention", lambda params: True)
    taken = set()

    def choose(p, mask_grad, otherwise=tiles.choose):
        if not cuda._takes_flash(p):
            return otherwise(p, mask_grad)
        taken.add((p.mask is None, p.key_documents is None, p.behind is None, len(set(p.lengths))))
        return cuda.FLASH

    monkeypatch.setattr(tiles, "choose", choose)
    for problem, dense in drawn_problems(400):
        assert_same_as_dense(problem, dense)
    assert len(taken) == 16


def test_the_cpu_uses_its_flash_kernel():
    assert tiles.choose(Problem(*operands(), ahead=0), mask_grad=False) is kernels.CPU_FLASH
