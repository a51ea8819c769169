"""The null devices log what the other tests count. A count of zero means something only because of these."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.cuda.calls import logged
from tests.cuda.jobs import one_rank_of


def test_kernels_copies_and_waits_are_logged():
    x = torch.ones(8, 8, device="cuda")
    with logged() as calls:
        (x @ x).relu().clone().cpu()
        torch.ones(2).pin_memory().to("cuda", non_blocking=True)
    assert len(calls.of("kernel")) == 2 and calls.of("kernel", "gemm") and calls.of("kernel", "clamp")
    copies = [(call.name, call.nbytes) for call in calls.of("copy")]
    assert copies == [("device to device", 256), ("device to pageable", 256), ("pinned to device", 8)]
    assert len(calls.of("sync")) == 1


@pytest.mark.parametrize(
    ("backend", "word"),
    [
        (SDPBackend.FLASH_ATTENTION, "flash"),
        (SDPBackend.EFFICIENT_ATTENTION, "fmha_cutlass"),
        (SDPBackend.CUDNN_ATTENTION, "cudnn"),
    ],
)
def test_each_attention_kernel_runs_forward_and_backward(backend, word):
    q = torch.ones(2, 4, 128, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with logged() as calls, sdpa_kernel(backend):
        torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward()
    assert len(calls.of("kernel", word)) >= 2


def test_grouped_operations_are_one_launch():
    with one_rank_of(512, rank=8):
        group, tensor = dist.new_group(backend="nccl"), torch.ones(3, device="cuda:0")
        with logged() as calls:
            group.allreduce([tensor]).wait()
            dist.batch_isend_irecv([dist.P2POp(dist.isend, tensor, peer, group) for peer in (0, 1)])
    assert [(call.name, call.nbytes) for call in calls.of("nccl")] == [
        ("all_reduce", 12),
        *[("send", 12)] * 2,
    ]
    assert len(calls.of("nccl launch")) == 2
