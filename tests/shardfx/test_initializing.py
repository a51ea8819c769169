"""`init_weights(sharded=True)` gives the same values under every spec, and each rank draws only its own."""

import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import init

import shardfx
from shardfx import initializing
from shardfx.runtime.model.sharding import Sharding
from tests.support import ranks
from tests.support.habits import DDP, FSDP, FSDP_TP, PIPELINE, PIPELINE_FSDP, X, Y, compiled, network
from tests.support.models import build

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def in_slices(weight):
    weight.data.normal_().mul_(0.1)
    weight[-1].zero_()
    weight[:, 1:4].T.uniform_(2, 3)
    weight[2:7, None, 2:].mul_(-1)
    weight.data[0, 0] = 5


ON_SHARDS = [
    init.kaiming_uniform_,
    init.xavier_normal_,
    functools.partial(init.trunc_normal_, a=-0.5, b=0.5),
    lambda weight: init.normal_(weight, generator=torch.Generator().manual_seed(1)),
    lambda weight: weight.copy_(torch.rand_like(weight).log() + 1),
    lambda weight: weight.copy_(torch.randn(weight.shape) * torch.arange(weight.shape[1])),
    lambda weight: weight.copy_(torch.normal(torch.zeros(weight.shape), 0.1)),
    in_slices,
]
ON_FULL_TENSORS = [
    init.orthogonal_,
    init.eye_,
    lambda weight: weight.copy_(torch.normal(weight.zero_(), 0.1)),
    functools.partial(init.sparse_, sparsity=0.5),
    lambda weight: weight.view(-1).normal_()[::2].zero_(),
    lambda weight: weight.normal_().div_(weight.std()),
    lambda weight: init.trunc_normal_(weight.zero_()[:4]),
    lambda weight: setattr(weight, "data", torch.rand(weight.shape)),
]


def by_every_scheme(spec):
    with shardfx.empty_weights():
        model = network()
    _, sharded = compiled(spec, model)
    states, random_state = [], torch.manual_seed(dist.get_rank()).get_state()
    for scheme in ON_SHARDS + ON_FULL_TENSORS:

        def initialize(module, scheme=scheme):
            if isinstance(module, nn.Linear):
                scheme(module.weight)
                module.bias = nn.Parameter(torch.rand(module.bias.shape))

        with (
            mock.patch.object(Sharding, "gather", autospec=True, side_effect=Sharding.gather) as gather,
            mock.patch.dict(initializing._TILE, cpu=4 * dist.get_world_size()),
        ):
            sharded.init_weights(initialize, seed=3, sharded=True)
        assert not (gather.called and scheme in ON_SHARDS), scheme
        states.append(sharded.full_state_dict())
    assert torch.equal(torch.get_rng_state(), random_state) and sharded.forward_backward(X, Y).isfinite()
    return states


@functools.cache
def alone():
    return ranks.run(1, by_every_scheme, DDP)[0]


@pytest.mark.parametrize(
    ("size", "spec"),
    [
        (2, PIPELINE),
        pytest.param(3, FSDP, marks=pytest.mark.slow),
        *(pytest.param(4, spec, marks=pytest.mark.slow) for spec in (FSDP_TP, PIPELINE_FSDP)),
    ],
    ids=["pipeline", "fsdp", "tp", "pipeline and fsdp"],
)
def test_the_values_do_not_depend_on_the_spec(size, spec):
    assert_equal(ranks.run(size, by_every_scheme, spec), [alone()] * size)


def test_each_scheme_gives_what_it_promises():
    weights = [state["0.weight"] for state in alone()]
    kaiming, _, truncated, *_, sliced = weights[: len(ON_SHARDS)]
    orthogonal, eye, *_ = weights[len(ON_SHARDS) :]
    assert 0.8 < kaiming.abs().max() <= 1 and truncated.abs().max() < 0.5 and len(truncated.unique()) == 54
    assert (
        sliced[0, 0] == 5
        and not sliced[-1, 4:].any()
        and (sliced[2:7, 2:4] <= -2).all()
        and (sliced[:, 1] >= 2).all()
    )
    torch.testing.assert_close((orthogonal.T @ orthogonal, eye), (torch.eye(6), torch.eye(9, 6)))


def from_transformers(name):
    with shardfx.empty_weights():
        model = build(name)[0]
    model.get_input_embeddings().padding_idx = 1
    sharded, states, drawn = shardfx.compile(model, FSDP), [], []

    def counted(*args, draw=initializing.RANDOM_BITS):
        drawn.append((bits := draw(*args)).numel())
        return bits

    for seed in (0, 1):
        with (
            mock.patch.object(initializing, "RANDOM_BITS", counted),
            mock.patch.object(Sharding, "gather", None),
        ):
            sharded.init_weights(model._init_weights, seed, sharded=True)
        states.append(sharded.full_state_dict())
    return states, sum(drawn)


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_a_transformers_model_gets_its_distributions_and_each_rank_draws_half(name):
    (expected, total), halves = (
        ranks.run(1, from_transformers, name)[0],
        ranks.run(2, from_transformers, name),
    )
    for states, drawn in halves:
        assert_equal(states, expected)
        assert drawn == pytest.approx(total / 2, rel=0.05)
    model = build(name)[0]
    model.get_input_embeddings().padding_idx = 1
    for key, reference in model.apply(model._init_weights).state_dict().items():
        first, second = (state[key] for state in expected)
        if reference.std() == 0:
            assert_equal(first, reference)
        else:
            error = 5 / math.sqrt(reference.numel())
            assert (
                abs(first.std() / reference.std() - 1) < error and abs(first.mean()) < error * reference.std()
            )
            assert torch.equal(first == 0, reference == 0)
            assert abs(torch.cosine_similarity(first.flatten(), second.flatten(), dim=0)) < error


def mistakes():
    def partly(module):
        for name, parameter in module.named_parameters(recurse=False):
            (parameter[:-1] if module.in_features == 9 and name == "weight" else parameter).normal_()

    def failing(module):
        if dist.get_rank() == 1:
            raise ValueError("no such scheme")
        for parameter in module.parameters():
            init.trunc_normal_(parameter)

    with shardfx.empty_weights():
        model = network()
    _, sharded = compiled(FSDP, model)
    with pytest.raises((ValueError, shardfx.RunError), match="no such scheme"):
        sharded.init_weights(failing, sharded=True)
    with pytest.raises(shardfx.RunError, match=r"removed or tied 0\.bias"):
        sharded.init_weights(lambda module: setattr(module, "bias", None), sharded=True)
    with pytest.raises(RuntimeError, match="std >= 0"):
        sharded.init_weights(lambda _: model[0].weight.normal_(std=-1), sharded=True)
    sharded.init_weights(partly, sharded=True)
    with pytest.raises(shardfx.RunError, match=r"no values yet: 2\.weight\."):
        sharded.forward_backward(X, Y)


def test_errors_reach_all_ranks_and_a_partly_filled_weight_is_named():
    ranks.run(2, mistakes)
