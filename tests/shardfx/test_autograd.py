"""`autograd=True` on real ranks: loops that were written for DDP, beside one process's numbers."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import shardfx
from tests.support import ranks
from tests.support.marks import slow_after
from tests.support.models import Block
from tests.support.specs import DP, TP
from tests.support.training import refusal

SPECS = {
    "dp": f"mesh dp=2\n{DP}",
    "fsdp": f"mesh dp=2\n{DP}fsdp dp",
    "tp": f"mesh tp=2\n{TP['mlp']}",
    "pipeline": "mesh pp=2\nmicrobatches 2\npipeline pp",
    "zbv": "mesh pp=2\nmicrobatches 3\npipeline pp schedule=zbv",
}


class Net(nn.Module):
    """A policy with a value head. `probabilities` is also what its own backward needs."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(*(Block(6, 10, dropout) for _ in range(4)))
        self.policy, self.value = nn.Linear(6, 5), nn.Linear(6, 1)

    def forward(self, x):
        x = self.layers(x)
        return {
            "probabilities": self.policy(x).softmax(-1),
            "values": self.value(x),
            "size": x.square().mean(1),
        }


def rows(shard, step=0, length=3):
    return torch.randn(3 + shard, length, 6, generator=torch.Generator().manual_seed(10 * step + shard))


def compiled(spec, model=None, **options):
    """The sharded model, and a plain copy."""
    torch.manual_seed(0)
    model = model or Net()
    plain, example = copy.deepcopy(model), (rows(0),) if "pipeline" in spec else None
    options = {"local_inputs": True, "autograd": True, "example": example, "timeout": 60} | options
    return shardfx.compile(model, spec, **options), plain


def assert_gradients(sharded, plain):
    expected = {name: it.grad for name, it in plain.named_parameters()}
    torch.testing.assert_close(sharded.full_grads(), expected, rtol=1e-4, atol=1e-6)


def untraceable_loss(model, x, step):
    """It masks, branches, reads values and writes to an output. Some ranks and steps leave `values` out."""
    output = model(x)
    chosen = output["probabilities"][x[..., 0] > -0.5]
    loss = -chosen[:, 0].log().mean()
    if step == 1 or (step == 2 and len(x) == 3):
        values = output["values"]
        values /= values.abs().max().item()
        loss = loss + functional.mse_loss(values, x[..., :1])
    return loss


def _train(spec, backend="eager"):
    sharded, plain = compiled(spec, backend=backend)
    index, count = sharded.data_shard
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (sharded, plain)]
    for step in range(4):
        with sharded.no_sync():
            untraceable_loss(sharded, rows(index, step + 4), 0).backward()
        untraceable_loss(sharded, rows(index, step), step).backward()
        for shard in range(count):
            both = untraceable_loss(plain, rows(shard, step + 4), 0) + untraceable_loss(
                plain, rows(shard, step), step
            )
            (both / count).backward()
        assert_gradients(sharded, plain)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        torch.testing.assert_close(sharded(rows(index)), plain(rows(index)))


@pytest.mark.parametrize("name", slow_after(2, SPECS))
def test_a_loop_with_any_loss_gets_the_mean_of_the_data_shards_gradients(name):
    ranks.run(2, _train, SPECS[name])


@pytest.mark.slow
def test_the_halves_can_be_fused():
    ranks.run(2, _train, SPECS["fsdp"], "inductor", timeout=280)


def _beside_ddp():
    sharded, plain = compiled(SPECS["fsdp"])
    inputs = [rows(dist.get_rank()).requires_grad_() for _ in range(2)]
    for model, x in zip((sharded, nn.parallel.DistributedDataParallel(plain)), inputs, strict=True):
        untraceable_loss(model, x, 1).backward()
    assert_gradients(sharded, plain)
    torch.testing.assert_close(inputs[0].grad, inputs[1].grad)


def test_parameters_and_inputs_get_the_gradients_that_ddp_gives():
    ranks.run(2, _beside_ddp)


def _chained(local):
    first, plain_first = compiled(SPECS["fsdp"], nn.Linear(6, 6), local_inputs=local)
    second, plain_second = compiled(SPECS["dp" if local else "pipeline"], local_inputs=local)

    def loss(first, second, shard):
        # Three forwards, of which one gets no backward.
        near, far, _ = (second(first(rows(shard, step)))["values"] for step in range(3))
        return (near - far).abs().mean()

    loss(first, second, dist.get_rank() * local).backward()
    (sum(loss(plain_first, plain_second, shard) for shard in range(1 + local)) / (1 + local)).backward()
    assert_gradients(first, plain_first)
    assert_gradients(second, plain_second)


@pytest.mark.slow
@pytest.mark.parametrize("local", [True, False], ids=["own rows", "whole batch"])
def test_models_can_be_chained_and_called_several_times_before_a_backward(local):
    ranks.run(2, _chained, local)


def _backward_again():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), nn.BatchNorm1d(3), nn.Dropout()
    )
    sharded, _ = compiled(SPECS["fsdp"], model)
    x = rows(dist.get_rank()).requires_grad_()
    loss = sharded(x).sigmoid().sum()
    (first,) = torch.autograd.grad(loss, x, retain_graph=True)
    assert all(it.grad is None for it in sharded.parameters())
    sharded(2 * x)
    buffers = copy.deepcopy(dict(sharded.named_buffers()))
    loss.backward()
    torch.testing.assert_close((x.grad, dict(sharded.named_buffers())), (first, buffers), rtol=0, atol=0)
    assert model[1].num_batches_tracked == 2


def test_a_second_backward_sees_the_same_buffers_and_random_numbers_and_changes_neither():
    ranks.run(2, _backward_again)


def _written_output():
    sharded, plain = compiled(SPECS["dp"], local_inputs=False)
    for model in (sharded, plain):
        probabilities = model(rows(0))["probabilities"]
        probabilities = probabilities if model is sharded else probabilities.clone()
        probabilities.mul_(3).square().sum().backward()
    assert_gradients(sharded, plain)


def test_a_write_to_an_output_does_not_reach_what_backward_has_saved():
    ranks.run(2, _written_output)


class Shifted(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y[:, 1:], y.transpose(0, 1).flatten(0, 1), y[:, :, None] * y[:, None], y.sum(2)[:, :2]


def _padded(side):
    spec = f"{SPECS['fsdp']}\npad x 0 side={side} multiple=2"
    sharded, plain = compiled(spec, Shifted(6, 4))
    for step, lengths in enumerate([(3, 6), (7, 4), (5, 9)]):
        inputs = [rows(shard, step, length).requires_grad_() for shard, length in enumerate(lengths)]
        expected = [plain(x)[: 3 + (side == "right")] for x in inputs]
        (sum(it.sin().sum() for outputs in expected for it in outputs) / 2).backward()
        x = inputs[dist.get_rank()].detach().requires_grad_()
        found = sharded(x)[: len(expected[0])]
        torch.testing.assert_close(found, expected[dist.get_rank()])
        sum(it.view(-1).sin().sum() for it in found if it.is_contiguous() or pytest.fail()).backward()
        torch.testing.assert_close(x.grad, 2 * inputs[dist.get_rank()].grad)
        assert_gradients(sharded, plain)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["right", "left"])
def test_outputs_come_back_without_the_padding_that_the_spec_added(side):
    ranks.run(2, _padded, side)


def _mistakes():
    sharded, _ = compiled(SPECS["tp"])
    rank, x = dist.get_rank(), rows(0).requires_grad_()

    def loss():
        return sharded(x)["values"].sum()

    errors = [
        refusal(torch.autograd.grad, loss(), x, create_graph=True),
        refusal((loss() * (1 + rank)).backward),
    ]
    errors.append(refusal([loss(), loss()][rank].backward))
    loss().backward()
    late = loss()
    torch.optim.SGD(sharded.parameters(), lr=0.1).step()
    errors.append(refusal(late.backward))
    loss().backward()
    return errors


def test_a_backward_that_would_be_wrong_is_refused_on_all_ranks_and_training_goes_on():
    for twice, apart, other, stale in ranks.run(2, _mistakes):
        assert "create_graph=True" in twice
        assert "computed different losses" in apart
        assert "backward through different calls" in other
        assert "changed in place between a forward call and its backward" in stale


def test_what_forward_saved_goes_with_its_outputs_without_the_garbage_collector():
    sharded, _ = compiled("mesh dp=1")
    sharded(rows(0))
    gc.disable()
    try:
        x = rows(0)
        output, alive = sharded(x), weakref.ref(x)
        del x
        assert alive() is not None
        del output
        assert alive() is None
    finally:
        gc.enable()


def test_without_the_option_an_output_has_no_backward():
    sharded, _ = compiled("mesh dp=1", autograd=False)
    assert "autograd=True" in refusal(sharded(rows(0))["values"].backward)
