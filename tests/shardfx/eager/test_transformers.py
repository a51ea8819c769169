"""transformers' habits inside eager code: caches, checkpointing, and hooks that collect outputs."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist

import shardfx
from benchmarks.sweep import image_text
from tests.support import parity, ranks
from tests.support.models import build

pytestmark = pytest.mark.slow
FSDP = "mesh dp=*\ninput ** (dp, ...)\nfsdp dp"


def compare(model, spec, batches, example=None):
    reference = copy.deepcopy(model)
    with warnings.catch_warnings(action="ignore"):
        sharded = shardfx.compile(model, spec, per_rank=True, autograd=True, example=example, timeout=60)
        index, count = sharded.data_shard
        (loss := sharded(**batches[index]).loss).backward()
    losses = torch.stack([reference(**batch).loss for batch in batches[:count]])
    losses.mean().backward()
    parity.assert_close(
        [loss.detach(), sharded.full_grads()], [losses[index].detach(), parity.gradients(reference)]
    )
    return sharded


def vision_language(spec, habit):
    subject = image_text.build("llava", "LlavaForConditionalGeneration")
    if "checkpointing" in habit:
        subject.model.gradient_checkpointing_enable({"use_reentrant": "reentrant" in habit})
    batches = [batch | {"use_cache": habit == "cache"} for batch in (subject.example, subject.other)]
    sharded = compare(subject.model.train(), spec, batches, batches[0])
    layers = [parameter for name, parameter in sharded.named_parameters() if "language_model.layers" in name]
    return sum(parameter.to_local().numel() for parameter in layers) / sum(map(torch.numel, layers))


@pytest.mark.parametrize(
    ("spec", "habit"),
    [
        (FSDP, "cache"),
        (FSDP, "checkpointing"),
        (FSDP, "reentrant checkpointing"),
        ("mesh tp=2\ntensor tp\neager model.vision_tower.**", ""),
        ("mesh pp=2\npipeline pp\nmicrobatches 2\neager model.vision_tower.**", ""),
    ],
)
def test_llava_has_ddps_gradients_and_half_of_its_layers_on_each_rank(spec, habit):
    assert ranks.run(2, vision_language, spec, habit) == pytest.approx([0.5, 0.5], abs=0.01)


def balance_loss():
    model, example, _ = build("mixtral", batch=4)
    batches = [
        {name: tensor.chunk(2)[at] for name, tensor in example.items()} for at in range(dist.get_world_size())
    ]
    compare(model, f"{FSDP}\neager model", [batch | {"output_router_logits": True} for batch in batches])


def test_router_logits_that_hooks_collect_reach_the_balance_loss():
    ranks.run(2, balance_loss)
