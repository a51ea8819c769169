"""A write that one rank makes alone ends long before the timeout, and a slow rank is waited for."""

import time

import pytest
import torch
import torch.distributed as dist

import shardfx
from shardfx.runtime.transport.pending import PendingOps
from tests.support import ranks
from tests.support.habits import FSDP, X, Y, compiled


def alone_before_a_barrier():
    model, _ = compiled(FSDP, timeout=600)
    if dist.get_rank() == 0:
        model[0].weight.data.copy_(torch.ones(9, 6))
    else:
        dist.barrier()


def test_a_rank_whose_peers_wait_in_a_barrier_raises_and_shows_the_right_form():
    error = ranks.launch(2, alone_before_a_barrier, frozen=[1], timeout=90)[0].error
    assert type(error) is shardfx.RunError
    for part in ("sharded tensor 0.weight", "Rank 1 is not coming", "barrier", "unsharded(rank=0)"):
        assert part in str(error)


def alone_before_a_step():
    model, sharded = compiled(FSDP)
    with pytest.raises(
        shardfx.RunError, match=r"(?s)sharded tensor 0\.weight on rank 0.*unsharded\(rank=0\)"
    ):
        if dist.get_rank() == 0:
            model[0].weight.data.copy_(torch.ones(9, 6))
        sharded.forward_backward(X, Y)


def test_a_rank_whose_peers_go_on_training_raises_with_them():
    ranks.run(2, alone_before_a_step)


def slow_in_turns():
    (model, _), rank = compiled(FSDP), dist.get_rank()
    # Rank 1 is done with a call and waits in a barrier, while rank 0 still waits for rank 2 inside it.
    pending = PendingOps(model[0].weight.sharding.grid.world.control, "a late message")
    time.sleep(5 * (rank == 2))
    if rank != 1:
        (pending.send if rank else pending.receive)(torch.zeros(1), 2 - rank)
    pending.wait()
    dist.barrier()
    time.sleep(5 * (rank == 1))
    return model[0].weight.norm().item()


@pytest.mark.slow
def test_a_rank_that_is_only_slow_is_waited_for():
    assert len(set(ranks.run(3, slow_in_turns))) == 1
