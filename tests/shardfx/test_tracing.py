"""Modes, refusals, random ops and precision, through the public API on real ranks."""

import copy
import random
import signal
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardfx
from shardfx.compiler.torch_private import tracing_settings
from tests.support import ranks
from tests.support.models import build
from tests.support.simulated import compile_call
from tests.support.traces import custom

DP = "mesh dp=*\ninput ** (dp, ...)\n"
TP = "mesh tp=*\nparam **.up.weight (tp, _)\nparam **.down.weight (_, tp)\n"


def switch_modes(modes):
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
    eager, x = copy.deepcopy(model), torch.randn(5, 4)
    sharded = shardfx.compile(model, DP, loss=lambda model, x: model(x).square().mean())
    found = [sharded.train(mode).forward_backward(x) for mode in modes]
    expected = [eager.train(mode)(x).square().mean().detach() for mode in modes]
    return (found, sharded.full_state_dict()), (expected, eager.state_dict())


@pytest.mark.parametrize("modes", [(True, False, True), (False, True, False)])
def test_no_mode_is_baked_in(modes):
    for found, expected in ranks.run(2, switch_modes, modes):
        torch.testing.assert_close(found, expected)


def branch(self, x):
    return self.a(x) if x.sum() > 0 else self.b(x)


def skip_layers(self, x):
    return self.a(x) if random.random() < 0.5 else self.b(x)


def refusal(function):
    model, example = custom(function)
    with pytest.raises(shardfx.CompileError) as caught:
        shardfx.compile(model, DP).forward_backward(**example)
    return str(caught.value)


@pytest.mark.parametrize(
    ("function", "cause"), [(branch, "value of a tensor"), (skip_layers, "Python's random")]
)
def test_every_rank_refuses_with_the_line(function, cause):
    for message in ranks.run(2, refusal, function):
        assert f"{__file__}:{function.__code__.co_firstlineno + 1}" in message and cause in message


def dropout_masks(spec, seed):
    def loss(model, x):
        mask = functional.dropout(model(x) * 0 + 1, 0.5)
        return mask.mean(), mask

    sharded = shardfx.compile(nn.Linear(3, 40), spec, loss=loss, seed=seed)
    return torch.stack([sharded.forward_backward(torch.ones(6, 3))[1] for _ in range(2)])


def test_dropout_has_one_mask_for_all_meshes_and_a_new_one_for_each_call():
    (alone,) = ranks.run(1, dropout_masks, DP, 7)
    both = "mesh dp=2 tp=2\ninput x (dp, _)\nparam weight (tp, _)"
    for masks in (*ranks.run(2, dropout_masks, DP, 7), *ranks.run(4, dropout_masks, both, 7)):
        assert torch.equal(masks, alone)
    (reseeded,) = ranks.run(1, dropout_masks, DP, 8)
    halves_of_rows = torch.cat([alone, reseeded]).view(-1, 20)
    assert len(halves_of_rows.unique(dim=0)) == len(halves_of_rows)


def step_in_bf16(name, spec):
    model, example, _ = build(name)
    eager = copy.deepcopy(model)
    sharded = shardfx.compile(model, spec + "precision compute=bf16")
    loss = sharded.forward_backward(**example)
    with torch.autocast("cpu", torch.bfloat16):
        output = eager(**example)
    expected = getattr(output, "loss", output)
    expected.backward()
    return (
        loss,
        sharded.full_grads(),
        expected.detach(),
        {name: p.grad for name, p in eager.named_parameters()},
    )


@pytest.mark.parametrize(("name", "spec"), [("gpt2", DP + "fsdp dp\n"), ("mlp", TP)])
def test_bf16_matches_autocast_within_the_documented_tolerance(name, spec):
    for loss, grads, expected, expected_grads in ranks.run(2, step_in_bf16, name, spec):
        torch.testing.assert_close(loss, expected, rtol=0.002, atol=0)
        for key, grad in expected_grads.items():
            assert grads[key].dtype == torch.float32
            assert (grads[key] - grad).norm() <= 0.03 * grad.norm(), key


def test_threads_that_trace_at_once_leave_torchs_switches_as_they_were():
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def first():
        with tracing_settings():
            first_in.set()
            second_in.wait(0.2)
        first_out.set()

    thread = threading.Thread(target=first)
    thread.start()
    assert first_in.wait(10)
    with tracing_settings():
        second_in.set()
        assert first_out.wait(10)
    thread.join()
    assert torch.backends.mkldnn.enabled and not torch.compiler.is_compiling()


def test_ctrl_c_is_raised_after_the_trace_and_not_inside_torch():
    def loss(model, x):
        signal.raise_signal(signal.SIGINT)
        total = model(x).sum()
        finished.set()
        return total

    model, finished = nn.Linear(2, 2), threading.Event()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            compile_call(model, "mesh dp=1", {"x": torch.ones(2, 2)}, loss)
    finally:
        assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert finished.is_set() and type(model.weight) is nn.Parameter
