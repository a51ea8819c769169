"""What scripts do with parameters and gradients between steps."""

import pytest
import torch
from torch import nn

from tests.cuda.calls import logged
from tests.cuda.jobs import one_rank_of
from tests.support.habits import FSDP, PIPELINE_FSDP, X, Y, compiled


@pytest.mark.parametrize("spec", [FSDP, PIPELINE_FSDP], ids=["fsdp", "pipeline"])
@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["default", "fused"])
def test_torch_s_clipping_and_adamw_take_one_collective_and_never_wait_for_the_device(spec, options):
    with one_rank_of(4, rank=3):
        model, sharded = compiled(spec)
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        sharded.forward_backward(X, Y)
        for _ in range(2):
            with logged() as calls:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
        assert all(it.is_cuda and it.grad.is_cuda for it in model.parameters())
        with sharded.unsharded() as whole:
            assert whole(X.cuda()).is_cuda and model[0].weight.is_cuda
    assert len(calls.of("nccl")) == 1 and not calls.of("sync")
    assert calls.of("kernel", "multi_tensor_apply")
