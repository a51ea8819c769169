"""A plan that is made without a GPU describes the graph that a GPU gets."""

from unittest import mock

import pytest
import torch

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
