"""Faults injected on real processes. Each must end in an error that names its cause, on every living rank."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfx
from shardfx.runtime.execute.channel import Channel
from tests.support import parity, ranks
from tests.support.models import build

FSDP = "mesh dp=*\ninput ** (dp, ...)\nfsdp dp\n"
PIPELINE = "mesh pp=*\nmicrobatches 2\npipeline pp"


def mean(model, x):
    return model(x).mean()


def small(spec=FSDP, width=3, **options):
    return shardfx.compile(nn.Sequential(nn.Linear(4, width)), spec, **{"loss": mean, **options})


def disagree():
    """Rank 1 differs from the others in one way after another."""
    odd, x, messages = dist.get_rank() == 1, torch.ones(6, 4), {}
    sharded, twin = small(), small()
    sharded.forward_backward(x)
    constant, large = torch.full((3,), float(odd)), torch.zeros(30000, 4)
    large[1, 1] = odd

    def failing(model, x):
        return mean(model, x) + 1 / (1 - odd)

    def with_slopes(*slopes):
        model = nn.Sequential(nn.Linear(4, 3), nn.LeakyReLU())
        model.rank = dist.get_rank()  # differs, but does not reach the graph
        scaled = shardfx.compile(model, FSDP, loss=mean)
        for slope in slopes:
            model[1].negative_slope = slope
            scaled.forward_backward(x)

    faults = {
        "attribute": lambda: with_slopes(0.5, 0.25, 0.25 if odd else 0.5),
        "model": lambda: small(width=3 + odd),
        "spec": lambda: small(FSDP + "bucket off" * odd),
        "bad spec": lambda: small(FSDP + "buckets" * odd),
        "option": lambda: small(local_inputs=odd),
        "code": lambda: small(loss=lambda model, x: mean(model, x) * (2 + odd), example=(x,)),
        "constant": lambda: small(loss=lambda model, x: (model(x) * constant).mean(), example=(x,)),
        "compiling": lambda: small(loss=failing).forward_backward(x),
        "call": lambda: sharded.full_state_dict() if odd else sharded.forward_backward(x),
        "other model": lambda: (twin if odd else sharded).forward_backward(x),
        "shape": lambda: sharded.forward_backward(x[: 6 - odd]),
        "data": lambda: sharded.forward_backward(x + odd),
        "one element": lambda: sharded.forward_backward(large),
        "mode": lambda: twin.train(not odd).evaluate(x),
        "clip": lambda: sharded.clip_grad_norm_(1.0 + odd),
    }
    for name, fault in faults.items():
        with pytest.raises(Exception) as raised:
            fault()
        messages[name] = f"{raised.typename}: {raised.value}"
    # They are still in step.
    sharded.forward_backward(x)
    return messages


@pytest.fixture(scope="module")
def disagreements():
    return ranks.run(3, disagree)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("model", "parameter 0.weight: float32[3, 4] on ranks 0, 2; float32[4, 4] on rank 1"),
        ("spec", "absent on ranks 0, 2; `bucket off` on rank 1"),
        ("option", "local_inputs: False on ranks 0, 2; True on rank 1"),
        ("code", "compiled different plans"),
        ("attribute", "1.negative_slope: 0.5 on ranks 0, 2; 0.25 on rank 1"),
        ("constant", "Register it as a buffer"),
        ("call", "forward_backward on ranks 0, 2; full_state_dict(rank=None) on rank 1"),
        ("other model", "called different sharded models"),
        ("shape", "input x: float32[6, 4] on ranks 0, 2; float32[5, 4] on rank 1"),
        ("data", "local_inputs=True"),
        ("one element", "passed different data"),
        ("mode", "training: True on ranks 0, 2; False on rank 1"),
        ("clip", "max_norm: 1.0 on ranks 0, 2; 2.0 on rank 1"),
    ],
)
def test_ranks_that_disagree_all_say_what_differs(disagreements, fault, expected):
    for messages in disagreements:
        assert messages[fault].startswith("RunError: ") and expected in messages[fault]


@pytest.mark.parametrize(("fault", "cause"), [("bad spec", "SpecError"), ("compiling", "division by zero")])
def test_the_others_report_one_rank_s_exception_while_compiling(disagreements, fault, cause):
    assert not disagreements[1][fault].startswith("RunError")
    for rank in (0, 2):
        assert disagreements[rank][fault].startswith("RunError: Rank 1 failed in compil")
        assert cause in disagreements[rank][fault]


def signal_self(spec, victim, number, moment, transport="", timeout=60.0):
    """`victim` sends itself a signal in its second step, before that exchange or else before the step."""
    model, example, _ = build("mlp", depth=3)
    start, countdown = Channel.start, None

    def faulty(channel, *operands):
        if countdown and next(countdown) == 0:
            os.kill(os.getpid(), number)
        return start(channel, *operands)

    with mock.patch.object(Channel, "start", faulty):
        sharded = parity.compile_over(transport, model, spec, example=example, timeout=timeout)
        sharded.forward_backward(**example)
        if dist.get_rank() == victim and moment is None:
            os.kill(os.getpid(), number)
        elif dist.get_rank() == victim:
            countdown = itertools.count(moment, -1)
        sharded.forward_backward(**example)


def errors(outcomes, victim):
    living = outcomes[:victim] + outcomes[victim + 1 :]
    for outcome in living:
        assert type(outcome.error) is shardfx.RunError, outcome.traceback
        assert outcome.exit_code == 0
    return [str(outcome.error) for outcome in living]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "moment", "transport", "activity"),
    [
        (FSDP, 2, "", "all_gather over dp of layers."),
        (FSDP, 2, "native", "all_gather over dp of layers."),
        (FSDP, None, "", "ahead of all_gather over dp of"),
        (PIPELINE, 1, "", " over pp, for "),
    ],
    ids=["fsdp", "native", "between-steps", "pipeline"],
)
def test_a_killed_rank_is_named_by_all_without_waiting_for_the_timeout(spec, moment, transport, activity):
    outcomes = ranks.launch(4, signal_self, spec, 2, signal.SIGKILL, moment, transport, timeout=50)
    for message in errors(outcomes, victim=2):
        assert "No answer from rank 2" in message and activity in message


def freeze(victim, transport):
    return signal_self(FSDP, victim, signal.SIGSTOP, 2, transport, timeout=5.0)


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["", "native"])
def test_a_frozen_rank_is_named_by_all_after_the_timeout(transport):
    messages = errors(ranks.launch(3, freeze, 1, transport, frozen=[1], timeout=60), victim=1)
    assert any("waited 5 s for" in message for message in messages)
    for message in messages:
        assert "No answer from rank 1" in message and "all_gather over dp of layers." in message


def test_the_death_of_the_rank_that_serves_the_store_is_reported_too():
    outcomes = ranks.launch(2, signal_self, FSDP, 0, signal.SIGKILL, 2, agent_store=False, timeout=50)
    (message,) = errors(outcomes, victim=0)
    assert "lost contact with rank 0 in all_gather over dp" in message and "store does not answer" in message


def bad_token():
    model, example, _ = build("mlp")
    sharded = shardfx.compile(model, FSDP)
    example["input_ids"][-1, 0] = 1000
    caught = []
    for _ in range(2):
        with pytest.raises((IndexError, shardfx.RunError)) as raised:
            sharded.forward_backward(**example)
        caught.append(raised.value)
    return caught


def test_an_exception_inside_one_rank_s_step_reaches_the_others_and_stops_later_calls():
    outcomes = ranks.launch(3, bad_token, timeout=50)
    assert [outcome.traceback for outcome in outcomes] == [""] * 3
    assert type(outcomes[2].value[0]) is IndexError
    for first, _ in (outcome.value for outcome in outcomes[:2]):
        assert "on rank 2, which in forward_backward raised IndexError" in str(first)
        assert "embedding in embed" in str(first)
    assert all("after an earlier failure" in str(outcome.value[1]) for outcome in outcomes)


def absent(with_own_group):
    if with_own_group:
        dist.init_process_group("gloo")
    if os.environ["RANK"] != "2":
        small(timeout=2.0)


@pytest.mark.slow
@pytest.mark.parametrize("with_own_group", [False, True])
def test_a_rank_that_never_calls_compile_is_named(with_own_group):
    for message in errors(ranks.launch(3, absent, with_own_group, timeout=50), victim=2):
        assert "No answer from rank 2" in message


def interrupt_while_waiting():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sharded, x = small(), torch.ones(6, 4)
    sharded.forward_backward(x)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSTOP)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    sharded.forward_backward(x)
    time.sleep(60)


def test_ctrl_c_ends_ranks_that_wait_for_a_frozen_one():
    outcomes = ranks.launch(2, interrupt_while_waiting, frozen=[1], timeout=50)
    assert type(outcomes[0].error) is KeyboardInterrupt and outcomes[0].exit_code == 0


SCRIPT = """
import os
import torch
import shardfx

spec = "mesh dp=2\\ninput x (dp, _)\\nfsdp dp"
sharded = shardfx.compile(torch.nn.Linear(4, 4), spec, loss=lambda model, x: model(x).sum(), timeout=60)
for step in range(10**9):
    sharded.forward_backward(torch.ones(4, 4))
    if step == 1 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and os.environ["RANK"] == "1":
        os._exit(1)
    if step == 2:
        os.write(1, b"%d\\n" % os.getpid())
"""


@pytest.mark.slow
def test_torchrun_restarts_a_failed_job_and_ctrl_c_ends_all_its_ranks(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", str(script)]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        ) as agent,
    ):
        try:
            workers = [int(agent.stdout.readline()) for _ in range(2)]
            agent.send_signal(signal.SIGINT)
            # After 30 s torchrun would kill the ranks itself.
            agent.wait(timeout=25)
        finally:
            agent.terminate()
    assert not any(os.path.exists(f"/proc/{pid}") for pid in workers)
    text = (tmp_path / "log").read_text()
    assert text.count("KeyboardInterrupt") >= 2 and "terminate called" not in text


def dump_below_a_file(folder):
    with pytest.raises(shardfx.CompileError, match="Pass a folder that can be written"):
        shardfx.compile(
            torch.nn.Linear(2, 1),
            "mesh dp=1",
            example=(torch.ones(2),),
            loss=lambda model, x: model(x).sum(),
            dump=folder,
        )


def test_a_dump_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    ranks.run(1, dump_below_a_file, tmp_path / "file" / "dump")
