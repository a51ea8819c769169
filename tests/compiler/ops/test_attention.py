"""shardfx::attention equals torch's, whichever kernel runs."""

import math
import random

import pytest
import torch
from torch.nn import functional

from shardfx.compiler.ops.attention import ATTENTION, ATTENTION_BACKWARD, Attention, kernels, tiles
from shardfx.compiler.ops.attention.problem import Problem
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
    grads = tiles.backward(problem, grad, out, logsumexp)[:3]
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
        found = tiles.tiles(Problem(query, query, query, ahead=0, **structure))
        assert sum(math.prod(tile.problem.lengths) for tile in found) < 8192 * 1100


def test_the_cpu_uses_its_flash_kernel():
    assert tiles.choose(Problem(*operands(), ahead=0)) is kernels.CPU_FLASH
    assert tiles.choose(Problem(*operands(), ahead=0, backends="math")) is kernels.MATH
