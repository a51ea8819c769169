"""The threads of shardfx's own process groups."""

import os

import torch

import shardfx
from tests.support import ranks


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
