"""Optimizers give one process's weights, and the elementwise ones need no communication for it."""

import copy
import functools
from unittest import mock

import pytest
import torch
from torch import nn, optim

import shardfx
from shardfx.runtime.model.sharding import Sharding
from shardfx.runtime.transport.pending import PendingOps
from tests.support import habits, ranks
from tests.support.habits import FSDP, PIPELINE, X, Y, compiled, mse, network

ELEMENTWISE = [
    *((optim.AdamW, {"lr": 0.01, **form}) for form in ({}, {"foreach": True}, {"fused": True})),
    (optim.Adam, {"lr": torch.tensor(0.01), "amsgrad": True, "fused": True, "maximize": True}),
    *((optim.SGD, {"lr": 0.1, "momentum": 0.9, **form}) for form in ({}, {"foreach": True}, {"fused": True})),
    *((kind, {"foreach": True}) for kind in (optim.RMSprop, optim.Adagrad, optim.NAdam, optim.Adadelta)),
]
OTHERS = [
    (optim.Adafactor, {}),
    (optim.Adafactor, {"foreach": True}),
    (optim.Rprop, {}),
    (optim.Adamax, {}),
    (optim.Muon, {"lr": 1e-4}),  # whose steps round to bfloat16
]


def training(kind, options, model, backward):
    chosen = [it for it in model.parameters() if kind is not optim.Muon or it.dim() == 2]
    optimizer = kind(chosen, **options)
    for _ in range(3):
        model.zero_grad(set_to_none=False)
        backward()
        optimizer.step()


def line_search(model, backward):
    optimizer = optim.LBFGS(model.parameters(), max_iter=2, lr=0.1)

    def closure():
        optimizer.zero_grad()
        backward()
        return mse(model, X, Y).item()

    optimizer.step(closure)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [FSDP, PIPELINE], ids=["fsdp", "pipeline"])
def test_every_optimizer_gives_one_process_s_weights(spec):
    trainings = [functools.partial(training, *it) for it in ELEMENTWISE + OTHERS]
    ranks.run(2, habits.check, spec, [*trainings, line_search])


def compiled_steps(model, backward):
    first, *others = model.parameters()
    optimizer = optim.AdamW([{"params": [first], "foreach": False}, {"params": others, "foreach": True}])
    step = torch.compile(optimizer.step, backend="aot_eager")
    for _ in range(2):
        backward()
        step()


@pytest.mark.slow
def test_torch_compile_takes_an_optimizer_s_step():
    ranks.run(2, habits.check, FSDP, [compiled_steps], timeout=300)


def communicating(spec):
    model, sharded = compiled(spec)
    sharded.forward_backward(X, Y)
    outside = nn.Parameter(torch.ones(3))
    outside.grad = torch.ones(3)
    with mock.patch.object(PendingOps, "wait", side_effect=AssertionError("it communicates")):
        for kind, options in ELEMENTWISE:
            kind([*model.parameters(), outside], **options).step()
    with mock.patch.object(Sharding, "gather", side_effect=AssertionError("it gathers")):
        with mock.patch.object(
            PendingOps, "collective", autospec=True, side_effect=PendingOps.collective
        ) as sent:
            watch = model[0].weight.sharding.grid.world.reads
            before = watch.rounds
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            checks = watch.rounds - before
        model[0].weight.grad.isnan().any()
    return sent.call_count + checks


@pytest.mark.parametrize("spec", [FSDP, PIPELINE], ids=["fsdp", "pipeline"])
def test_elementwise_steps_are_local_and_clipping_takes_one_exchange(spec):
    assert ranks.run(2, communicating, spec) == [1, 1]


def resuming_from_one_process():
    reference = network()
    earlier = optim.AdamW(reference.parameters(), fused=True)
    mse(reference, X, Y).backward()
    earlier.step()
    model, sharded = compiled(FSDP)
    sharded.load_state_dict(reference.state_dict())
    optimizer = optim.AdamW(model.parameters(), fused=True)
    optimizer.step()
    optimizer.load_state_dict(habits.plain(earlier.state_dict()))
    sharded.forward_backward(X, Y)
    optimizer.step()
    earlier.zero_grad()
    mse(reference, X, Y).backward()
    earlier.step()
    torch.testing.assert_close(sharded.full_state_dict(), dict(reference.state_dict()))
    return tuple(optimizer.state[model[0].weight]["exp_avg"].to_local().shape)


def test_a_full_state_that_an_optimizer_loads_is_sharded():
    assert ranks.run(2, resuming_from_one_process) == [(5, 6), (4, 6)]


def resuming_adafactor(spec, folder):
    states = []
    for resumes in (False, True):
        model, sharded = compiled(spec)
        optimizer = optim.Adafactor(model.parameters())
        if resumes:
            shardfx.load(folder, sharded, optimizer)
        for step in range(1 if resumes else 0, 3):
            sharded.forward_backward(X, Y)
            optimizer.step()
            optimizer.zero_grad()
            if step == 0:
                shardfx.save(folder, sharded, optimizer)
        states.append((sharded.full_state_dict(), [optimizer.state[it]["step"] for it in model.parameters()]))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("spec", [FSDP, PIPELINE], ids=["fsdp", "pipeline"])
def test_an_optimizer_that_is_not_elementwise_resumes(spec, tmp_path):
    ranks.run(2, resuming_adafactor, spec, tmp_path / "checkpoint")


def made_before_compile(spec):
    def train(model, optimizer, scheduler, scaler, steps):
        for _ in range(steps):
            optimizer.zero_grad()
            scaler.scale(mse(model, X, Y)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()

    weights = []
    for is_sharded in (False, True):
        model = network()
        optimizer = optim.AdamW([{"params": layer.parameters()} for layer in model[::2]], lr=0.01)
        tools = optimizer, optim.lr_scheduler.StepLR(optimizer, 1, 0.5), torch.amp.GradScaler("cpu")
        train(model, *tools, steps=1)
        if is_sharded:
            model = shardfx.compile(model, spec, autograd=True, example=(X,))
            assert all(optimizer.state[p]["exp_avg"].placements == p.placements for p in model.parameters())
        train(model, *tools, steps=2)
        weights.append(habits.plain(list(model.parameters())))
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("spec", [FSDP, PIPELINE], ids=["fsdp", "pipeline"])
def test_an_optimizer_with_state_a_scheduler_and_a_scaler_from_before_compile_go_on(spec):
    ranks.run(2, made_before_compile, spec)


def holding_old_parameters(autograd):
    model = network()
    old = list(model.parameters())
    old[-1].requires_grad_(False)
    sharded = shardfx.compile(model, FSDP, loss=mse, autograd=autograd)
    optimizer = optim.SGD(sharded.parameters())
    for _ in range(2):
        for it in old:
            it.grad = None
        sharded(X).sum().backward() if autograd else sharded.forward_backward(X, Y)
        optimizer.step()
        for use in (lambda: 0.1 * old[0].grad, lambda: nn.utils.clip_grad_norm_(old, 1.0)):
            with pytest.raises(shardfx.RunError, match="Take the parameters afterwards"):
                use()
    assert old[-1].grad is None and "replaced" in repr(old[0].grad)
    assert torch.equal(copy.deepcopy(old[0]), old[0])
    optimizer.add_param_group({"params": old})
    with pytest.raises(shardfx.RunError, match="Make the optimizer afterwards"):
        optimizer.step()


@pytest.mark.parametrize("autograd", [False, True])
def test_old_parameters_are_refused_in_a_hand_written_update_in_clipping_and_in_a_later_group(autograd):
    ranks.run(2, holding_old_parameters, autograd)
