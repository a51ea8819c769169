"""A plan that is made without a GPU describes the graph that a GPU gets."""

from unittest import mock

import pytest
import torch
from torch import nn

import shardfx
from tests.support.models import build


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert", "vit"])
def test_a_plan_needs_no_gpu(family):
    model, example, _ = build(family, batch=4, seq=64, dropout=0.1, num_hidden_layers=1)

    def figures(**options):
        spec = "mesh dp=2\ninput ** (dp, ...)\nfsdp dp\nprecision compute=bf16"
        plan = shardfx.plan(model, spec, example=example, **options)
        return plan.flops(), [it.sent_bytes for it in plan.collectives()], plan.peak_bytes()

    *exact, peak_bytes = figures()
    with mock.patch.object(torch.cuda, "is_available", lambda: False):
        assert figures() == (*exact, pytest.approx(peak_bytes, rel=0.02))
        assert figures(device="cpu")[-1] != pytest.approx(peak_bytes, rel=0.02)


def test_a_rule_takes_its_arguments_by_this_torchs_names():
    def loss(model, x):
        return torch.cdist(model(x), model.weight, p=1).sum()

    spec = "mesh dp=2\ninput ** (dp, ...)"
    assert shardfx.verify(nn.Linear(4, 4), spec, example=(torch.randn(6, 4),), loss=loss).ok


def test_verify_brings_what_the_loss_has_on_the_gpu_to_the_host():
    weights = torch.arange(4.0).cuda()

    def loss(model, x):
        return (model(x) * weights + torch.ones(4, device="cuda")).square().sum()

    assert shardfx.verify(nn.Linear(4, 4), "mesh dp=1", example=(torch.randn(6, 4),), loss=loss).ok
