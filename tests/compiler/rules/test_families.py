"""Real architectures give one process's numbers, with every op split and no activation gathered."""

import pytest
import torch

from tests.support.families import TENSOR_PARALLEL, build
from tests.support.simulated import assert_parity

DATA = "input ** (dp, ...)\n"
# Its rows meet, in a contrastive loss.
MIXES_ROWS = ("clip",)


def gathers(run):
    moves = ("all_gather", "all_to_all")
    return [it for it in run.plan.collectives() if it.kind in moves and not it.params]


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(set(TENSOR_PARALLEL) - {"resnet"}))
def test_family_under_fsdp_and_tensor_parallel(family):
    model, example, loss = build(family)
    spec = f"mesh dp=2 tp=2\n{DATA}fsdp dp\n{TENSOR_PARALLEL[family]}"
    run = assert_parity(model.double() if family != "mixtral" else model, spec, doubled(example), loss)
    assert not run.partition.propagated.fallbacks
    assert {it.axes for it in gathers(run)} <= ({("dp",)} if family in MIXES_ROWS else set())


def doubled(example):
    def widen(value):
        return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

    return {name: widen(value) for name, value in example.items()}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.slow
def test_convolutions_split_by_batch_and_by_channel(memory_format):
    model, example, _ = build("resnet")
    model = model.double().to(memory_format=memory_format)
    spec = f"mesh dp=2 tp=2\n{DATA}fsdp dp\n{TENSOR_PARALLEL['resnet']}"
    run = assert_parity(model, spec, doubled(example), strict=True)
    assert not [it for it in gathers(run) if "dp" in it.axes]


@pytest.mark.parametrize("family", ["gpt2", "bert", "vit", "t5"])
def test_data_parallel_sends_only_gradients_and_the_loss(family):
    model, example, loss = build(family)
    run = assert_parity(model.double(), f"mesh dp=2\n{DATA}", doubled(example), loss, strict=True)
    assert [it.phase for it in run.plan.collectives() if not it.params] == ["forward"]
    assert sorted(name for it in run.plan.collectives() for name in it.params) == sorted(run.grads)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_dropout_in_attention_keeps_heads_split(family):
    model, example, loss = build(family, dropout=0.2)
    run = assert_parity(model, f"mesh dp=2 tp=2\n{DATA}{TENSOR_PARALLEL[family]}", example, loss, strict=True)
    assert not gathers(run)
