"""What scripts do with parameters and gradients between steps."""

import math
from unittest import mock

import pytest
import torch
from torch import nn

import shardfx
from shardfx.compiler.ir import checksums
from tests.cuda.calls import logged
from tests.cuda.jobs import one_rank_of
from tests.support import ranks
from tests.support.habits import FSDP, PIPELINE_FSDP, X, Y, compiled, network, values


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


def test_inputs_buffers_and_scalars_on_the_device_are_compared_with_no_wait():
    with one_rank_of(4, rank=3):
        model, sharded = compiled(FSDP, nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1)))
        sharded._steps.audits["train"].due = math.inf
        optimizer, batch = torch.optim.SGD(model.parameters()), (X.cuda(), Y.cuda())
        count = torch.ones((), device="cuda")
        for _ in range(4):
            with logged() as calls, mock.patch.object(checksums, "_crc", wraps=checksums._crc) as read:
                sharded.forward_backward(*batch)
                model[1].weight.grad.div_(count)
                model[0].running_mean.mul_(0.5)
                optimizer.step()
    assert not calls.of("sync") and read.call_count == 4


def under_a_default_device(folder):
    model, rows = network(), (values(4096, 6), values(4096, 1))
    with torch.device("cuda"):
        model, sharded = compiled(FSDP, model, example=rows)
        optimizer = torch.optim.AdamW(model.parameters())
        sharded.forward_backward(*rows)
        optimizer.step()
        shardfx.save(folder, sharded, optimizer)
        shardfx.load(folder, sharded, optimizer)
        full_tensors = [*sharded.full_state_dict().values(), *sharded.full_grads().values()]
    return {it.device.type for it in full_tensors}


def test_what_belongs_in_host_memory_stays_there_when_the_default_device_is_the_gpu(tmp_path):
    assert ranks.run(2, under_a_default_device, tmp_path / "checkpoint") == [{"cpu"}] * 2


@pytest.mark.parametrize(("layout", "is_repeated"), [("(_, _)", True), ("(tp, _)", False)])
def test_a_plan_lists_the_all_reduce_of_a_gradient_that_ranks_repeat(layout, is_repeated):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(2**17, 1024), nn.Linear(1024, 8))
    spec, tokens = f"mesh tp=2\nparam 0.weight {layout}", torch.zeros(4, dtype=torch.long)
    plan = shardfx.plan(model, spec, loss=lambda model, x: model(x).sum(), example=(tokens,))
    sent_bytes = sum(collective.sent_bytes for collective in plan.collectives())
    assert sent_bytes // 2**20 == (512 if is_repeated else 0)


def test_a_large_tensor_that_each_call_must_upload_gets_a_warning():
    table = torch.zeros(2**21)
    with one_rank_of(2), pytest.warns(shardfx.ShardfxWarning, match="8 MiB of tensors in host memory"):
        compiled(FSDP, loss=lambda model, x, y: (model(x) * table.to(x.device)).sum())


def test_a_model_that_is_moved_to_the_host_is_brought_back_by_unsharded_and_otherwise_refused():
    with one_rank_of(1):
        model, sharded = compiled(FSDP, nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1)))
        with sharded.unsharded(write_back=True) as whole:
            whole.cpu()
        assert all(it.is_cuda for it in model.state_dict().values())
        sharded.forward_backward(X, Y)
        sharded.cpu()
        with pytest.raises(shardfx.RunError, match="float32 on cpu"):
            sharded.forward_backward(X, Y)


def test_a_distributed_optimizer_takes_two_collectives_and_never_waits_for_the_device():
    with one_rank_of(4, rank=1):
        model, sharded = compiled(FSDP)
        optimizer = shardfx.distribute_optimizer(torch.optim.Muon, [layer.weight for layer in model[::2]])
        sharded.forward_backward(X, Y)
        for _ in range(2):
            with logged() as calls:
                optimizer.step()
    assert len(calls.of("nccl launch")) == 2 and not calls.of("sync")
    assert type(optimizer) is not torch.optim.Muon


def test_a_sharded_init_needs_little_more_than_the_shards_and_sends_nothing():
    def initialize(module):
        nn.init.normal_(module.weight)[3].zero_()

    with one_rank_of(8, rank=1):
        with torch.device("meta"):
            model = nn.Embedding(2**17, 4096)
        sharded = shardfx.compile(model, FSDP)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with logged() as calls:
            sharded.init_weights(initialize, sharded=True)
    assert torch.cuda.max_memory_allocated() - before < model.weight.nbytes / 16
    assert (
        calls.of("kernel")
        and not calls.of("nccl")
        and sum(call.nbytes for call in calls.of("copy", "pageable")) < 1000
    )
