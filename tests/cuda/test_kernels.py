"""Ops whose CUDA form differs from the CPU's: how many kernels they launch, and that they are split."""

import runpy

import pytest
import torch
from torch import nn

import shardfx
from shardfx.compiler.ops import random_kernel
from shardfx.compiler.ops.random import call_key, random_bits
from tests.cuda.calls import logged
from tests.cuda.jobs import one_rank_of
from tests.support import families

DP = "mesh dp=2\ninput ** (dp, ...)"


def calls_of(model, loss=None, spec=DP, **batch):
    with one_rank_of(2):
        sharded = shardfx.compile(model, spec, loss=loss)
        for _ in range(2):
            with logged() as calls:
                sharded.forward_backward(**batch)
            sharded.zero_grad()
    return calls


def extra_launches(module):
    """The kernels that `module` adds to a step, forward and backward."""

    def launches(middle):
        model = nn.Sequential(nn.Linear(32, 32), middle, nn.Linear(32, 32))
        calls = calls_of(model, lambda model, x: model(x).sum(), x=torch.ones(4, 9, 32))
        assert not calls.of("sync") and not calls.of("nccl", "all_gather")
        return len(calls.of("kernel"))

    return launches(module) - launches(nn.Identity())


def test_a_dropout_makes_at_most_six_launches():
    assert 0 < extra_launches(nn.Dropout(0.1)) <= 6


@pytest.mark.parametrize("extents", [(9,), (3, 2**31, 1, 700)])
def test_the_kernel_for_random_bits_gives_the_same_bits_in_tritons_interpreter(extents, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    interpreted = runpy.run_path(random_kernel.__file__)["random_bits"]
    counts = [min(size, 300 if size == 700 else 7) for size in extents]
    indices = [
        (size - 1 - torch.arange(count)).view([count if at == dim else 1 for at in range(len(extents))])
        for dim, (size, count) in enumerate(zip(extents, counts, strict=True))
    ]
    key = call_key(3, 4)
    assert torch.equal(interpreted(key, indices, list(extents)), random_bits(key, indices, extents))


def test_an_rms_norm_keeps_its_fused_kernels():
    assert 0 < extra_launches(nn.RMSNorm(32)) <= 4


class Fill(nn.Module):
    def forward(self, x):
        return x.masked_fill(x > 0, torch.tensor(2.0))


def test_filling_with_a_tensor_does_not_wait_for_the_device():
    assert extra_launches(Fill()) > 0


@pytest.mark.parametrize("family", ["lstm", "gru"])
def test_recurrent_cells_work_on_their_own_rows(family):
    model, batch, _ = families.build(family, batch=4)
    calls = calls_of(model, **batch)
    assert calls.of("kernel", f"{family}_cell") and not calls.of("nccl", "all_gather")
