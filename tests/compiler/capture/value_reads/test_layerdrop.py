"""A branch on a random draw that skips a module."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardfx
from shardfx.compiler.capture.value_reads.layerdrop import _pairwise
from tests.support import ranks
from tests.support.simulated import compile_call
from tests.support.training import FSDP

DATA = "input ** (dp, ...)\n"
X = {"x": torch.linspace(-1, 1, 24).view(6, 4)}


class Stack(nn.Module):
    def __init__(self, step, norm=nn.LayerNorm):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.first, self.last = step, nn.Linear(4, 4), nn.Sequential(nn.Dropout(), nn.Linear(4, 2))
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), norm(4)) for _ in range(5)
        )

    def forward(self, x):
        x, memory = self.first(x), {}
        for layer in self.layers:
            x = self.step(layer, x, memory)
        return self.last(x).square().mean()


def skip(layer, x, _):
    return x if torch.rand(()) < 0.5 else layer(x)


def keep(layer, x, _):
    return layer(x) if torch.rand(1) < 0.5 else x


def checkpointed(layer, x, _):
    return x if torch.rand(()) < 0.5 else checkpoint(layer, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("step", "norm", "spec"),
    [
        (skip, nn.BatchNorm1d, f"mesh dp=2\n{DATA}fsdp dp"),
        (keep, nn.LayerNorm, "mesh pp=2\npipeline pp\nmicrobatches 2"),
        (checkpointed, nn.LayerNorm, f"mesh dp=2\n{DATA}"),
    ],
)
@pytest.mark.slow
def test_it_gives_one_process_s_numbers_with_no_gradient_for_a_skipped_layer(step, norm, spec):
    report = shardfx.verify(Stack(step, norm), spec, example=X)
    assert report.ok, report
    with_gradient = int(str(report).partition("gradients (")[2].partition(")")[0])
    assert 4 < with_gradient < 4 + 5 * 4


def test_a_layer_that_is_called_through_forward_is_skipped_too():
    model = Stack(lambda layer, x, _: x if torch.rand(()) < 0.5 else layer.forward(x))
    del model.layers[2:]
    report = shardfx.verify(model, f"mesh dp=2\n{DATA}", example=X)
    assert report.ok, report
    assert not any("forward" in vars(module) for module in model.modules())


def skipped_by_step(spec):
    sharded = shardfx.compile(Stack(skip, nn.BatchNorm1d), spec, seed=3)
    steps, programs = [], []
    for _ in range(12):
        sharded.zero_grad()
        loss = sharded.forward_backward(**X)
        programs.append(sharded._steps.cache.latest["train"])
        steps.append((loss, [layer[0].weight.grad is None for layer in sharded.layers]))
    counts = [int(layer[2].num_batches_tracked) for layer in sharded.layers]
    return *zip(*steps, strict=True), counts, len(set(map(id, programs)))


@pytest.mark.slow
def test_one_program_skips_other_layers_at_each_step_and_leaves_their_buffers():
    losses, skipped, counts, programs = ranks.run(2, skipped_by_step, FSDP)[1]
    assert len(set(map(tuple, skipped))) > 5 and programs == 1
    assert counts == [column.count(False) for column in zip(*skipped, strict=True)]
    alone = ranks.run(1, skipped_by_step, "mesh dp=1")[0]
    torch.testing.assert_close(losses, alone[0])
    assert skipped == alone[1]


def scaled(layer, x, _):
    return x if torch.rand(()) < 0.5 else layer(x) * 2


def never_twice(layer, x, memory):
    memory["skipped"] = bool(torch.rand(()) < 0.5) and not memory.get("skipped")
    return x if memory["skipped"] else layer(x)


def no_module(layer, x, _):
    return x if torch.rand(()) < 0.5 else x.flip(1)


@pytest.mark.parametrize("step", [scaled, never_twice, no_module])
def test_a_branch_that_does_anything_else_is_refused_at_its_line(step):
    with pytest.raises(shardfx.CompileError, match="does more than skip one module") as caught:
        compile_call(Stack(step), "mesh dp=1", X)
    assert f"test_layerdrop.py:{step.__code__.co_firstlineno + 1}:" in str(caught.value)


def test_the_trials_show_each_pair_of_branches_both_ways_apart():
    trials = _pairwise(11)
    assert all(any(it[a] and not it[b] for it in trials) for a in range(11) for b in range(11) if a != b)


def with_the_loss_outside():
    traced, outside = (shardfx.compile(Stack(skip), FSDP, seed=3, autograd=it) for it in (False, True))
    for rows in (6, 4, 5):
        traced.zero_grad()
        outside.zero_grad()
        traced.forward_backward(X["x"][:rows])
        outside(X["x"][:rows]).backward()
        torch.testing.assert_close(outside.full_grads(), grads := traced.full_grads())
    return sum(it is None for it in grads.values())


@pytest.mark.slow
def test_autograd_skips_the_same_layers_while_sizes_vary():
    assert ranks.run(2, with_the_loss_outside, timeout=280)[0] > 0
