"""Fused Adam on shards: shardfx's own skip DTensor's dispatch, and nothing else changes."""

import copy
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardfx
from shardfx.runtime.model import fused_adam
from tests.support import ranks
from tests.support.models import build
from tests.support.specs import DP


def step_beside_plain_tensors(parameters, kind, **options):
    """Takes two steps, and gives the number of shards that were updated directly."""
    plain = [it.full_tensor().detach() for it in parameters]
    for parameter, twin in zip(parameters, plain, strict=True):
        twin.grad = parameter.grad.full_tensor()
    with mock.patch.object(fused_adam, "local_shard", wraps=fused_adam.local_shard) as direct:
        for tensors in (parameters, plain):
            optimizer = kind(tensors, fused=True, weight_decay=0.1, **copy.deepcopy(options))
            optimizer.step()
            optimizer.step()
    torch.testing.assert_close([it.full_tensor() for it in parameters], plain)
    return direct.call_count


def direct_updates():
    model, example, _ = build("mlp")
    shardfx.compile(model, f"mesh dp=2\n{DP}fsdp dp", device="cpu").forward_backward(**example)
    ours = list(model.parameters())
    foreign = distribute_tensor(torch.randn(5, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
    foreign.grad = torch.ones_like(foreign)
    counts = [
        step_beside_plain_tensors([foreign], torch.optim.AdamW),
        step_beside_plain_tensors(ours, torch.optim.AdamW),
        step_beside_plain_tensors(ours, torch.optim.Adam, amsgrad=True, lr=torch.tensor(0.01)),
    ]
    ours[0].grad = ours[0].grad.redistribute(placements=[Replicate()])
    counts.append(step_beside_plain_tensors(ours[:1], torch.optim.AdamW))
    return [count / (2 * len(ours)) for count in counts]


def test_only_shards_that_are_laid_out_alike_are_updated_directly():
    # A parameter has a gradient and two moments, or three under amsgrad.
    assert ranks.run(2, direct_updates) == [pytest.approx([0, 4, 5, 0])] * 2
