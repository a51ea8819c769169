"""How a job starts and ends: devices, sockets, communicators and CUDA graphs."""

import atexit
import os
import resource
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfx
from shardfx.runtime.transport.pending import PendingOps
from tests.cuda.calls import Calls, log_to, logged
from tests.cuda.jobs import one_rank_of, steady_step
from tests.support import ranks

FSDP = "mesh dp=*\ninput ** (dp, ...)\nfsdp dp\n"
BATCH = {"x": torch.ones(512, 8)}


def small(spec=FSDP, **options):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    return shardfx.compile(model, spec, loss=lambda model, x: model(x).mean(), example=BATCH, **options)


def place(host, gpu, options):
    """Starts as under plain `srun`, given each rank's host and perhaps the one GPU that it sees."""
    rank = dist.get_rank()
    with mock.patch.dict(os.environ), mock.patch("socket.gethostname", lambda: host[rank]):
        del os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
        torch.cuda.set_device(0)
        properties = [torch.cuda.get_device_properties(index) for index in range(3)]
        with (
            mock.patch.object(torch.cuda, "device_count", lambda: 1 if gpu else 2),
            mock.patch.object(
                torch.cuda, "get_device_properties", lambda own: properties[gpu[rank] if gpu else own.index]
            ),
        ):
            try:
                sharded = small(**options)
            except shardfx.CompileError as error:
                return str(error)
    calls = steady_step(sharded, BATCH, warm_up=0)
    return str(sharded.forward_backward(**BATCH).device), bool(calls.of("nccl"))


def test_ranks_without_torchrun_s_variables_take_their_host_s_gpus_in_turn():
    assert ranks.run(4, place, "abab", None, {}) == [(f"cuda:{index}", True) for index in (0, 0, 1, 1)]


def test_ranks_that_each_see_one_gpu_use_it():
    assert ranks.run(3, place, "aaa", [0, 1, 2], {}) == [("cuda:0", True)] * 3


def test_too_few_gpus_are_an_error_unless_the_script_says_what_to_do():
    for message in ranks.run(3, place, "aaa", None, {}):
        assert message.startswith("The host a has too few GPUs: ranks 0, 2 would share one.")
    assert ranks.run(3, place, "aaa", None, {"device": "cpu"}) == [("cpu", False)] * 3
    assert ranks.run(3, place, "aaa", None, {"device": "cuda"}) == [(f"cuda:{i}", False) for i in (0, 1, 0)]


def test_one_rank_of_512_starts_under_the_usual_limit_of_open_files():
    """Its Gloo groups are real, and would wait for the absent ranks if they connected to all."""
    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), len(os.listdir("/proc/self/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        with one_rank_of(512, rank=300, real_gloo=True):
            sharded = small(timeout=5)
            assert steady_step(sharded, BATCH).of("nccl", "all_gather")
            assert sharded._world.everyone(on_host=True) is sharded._world.control
            assert len(os.listdir("/proc/self/fd")) - before < 20
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def with_bound_device():
    device = torch.device("cuda", int(os.environ["RANK"]))
    dist.init_process_group("nccl", device_id=device)
    with logged() as calls:
        steady_step(small("mesh dp=2 tp=2\ninput ** (dp, ...)\nparam 0.weight (tp, _)\nfsdp dp"), BATCH)
    bound = dist.group.WORLD.bound_device_id == device
    dist.destroy_process_group()
    return [call.name for call in calls.of("communicator")], bound


def test_a_script_s_device_id_does_not_make_every_rank_split_for_every_group():
    # One communicator for dp, one for tp and one for all ranks.
    assert [outcome.value for outcome in ranks.launch(4, with_bound_device)] == [(["init"] * 3, True)] * 4


def on_another_gpu():
    device = torch.device("cuda", 5 - int(os.environ["RANK"]))
    with logged() as calls:
        sharded = small(device=device)
        steady_step(sharded, BATCH, warm_up=0)
    with logged() as own_calls:
        dist.all_reduce(torch.ones(1, device=device))
    return [len(log.of("communicator", "init")) for log in (calls, own_calls)]


def test_nccl_connects_only_when_it_is_used_and_on_the_gpu_that_the_script_chose():
    """Left to itself, torch 2.16 connects each group at once, on the GPU with the number `LOCAL_RANK`."""
    outcomes = ranks.launch(2, on_another_gpu)
    assert [(outcome.traceback, outcome.value) for outcome in outcomes] == [("", [1, 1])] * 2


def step_on_an_aborted_group():
    sharded = small("mesh dp=2 tp=2\ninput ** (dp, ...)\nparam 0.weight (tp, _)\nfsdp dp")
    steady_step(sharded, BATCH, warm_up=0)
    with logged() as calls:
        sharded._world.control.breaker.disconnect()
    group = sharded._world.everyone()
    with pytest.raises(shardfx.RunError, match=r"lost contact with .* in a sum"):
        PendingOps(group, "a sum").collective(group.backend.allreduce, [torch.ones(1).cuda()], sent_bytes=0)
    return [call.name for call in calls.of("communicator")]


def test_a_failure_aborts_all_communicators_together_and_a_later_collective_says_what_it_was_for():
    outcomes = ranks.launch(4, step_on_an_aborted_group)
    assert [(outcome.traceback, outcome.value) for outcome in outcomes] == [("", ["abort together"] * 3)] * 4


KEPT = []


def end_with_graphs(folder, ending):
    if ending == "own group":
        dist.init_process_group("nccl")
    KEPT.extend([file := (folder / os.environ["RANK"]).open("w"), sharded := small(cuda_graphs=True)])
    log_to(file)
    for _ in range(3):
        sharded.forward_backward(**BATCH)
    if ending == "failure":
        with pytest.raises(ZeroDivisionError), sharded._world.abort_on_error("a step"):
            raise ZeroDivisionError
    elif ending != "exit":
        dist.destroy_process_group()
    atexit._run_exitfuncs()  # which a forked process skips


@pytest.mark.parametrize("ending", ["exit", "destroy", "own group", "failure"])
def test_cuda_graphs_are_destroyed_before_their_communicators(tmp_path, ending):
    """Otherwise NCCL waits for them, for ever."""
    outcomes = ranks.launch(2, end_with_graphs, tmp_path, ending)
    assert [(outcome.traceback, outcome.exit_code) for outcome in outcomes] == [("", 0)] * 2
    calls = Calls().read((tmp_path / "0").read_text().splitlines())
    names = [call.name for call in calls if call.kind in ("graph", "communicator")]
    end = "abort together" if ending == "failure" else "finalize"
    assert names[names.index("instantiate") :][:5] == ["instantiate", "launch", "launch", "destroy", end]


def lose_a_peer(number):
    sharded = small(timeout=4)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), number)
    sharded.forward_backward(**BATCH)


@pytest.mark.parametrize(
    ("number", "words"), [(signal.SIGKILL, "lost contact with"), (signal.SIGSTOP, "waited 4 s for")]
)
def test_this_torch_s_gloo_tells_a_dead_rank_from_a_frozen_one(number, words):
    error = ranks.launch(2, lose_a_peer, number, frozen=[1])[0].error
    assert f"Rank 0 {words} rank 1" in str(error) and "No answer from rank 1" in str(error)
