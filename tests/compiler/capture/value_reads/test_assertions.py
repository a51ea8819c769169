"""A model's own checks of values are made when the step runs. PYTEST_DONT_REWRITE keeps its asserts plain."""

import pytest
import torch
from torch import nn

import shardfx
from tests.support.simulated import assert_parity, compile_call, run

SPECS = [
    "mesh dp=2\ninput x (dp, _)",
    "mesh pp=2\npipeline pp\nmicrobatches 2",
    "mesh dp=1\nmicrobatches 2 exact=false",
]


class Checking(nn.Module):
    def __init__(self, check):
        super().__init__()
        self.check, self.layers = check, nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1))

    def forward(self, x):
        self.check(x)
        return self.layers(x).mean()


def asserts(x):
    assert (x < 9).all()


def compares(x):
    assert x.max().item() < 9


def raises(x):
    if (x >= 9).any().item():
        raise ValueError(f"{x.shape} has too much")


def raises_otherwise(x):
    if not x.max() < 9:
        raise ValueError


def checks_all(x):
    torch._check_tensor_all(x < 9, lambda: "too much")


@pytest.mark.parametrize(
    ("check", "spec"),
    [
        *zip((asserts, compares, raises), SPECS, strict=True),
        (raises_otherwise, SPECS[0]),
        (checks_all, SPECS[1]),
    ],
)
def test_a_check_passes_or_fails_as_in_one_process(check, spec):
    x = torch.ones(4, 2)
    assert_parity(Checking(check), spec, {"x": x})
    x[-1, -1] = 9
    with pytest.raises(
        shardfx.RunError, match=f"py:{check.__code__.co_firstlineno + 1}: the model's own check"
    ):
        run(Checking(check), spec, {"x": x})


def returns_early(x):
    if x.max().item() > 9:
        return
    if x.ndim > 2:
        raise ValueError


def test_a_branch_that_goes_on_both_ways_is_still_refused():
    with pytest.raises(shardfx.CompileError, match="reads the value of a tensor"):
        compile_call(Checking(returns_early), "mesh dp=1", {"x": torch.ones(4, 2)})


def finds_large_values(x):
    if (x >= 9).any().item():
        x.nonzero()


def skips_large_values(x):
    if not (x >= 9).any():
        return
    x[x < 9].unique()


@pytest.mark.parametrize(
    ("check", "spec"), list(zip((finds_large_values, skips_large_values), SPECS, strict=False))
)
def test_of_a_branch_with_one_side_that_can_be_traced_the_step_refuses_the_other(check, spec):
    x = torch.ones(4, 2)
    assert_parity(Checking(check), spec, {"x": x})
    x[-1, -1] = 9
    with pytest.raises(shardfx.RunError, match=f"py:{check.__code__.co_firstlineno + 1}: this batch takes"):
        run(Checking(check), spec, {"x": x})


def test_clamping_a_parameter_is_refused_only_while_that_would_change_it():
    def loss(model, x):
        model.weight.data.clamp_(-1, 1)
        return model(x).mean()

    model, x = nn.Linear(2, 4), torch.ones(4, 2)
    assert_parity(model, "mesh dp=2\ninput x (dp, _)\nfsdp dp", {"x": x}, loss)
    sharded = shardfx.compile(model, "mesh dp=1", loss=loss)
    with torch.no_grad():
        model.weight[-1, -1] = 2
    with pytest.raises(shardfx.RunError, match="clamped between steps"):
        sharded.forward_backward(x)
    assert model.weight.grad is None
    model.weight.data.clamp_(-1, 1)
    assert sharded.forward_backward(x).isfinite()
