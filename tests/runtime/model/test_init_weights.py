"""Models that are built without weights, and initialized shard by shard."""

import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfx
from tests.support import ranks
from tests.support.models import build
from tests.support.training import ALONE, FSDP, FSDP_TP, PIPELINE, assert_same, refusal


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.gain = self.same_gain = nn.Parameter(torch.ones(3), requires_grad=False)
        self.register_buffer("frequencies", torch.arange(3.0).exp(), persistent=False)

    def forward(self, ids):
        return self.head(self.embed(ids) * self.frequencies * self.gain).square().mean()


def normal(module):
    for parameter in module.parameters(recurse=False):
        nn.init.normal_(parameter)


def test_empty_weights_keeps_ties_flags_and_computed_buffers():
    with shardfx.empty_weights():
        model = Tied()
    assert all(parameter.is_meta for parameter in model.parameters())
    assert model.head.weight is model.embed.weight and model.gain is model.same_gain
    assert not model.gain.requires_grad and torch.equal(model.frequencies, Tied().frequencies)


def test_empty_weights_ends_with_its_block():
    with pytest.raises(KeyError), shardfx.empty_weights():
        raise KeyError
    assert not nn.Linear(1, 1).weight.is_meta


def tied_loss():
    with shardfx.empty_weights():
        model = Tied()
    sharded, ids = shardfx.compile(model, FSDP), torch.arange(5)
    message = refusal(sharded.forward_backward, ids)
    sharded.init_weights(normal, seed=3)
    assert model.head.weight is model.embed.weight
    return message, sharded.forward_backward(ids)


def test_a_tied_model_runs_once_it_is_filled_and_not_before():
    model = Tied()
    torch.manual_seed(3)
    expected = model.apply(normal)(torch.arange(5))
    for message, loss in ranks.run(4, tied_loss):
        assert "no values yet: gain, embed.weight" in message
        torch.testing.assert_close(loss, expected)


def left_unfilled():
    def partly(module):
        if isinstance(module, Tied):
            module.gain.fill_(1)
            module.embed.weight[:4].zero_()

    with torch.device("meta"):
        model = Tied()
    sharded = shardfx.compile(model, FSDP)
    sharded.init_weights(partly)
    return refusal(sharded.forward_backward, torch.arange(5))


def test_a_computed_buffer_on_meta_and_a_partly_filled_weight_are_named():
    assert all("no values yet: embed.weight, frequencies." in it for it in ranks.run(2, left_unfilled))


def in_every_style(module):
    """Writes to its own and its children's parameters, through views, `.data` and assignment."""
    normal(module)
    if isinstance(module, nn.Linear):
        module.bias = nn.Parameter(torch.rand(module.bias.shape))
    if isinstance(module, nn.LayerNorm):
        module.weight.data = torch.rand(module.weight.size())
    if hasattr(module, "down"):
        row = module.down.weight.data[1]
        module.up.weight.data.mul_(module.down.weight.std())
        module.norm.bias.data.copy_(module.norm.weight)
        row.zero_()


def initialized(name, spec):
    with shardfx.empty_weights():
        model, example, _ = build(name)
    sharded = shardfx.compile(model, spec, example=example if "pipeline" in spec else None)
    random_state = torch.get_rng_state()
    sharded.init_weights(getattr(model, "_init_weights", in_every_style), seed=5)
    assert torch.equal(torch.get_rng_state(), random_state)
    return sharded.full_state_dict()


@pytest.mark.parametrize(
    ("name", "size", "spec"),
    [
        ("mlp", 1, ALONE),
        ("mlp", 4, FSDP_TP),
        ("mlp", 3, PIPELINE),
        ("gpt2", 3, FSDP),
        ("llama", 2, FSDP),
    ],
)
def test_the_values_are_those_of_apply_in_one_process(name, size, spec):
    model = build(name)[0]
    torch.manual_seed(5)
    with torch.no_grad():
        model.apply(getattr(model, "_init_weights", in_every_style))
    assert_same(ranks.run(size, initialized, name, spec)[-1], model.state_dict())


def most_full_at_once():
    with shardfx.empty_weights():
        model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
    storages, counts = [], []

    def all_descendants(module):
        for parameter in module.parameters():
            storages.append(weakref.ref(parameter.normal_().untyped_storage()))
            counts.append(sum(storage() is not None for storage in storages))

    shardfx.compile(model, FSDP).init_weights(all_descendants)
    return len(counts), max(counts)


def test_a_function_that_walks_the_whole_model_holds_one_tensor_at_a_time():
    assert ranks.run(2, most_full_at_once) == [(24, 1)] * 2


def failing_on_rank_1():
    def failing(module):
        if dist.get_rank() == 1:
            raise ValueError("no such scheme")
        for parameter in module.parameters():
            parameter.mul_(2)

    model = Tied()
    sharded = shardfx.compile(model, FSDP)
    with pytest.raises((ValueError, shardfx.RunError)) as caught:
        sharded.init_weights(failing)
    return str(caught.value), sharded.forward_backward(torch.arange(5)).isfinite()


def test_an_error_on_one_rank_reaches_all_and_leaves_a_working_model():
    assert all("no such scheme" in message and works for message, works in ranks.run(2, failing_on_rank_1))
