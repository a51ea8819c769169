"""The threads of shardfx's own process groups."""

import os

import torch

import shardfx
from tests.support import habits, ranks


def policies():
    return {int(it): os.sched_getscheduler(int(it)) for it in os.listdir("/proc/self/task")}


def policies_of_old_and_new_threads():
    torch.distributed.init_process_group("gloo")
    before = policies()
    shardfx.compile(torch.nn.Linear(2, 2), "mesh dp=2")
    after = policies()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
    return {after[it] for it in before.keys() & after.keys()}, {after[it] for it in after.keys() - before}


def test_its_gloo_threads_preempt_nobody_and_the_script_s_threads_stay_as_they_were():
    for outcome in ranks.launch(2, policies_of_old_and_new_threads):
        old, new = outcome.value
        assert old == {os.SCHED_OTHER} and os.SCHED_BATCH in new


def with_many_timeouts():
    counts = []
    for timeout in (60, 61, 62, 63):
        model = torch.nn.Linear(2, 2)
        sharded = shardfx.compile(model, "mesh dp=2\nfsdp dp", timeout=timeout)
        counts.append(len(policies()))
    group = sharded._world.everyone().backend
    return len(set(counts)), group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


def test_models_with_different_timeouts_share_their_groups():
    assert ranks.run(2, with_many_timeouts) == [(1, 63)] * 2


def threads_before_a_step():
    count = len(os.listdir("/proc/self/task"))
    habits.compiled(habits.FSDP)[1].forward_backward(habits.X, habits.Y)
    return count


def test_the_groups_of_a_destroyed_job_are_freed_with_their_threads():
    counts = [ranks.run(2, threads_before_a_step)[0] for _ in range(6)]
    assert counts[-1] <= max(counts[:3])
