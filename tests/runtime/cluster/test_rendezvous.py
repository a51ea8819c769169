"""Meeting the other ranks: after a restart, and in a job too large to connect every pair."""

import os
import signal
import stat
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous as torch_rendezvous

import shardfx
from shardfx.runtime.cluster import rendezvous
from shardfx.runtime.cluster.world import World
from tests.support import ranks


def read_across_a_restart():
    next(torch_rendezvous("env://"))[0].set("address", "of a dead rank")
    os.environ["TORCHELASTIC_RESTART_COUNT"] = "1"
    return next(torch_rendezvous("env://"))[0].check(["address"])


def test_torch_s_own_rendezvous_shows_a_restarted_rank_the_keys_of_the_last_attempt():
    """The reason for `_lead` and `_follow`, which can go once this fails."""
    assert ranks.launch(1, read_across_a_restart)[0].value is True


def count_sockets():
    folder = "/proc/self/fd"
    return sum(stat.S_ISSOCK(entry.stat().st_mode) for entry in os.scandir(folder))


def connect_and_lose_rank_5(full_mesh_ranks):
    before = count_sockets()
    with mock.patch.object(rendezvous, "_FULL_MESH_RANKS", full_mesh_ranks):
        world = World("cpu", 100.0)
    sockets, total = count_sockets() - before, torch.ones(1)
    dist.all_reduce(total)  # the script's own group works too
    with world.consistency_check("step"):
        pass
    if world.rank == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        for _ in range(2):
            with world.consistency_check("step"):
                pass
    except shardfx.RunError as error:
        return sockets, float(total), str(error)


def test_a_large_job_connects_only_the_peers_of_the_consistency_check_and_still_hears_of_a_death():
    outcomes = ranks.launch(8, connect_and_lose_rank_5, 4, timeout=60)
    for outcome in outcomes[:5] + outcomes[6:]:
        sockets, total, message = outcome.value
        # Two full meshes would take 14, beside 5 others. The consistency check has 5 peers.
        assert sockets < 14 and total == 8 and "No answer from rank 5" in message
