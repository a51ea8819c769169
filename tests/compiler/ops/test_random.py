"""Random ops have the right distributions, and depend only on the key and on global coordinates."""

import math

import pytest
import torch

from shardfx.compiler.capture.random_ops import drawing_from
from shardfx.compiler.ops.random import RANDOM_BITS, call_key

SHAPE = (40, 50, 100)
COUNT = math.prod(SHAPE)
WEIGHTS = torch.tensor([0.2, 0.0, 0.8])

# A draw, with its mean and variance.
DRAWS = {
    "rand": (lambda: torch.rand(SHAPE), 1 / 2, 1 / 12),
    "uniform_": (lambda: torch.empty(SHAPE).uniform_(-1, 3), 1, 16 / 12),
    "randn_like": (lambda: torch.randn_like(torch.empty(SHAPE)), 0, 1),
    "normal": (lambda: torch.normal(torch.full(SHAPE, 2.0), 3.0), 2, 9),
    "log_normal_": (lambda: torch.empty(SHAPE).log_normal_(1, 2).log(), 1, 4),
    "bernoulli": (lambda: torch.bernoulli(torch.full(SHAPE, 0.3)), 0.3, 0.21),
    "bernoulli_": (lambda: torch.empty(SHAPE).bernoulli_(0.9), 0.9, 0.09),
    "dropout": (lambda: torch.native_dropout(torch.ones(SHAPE), 0.2, True)[0], 1, 0.25),
    "randint": (lambda: torch.randint(-2, 6, SHAPE), 1.5, 63 / 12),
    "exponential_": (lambda: torch.empty(SHAPE).exponential_(2), 1 / 2, 1 / 4),
    "geometric_": (lambda: torch.empty(SHAPE).geometric_(0.25), 4, 12),
    "cauchy_": (lambda: torch.empty(SHAPE).cauchy_().atan(), 0, math.pi**2 / 12),
    "multinomial": (lambda: torch.multinomial(WEIGHTS, COUNT, replacement=True), 1.6, 0.64),
    "multinomial rows": (lambda: torch.multinomial(WEIGHTS.expand(COUNT, 3), 1), 1.6, 0.64),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_have_torchs_type_and_the_right_moments(name):
    draw, mean, variance = DRAWS[name]
    with drawing_from(call_key(1, 2)):
        values = draw()
    assert (values.shape, values.dtype) == (draw().shape, draw().dtype)
    assert abs(values.double().mean() - mean) < 4 * math.sqrt(variance / COUNT)
    assert values.double().var().item() == pytest.approx(variance, rel=0.03)


def test_edges_of_ranges():
    with drawing_from(call_key(0, 0)):
        assert torch.rand(SHAPE, dtype=torch.bfloat16).max() < 1
        assert torch.empty(SHAPE).bernoulli_(1.0).all() and not torch.empty(SHAPE).bernoulli_(0.0).any()
        assert torch.rand(()).shape == () and torch.rand(0, 3).shape == (0, 3)
        order = torch.randperm(50).tolist()
    assert order != sorted(order) == list(range(50))


def test_neighbours_sites_steps_and_seeds_are_uncorrelated():
    def draws(seed, step):
        with drawing_from(call_key(seed, step)):
            return torch.rand(SHAPE), torch.rand(SHAPE)

    x, next_site = draws(0, 0)
    others = [next_site, draws(0, 1)[0], draws(1, 0)[0], *(x.roll(1, dim) for dim in range(3))]
    for other in others:
        assert abs(((x - 0.5) * (other - 0.5)).mean() * 12) < 4 / math.sqrt(COUNT)
    # Rows and columns are hashed apart, which a weak mix would show in the corners of rectangles.
    sign = (x < 0.5) * 2.0 - 1
    corners = sign * sign.roll(1, 1) * sign.roll(1, 2) * sign.roll((1, 1), (1, 2))
    assert abs(corners.mean()) < 4 / math.sqrt(COUNT)
    assert torch.equal(x, draws(0, 0)[0])


def test_a_shard_is_a_slice_of_the_full_tensor():
    def bits(rows, columns):
        return RANDOM_BITS(call_key(0, 0), [rows[:, None], columns[None]], [7, 9])

    whole = bits(torch.arange(7), torch.arange(9))
    assert torch.equal(bits(torch.arange(4, 7), torch.tensor([1, 5])), whole[4:, [1, 5]])


def test_torchs_generator_is_left_alone():
    before = torch.get_rng_state()
    with drawing_from(call_key(0, 0)):
        torch.rand(3)
    assert torch.equal(torch.get_rng_state(), before)
