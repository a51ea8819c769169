"""`precision params=`, and how gradients are summed under `precision`."""

from collections import Counter

import pytest
import torch
from torch import nn

import shardfx
from tests.support import ranks, simulated
from tests.support.models import build
from tests.support.specs import DP, TP

CAST = "precision compute=bf16 params=bf16"


@pytest.mark.parametrize(
    ("family", "spec"),
    [
        ("qwen3", f"mesh pp=2 dp=2\n{DP}fsdp dp\npipeline pp\nmicrobatches 2"),
        ("resnet", f"mesh dp=2\n{DP}"),
        ("transformer", f"mesh dp=2\n{DP}fsdp dp"),
    ],
)
def test_cast_parameters_give_the_numbers_of_a_cast_model(family, spec):
    model, example, loss = build(family)
    report = shardfx.verify(model, f"{spec}\n{CAST}", example=example, loss=loss)
    assert report.ok, str(report)


def test_every_parameter_is_gathered_in_that_dtype_and_its_gradient_keeps_its_own():
    model, example, _ = build("llama", num_hidden_layers=1)

    def sent(precision):
        run = simulated.run(model, f"mesh dp=2\n{DP}fsdp dp stage=2\n{precision}", example)
        assert {grad.dtype for grad in run.grads.values()} == {torch.float32}
        return {
            kind: sum(it.sent_bytes for it in run.plan.collectives() if it.kind == kind)
            for kind in ("all_gather", "reduce_scatter")
        }

    wide, cast = sent(""), sent(CAST)
    assert (2 * cast["all_gather"], cast["reduce_scatter"]) == (wide["all_gather"], wide["reduce_scatter"])
    assert cast["all_gather"] < sent("precision compute=bf16")["all_gather"]


def test_the_gradients_of_one_input_share_a_reduction_in_the_compute_dtype():
    model, example, _ = build("llama", batch=2, seq=8, attention_bias=False, mlp_bias=False)

    def reductions(precision):
        spec = f"mesh tp=2\n{TP['llama']}bucket off\n{precision}"
        plan = simulated.assert_parity(model, spec, example, tolerance=0.2).plan
        return Counter((it.phase, it.sent_bytes) for it in plan.collectives())

    elements = 2 * 8 * 24
    assert reductions("") == {("forward", 4 * elements): 4, ("backward", 4 * elements): 4}
    assert reductions("precision compute=bf16") == {
        ("forward", 2 * elements): 4,
        ("backward", 2 * elements): 4,
    }


def train_in_fp16(way):
    """The loss is so small that fp16 would flush its gradients to 0, and the first scales overflow."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4)), torch.randn(4, 6)
    scaler, scales = torch.amp.GradScaler("cpu", init_scale=2.0**60, backoff_factor=2.0**-8), []
    scaler.scale(torch.ones(()))

    def loss(model, x):
        return scaler.scale(model(x).float().square().mean() * 1e-9)

    if way != "alone":
        options = {"loss": loss} if way == "traced" else {"autograd": True}
        model = shardfx.compile(
            model, f"mesh dp=2\n{DP}fsdp dp\nprecision compute=fp16", device="cpu", **options
        )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e8)
    for _ in range(5):
        if way == "traced":
            model.forward_backward(x)
        else:
            with torch.autocast("cpu", torch.float16, enabled=way == "alone"):
                value = loss(model, x)
            value.backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return scales, dict(model.state_dict() if way == "alone" else model.full_state_dict())


@pytest.mark.parametrize("way", ["traced", "autograd"])
def test_fp16_trains_with_a_scaled_loss(way):
    scales, weights = train_in_fp16("alone")
    assert scales[0] > scales[-2] == scales[-1]
    for found in ranks.run(2, train_in_fp16, way):
        torch.testing.assert_close(found, (scales, weights), rtol=0, atol=2e-3)
