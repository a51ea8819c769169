"""`verify` passes what is right, fails what is wrong, and leaves the model alone."""

import copy
import random

import pytest
import torch
from torch import nn

import shardfx
from shardfx.compiler.ir.graph import Port
from shardfx.verification import ranks as simulated_ranks
from tests.support.models import build
from tests.support.traces import custom

DP = "mesh dp=2\ninput ** (dp, ...)\n"
TP = "mesh dp=2 tp=2\ninput ** (dp, ...)\nparam **.up.weight (tp, _)\nparam **.down.weight (_, tp)\n"
SPECS = {
    "fsdp and tp": TP + "fsdp dp",
    "pipeline": "mesh pp=2\npipeline pp\nmicrobatches 3",
    "recompute": DP + "recompute layers.*",
    "pieces": DP + "microbatches 2 exact=false",
    "bf16": TP + "precision compute=bf16",
    "reduced in bf16": DP + "precision compute=fp32 reduce=bf16",
}


@pytest.mark.parametrize("name", SPECS)
def test_right_specs_pass_with_dropout(name):
    model, example, _ = build("mlp", dropout=0.3)
    report = shardfx.verify(model, SPECS[name], example=example)
    assert report.ok and str(report).startswith("OK"), report


def test_a_gradient_that_is_only_rounding_error_is_no_false_alarm():
    """The bias before a batch norm has a gradient of zero in theory."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, eps=1e-9), nn.Linear(6, 1))
    example = (torch.randn(9, 4) * 0.01,)
    report = shardfx.verify(model, DP, example=example, loss=lambda model, x: model(x).cos().mean())
    assert report.ok, report


def test_the_model_and_the_generators_are_left_unchanged():
    model, example, _ = build("resnet")
    parameters, before = list(model.parameters()), copy.deepcopy(model.state_dict())
    generators = torch.get_rng_state(), random.getstate()
    assert shardfx.verify(model, "mesh dp=*\ninput ** (dp, ...)", example=example, world_size=3).ok
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(
        now is old and now.grad is None for now, old in zip(model.parameters(), parameters, strict=True)
    )
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]


@torch.library.custom_op("verify_test::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(0)


centre.register_fake(torch.empty_like)
shardfx.register_rule(centre, "m n -> m n")  # wrong: it mixes rows


def test_a_wrong_rule_fails_at_the_loss():
    model, example = custom(lambda self, x: self.a(centre(x)))
    report = shardfx.verify(model, DP, example=example)
    assert not report.ok and not report
    assert str(report).splitlines()[1].startswith("  the loss: rank 0 has")


def scaled(factor):
    return lambda outputs, port: outputs.update({port: outputs[port] * factor})


GRADIENT, BUFFER = Port("grad", "a.bias"), Port("buffer", "mean")
FAULTS = {
    "slightly off": (DP, GRADIENT, scaled(1.001), "the gradient of a.bias: rank 1 has"),
    "off in bf16": (DP + "precision compute=bf16", GRADIENT, scaled(1.2), "the gradient of a.bias"),
    "not a number": (DP, GRADIENT, scaled(torch.nan), "the gradient of a.bias: rank 1 has nan"),
    "missing": (DP, GRADIENT, dict.pop, "the gradient of a.bias: it is None on rank 1"),
    "extra": (
        DP,
        Port("grad", "b.bias"),
        lambda outputs, port: outputs.update({port: 0}),
        "the gradient of b",
    ),
    "stale buffer": (DP, BUFFER, dict.pop, "the buffer mean: rank 1 has"),
    "aux": (DP, Port("result", "1"), scaled(2), "aux.rows: rank 1 has 10, and one process 5"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_one_rank_is_named(name, monkeypatch):
    spec, port, damage, text = FAULTS[name]
    simulate = simulated_ranks.simulate

    def faulty(programs, inputs):
        outputs = simulate(programs, inputs)
        damage(outputs[1], port)
        return outputs

    def forward(self, x):
        self.mean += x.mean(0)
        return self.a(x)

    def loss(model, x):
        return model(x), {"rows": (x[:, 0] < 100).sum()}

    monkeypatch.setattr(simulated_ranks, "simulate", faulty)
    model, example = custom(forward)
    report = shardfx.verify(model, spec, example=example, loss=loss)
    assert not report.ok and "in 1 of" in str(report)
    assert str(report).splitlines()[1].startswith(f"  {text}")


def test_a_model_without_values_or_a_bad_example_is_an_error():
    model, example, _ = build("mlp")
    with pytest.raises(shardfx.ShardfxError, match=r"fails in eager PyTorch\. IndexError"):
        shardfx.verify(model, DP, example=example | {"input_ids": example["input_ids"] + 100})
    with pytest.raises(shardfx.ShardfxError, match=r"embed\.weight is on the meta device"):
        shardfx.verify(model.to("meta"), DP, example=example)
