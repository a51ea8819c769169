"""What a plan says is alive at its peak, and what it advises when that does not fit."""

import re

import pytest
import torch

import shardfx
from tests.support.models import Mlp

DP = "mesh dp=4\ninput ** (dp, ...)\n"
FSDP = DP + "fsdp dp\n"
RECOMPUTE = "recompute layers.*\n"
TINY = shardfx.Hardware(memory_gb=1e-3)


def plan_of(spec, rows=16, length=512, **options):
    with torch.device("meta"):
        model, tokens = Mlp(width=256, hidden=1024, depth=4), torch.zeros(rows, length, dtype=torch.long)
    return shardfx.plan(model, spec, example=(tokens, tokens + 0), **options)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(
    ("spec", "length"),
    [(DP, 512), (FSDP, 1), (FSDP + RECOMPUTE, 512), ("mesh pp=2\nmicrobatches 4\npipeline pp", 64)],
)
def test_the_parts_add_up_to_the_peak(spec, length, device):
    plan = plan_of(spec, length=length, device=device)
    for rank, backend in [(0, "eager"), (1, "inductor")]:
        parts = plan.memory_by_module(rank, backend=backend).values()
        assert sum(sum(kinds.values()) for kinds in parts) == plan.peak_bytes(rank, backend=backend)


def test_each_layer_is_named_for_its_own_shards_and_activations():
    plan = plan_of(FSDP)
    kept, recomputed = plan.memory_by_module(), plan_of(FSDP + RECOMPUTE).memory_by_module()
    for layer in range(3):
        assert kept[f"layers.{layer}.up"]["parameters"] == (256 * 1024 + 1024) * 4 // 4
        assert kept[f"layers.{layer}.up"]["activations"] == 4 * 512 * 1024 * 4
    assert sum("activations" in recomputed[f"layers.{layer}.up"] for layer in range(4)) <= 1
    assert re.search(r"Largest at the peak of rank 0\n +\S+ MiB activations of layers\.\*", str(plan))


@pytest.mark.parametrize(
    ("spec", "rows", "length", "advice"),
    [
        (FSDP, 16, 2048, "recompute, or more microbatches"),
        (FSDP + RECOMPUTE, 16, 2048, "more microbatches"),
        (FSDP + RECOMPUTE, 4, 8192, "shorter rows, or tensor or context parallelism"),
        (DP, 4, 1, "fsdp over dp"),
        (FSDP, 4, 1, "more ranks, or tensor parallelism"),
        (DP + "fsdp dp stage=1", 4, 1, "fsdp stage=3, or more ranks"),
        (FSDP + "offload params **", 4, 1, "tensor parallelism"),
    ],
)
def test_advice_names_only_what_would_help(spec, rows, length, advice):
    plan = plan_of(spec, rows, length, hardware=TINY)
    assert f"Try {advice}.\n" in str(plan) and not plan.fits() and plan.fits("h100")


def test_microbatches_are_advised_only_with_the_call_in_which_they_save_memory():
    plan = plan_of(FSDP + RECOMPUTE, 4, 2048, hardware=TINY, autograd=True, per_rank=True)
    assert "Try forward_backward with microbatches.\n" in str(plan)
