"""A backward may read the whole batch's totals if all forwards come first, and is refused otherwise."""

import pytest
import torch
from torch import nn

from shardfx.compiler.errors import CompileError
from tests.support.experts import moe
from tests.support.simulated import assert_parity, run

BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 1.0}


def balance(model, x):
    scores = model(x).softmax(-1)
    return (scores.sum(0) * (scores > 0.3).sum(0)).sum()


def root_of_a_sum(model, x):
    return model(x).square().sum().sqrt()


def stack():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3))


@pytest.mark.parametrize("loss", [balance, root_of_a_sum])
@pytest.mark.parametrize("rows", [12, 11])
@pytest.mark.parametrize("mesh", ["mesh pp=1", "mesh pp=2 dp=2\ninput ** (dp, _)\nfsdp dp stage=3"])
def test_gpipe_gives_the_whole_batchs_numbers(mesh, rows, loss):
    spec = f"{mesh}\npipeline pp schedule=gpipe\nmicrobatches 3"
    assert_parity(stack(), spec, {"x": torch.randn(rows, 3)}, loss)


@pytest.mark.parametrize(
    "spec", ["mesh pp=1", "mesh pp=2\npipeline pp", "mesh pp=2\npipeline pp schedule=zbv"]
)
def test_other_schedules_are_refused_with_the_one_that_works(spec):
    with pytest.raises(CompileError, match=r"(?s)test_hand_over_totals.py.*schedule=gpipe.*exact=false"):
        run(stack(), spec + "\nmicrobatches 6", {"x": torch.randn(12, 3)}, balance)


def test_a_forward_that_mixes_samples_is_still_refused():
    with pytest.raises(CompileError, match="each row's result depends on the other rows"):
        spec = "mesh pp=1\npipeline pp schedule=gpipe\nmicrobatches 2"
        run(
            stack(),
            spec,
            {"x": torch.randn(4, 3)},
            lambda model, x: (model(x) - model(x).mean(0)).sin().sum(),
        )


@pytest.mark.parametrize("masked", [False, True])
def test_the_balance_loss_of_experts_in_a_pipeline(masked):
    model, example, _ = moe("mixtral", batch=5, **BALANCED)
    if masked:
        example["attention_mask"] = (example["labels"] != -100).long()
    spec = "mesh pp=2 ep=2\ninput ** (ep, ...)\nparam **.experts.* (ep, ...)\n"
    assert_parity(model, spec + "pipeline pp schedule=gpipe\nmicrobatches 2", example)
