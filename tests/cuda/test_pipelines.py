"""Pipelines on real ranks, whose logs are replayed together.

CUDA loads a kernel at its first launch and Inductor tunes one at its first call, and both wait for the
device. So in a first step any launch may wait, behind a receive that is spinning there.
"""

import pytest
import torch
import torch.distributed as dist

import shardfx
from tests.cuda.calls import logged
from tests.cuda.jobs import steady_step
from tests.cuda.replay import stuck_ranks
from tests.support import ranks
from tests.support.models import build
from tests.support.specs import DP, SCHEDULES

EVERY_LAUNCH = ("sync", "kernel", "copy", "nccl launch")


def receive_early():
    """Stage 0 posts the receive of a gradient before it computes what the gradient is of."""
    up, down = dist.new_group(backend="nccl"), dist.new_group(backend="nccl")
    x = torch.ones(4, device=f"cuda:{dist.get_rank()}")
    with logged() as calls:
        if dist.get_rank() == 0:
            gradient = down.recv([x], 1, 0)
            up.send([x + 1], 1, 0).wait()
            gradient.wait()
        else:
            up.recv([x], 0, 0).wait()
            down.send([x + 1], 0, 0).wait()
    return calls


def test_the_replay_finds_a_receive_that_is_posted_too_early():
    logs = ranks.run(2, receive_early)
    assert stuck_ranks(logs) == [] and stuck_ranks(logs, ["kernel"]) == [0, 1]


def first_and_steady_steps(spec, sizes, options):
    model, batch, _ = build("llama", **sizes)
    sharded = shardfx.compile(model, spec + "\nprecision compute=bf16", example=batch, **options)
    with logged() as first:
        sharded.forward_backward(**batch)
        sharded.clip_grad_norm_(1.0)
    return first, steady_step(sharded, batch, warm_up=1)


def check(size, spec, layers, rows, **options):
    sizes = {"num_hidden_layers": layers, "batch": rows, "tie_word_embeddings": True}
    first, steady = zip(
        *ranks.run(size, first_and_steady_steps, spec, sizes, options, timeout=280), strict=True
    )
    assert all(calls.of("nccl", "send") and calls.of("nccl", "recv") for calls in first)
    assert stuck_ranks(first, EVERY_LAUNCH) == []
    assert not any(calls.of("sync") for calls in steady)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_no_schedule_deadlocks_even_if_every_launch_waits_and_none_waits_later(schedule):
    check(2, f"mesh pp=2\nmicrobatches 4\npipeline pp schedule={schedule}", layers=4, rows=9)


@pytest.mark.parametrize(
    ("size", "spec", "rows"),
    [
        (2, "mesh pp=2\npipeline pp", 4),
        (2, "mesh pp=2\nmicrobatches 2\npipeline pp", 3),
        (4, "mesh pp=4\nmicrobatches 4\npipeline pp schedule=zero_bubble", 6),
        (4, f"mesh pp=2 dp=2\n{DP}fsdp dp\nmicrobatches 4\npipeline pp", 8),
    ],
    ids=["one microbatch", "a smaller microbatch", "four stages", "with fsdp"],
)
def test_nor_do_other_shapes_of_pipeline(size, spec, rows):
    check(size, spec, layers=size, rows=rows)
