"""A background save holds the state of the moment of the call, and its failure cannot go unnoticed."""

import os
import threading

import pytest
import torch
import torch.distributed as dist

import shardfx
from shardfx.runtime.checkpoint import background, write
from tests.support import ranks
from tests.support.training import FSDP, PIPELINE, Run, assert_same, refusal


def hold_writers(patch):
    """Stop the writer threads before their first byte, until the returned event is set."""
    release, write_data = threading.Event(), write._write_data
    patch.setattr(write, "_write_data", lambda *args: release.wait(60) and write_data(*args))
    return release


def fail_on_rank_1(patch):
    def full_disk(*args):
        raise OSError(28, "No space left on device")

    if dist.get_rank() == 1:
        patch.setattr(write, "_compact", full_disk)


def train_while_saving(path, spec):
    run, committed = Run(spec).train(1), []
    expected, losses = run.weights(), torch.ones(2)
    average = [parameter.detach().clone() for parameter in run.sharded.parameters()]
    extra = {"steps": [1], "losses": losses, "average": average}
    with pytest.MonkeyPatch.context() as patch:
        release = hold_writers(patch)
        saving = shardfx.save(path, run.sharded, run.optimizer, extra, background=True)
        saving.when_committed(lambda: committed.append(shardfx.has_checkpoint(path)))
        extra["steps"].append(2)
        torch._foreach_zero_([losses, *average])
        later = run.train(2).weights()
        assert not saving.done() and not committed and not path.exists()
        dist.barrier()
        if dist.get_rank() == 0:  # as a script does that saves its tokenizer there
            path.mkdir()
            (path / "tokenizer.json").touch()
        dist.barrier()
        release.set()
        if dist.get_rank() == 1:
            saving.wait()
        resumed = Run(spec, seed=1).load(path)
    assert committed == [True] and (path / "tokenizer.json").exists()
    assert_same(resumed.weights(), expected)
    assert resumed.extra["steps"] == [1] and resumed.extra["losses"].tolist() == [1, 1]
    assert_same(
        dict(zip(expected, (tensor.full_tensor() for tensor in resumed.extra["average"]), strict=True)),
        expected,
    )
    assert_same(resumed.train(2).weights(), later)


@pytest.mark.parametrize("spec", [FSDP, PIPELINE], ids=["fsdp", "pipeline"])
def test_training_goes_on_and_the_checkpoint_has_the_state_of_the_call(spec, tmp_path):
    ranks.run(2, train_while_saving, tmp_path / "saved", spec)
    assert os.listdir(tmp_path) == ["saved"]


def save_twice(path):
    run, addresses = Run(FSDP).train(1), []
    store = dist.group.WORLD.get_group_store()
    for step in range(2):
        with torch.inference_mode(step == 0):
            shardfx.save(path, run.sharded, run.optimizer, step, background=True).wait()
        addresses.append([buffer.data_ptr() for buffer in background._BUFFERS[run.sharded._world].values()])
    dist.barrier()
    return addresses, run.load(path).extra, [key for key in store.list_keys() if "shardfx/save" in key]


def test_host_buffers_are_reused_and_no_keys_stay_in_the_store(tmp_path):
    (first, second), extra, keys = ranks.run(2, save_twice, tmp_path)[0]
    assert first and first == second and extra == 1 and not keys


def adding_a_callback_while_one_runs(path):
    saving, called = shardfx.save(path, Run(FSDP).sharded, background=True), []
    started, release = threading.Event(), threading.Event()

    def export():
        started.set()
        if threading.current_thread() is not threading.main_thread():
            release.wait(60)
        called.append("export")

    saving.when_committed(export)
    started.wait(60)
    saving.when_committed(lambda: called.append("delete the older one"))
    release.set()
    saving.wait()
    return called


def test_callbacks_run_in_the_order_in_which_they_were_added(tmp_path):
    assert (
        ranks.run(2, adding_a_callback_while_one_runs, tmp_path) == [["export", "delete the older one"]] * 2
    )


def failing(path):
    run, messages, deleted = Run(FSDP).save(path, "good"), [], []
    for notice in (lambda saving: saving.wait(), lambda _: run.save(path, "next"), lambda _: run.load(path)):
        with pytest.MonkeyPatch.context() as patch:
            fail_on_rank_1(patch)
            saving = shardfx.save(path, run.sharded, extra="bad", background=True)
            saving.when_committed(lambda: deleted.append("an older checkpoint"))
            messages.append(refusal(notice, saving))
        assert run.load(path).extra == "good" and len(os.listdir(path)) == 3 and not deleted
    return messages


def test_a_failure_on_one_rank_raises_on_all_at_wait_or_at_the_next_call(tmp_path):
    for messages in ranks.run(2, failing, tmp_path):
        assert all("background save to" in text and "No space left on device" in text for text in messages)


def save_and_exit(path, fails):
    run, patch = Run(FSDP, seed=2), pytest.MonkeyPatch()
    if fails:
        fail_on_rank_1(patch)
    timer = threading.Timer(0.5, hold_writers(patch).set)
    timer.daemon = True
    shardfx.save(path, run.sharded, run.optimizer, "last", background=True)
    dist.barrier()
    dist.destroy_process_group()
    timer.start()


def load(path):
    assert_same((run := Run(FSDP).load(path)).weights(), Run(FSDP, seed=2).weights())
    return run.extra


@pytest.mark.parametrize("fails", [False, True])
def test_exit_waits_for_the_save_and_reports_a_failure_in_the_exit_code(fails, tmp_path):
    outcomes = ranks.launch(2, save_and_exit, tmp_path, fails, agent_store=False)
    assert [(outcome.traceback, outcome.exit_code) for outcome in outcomes] == [("", int(fails))] * 2
    assert shardfx.has_checkpoint(tmp_path) != fails
    assert fails or ranks.run(2, load, tmp_path) == ["last"] * 2


def stalled(path):
    run = Run(FSDP).save(path, "good")
    run.sharded._world.timeout = 1.0
    with pytest.MonkeyPatch.context() as patch:
        release = hold_writers(patch)
        if dist.get_rank() == 0:
            release.set()
        patch.setattr(background, "_FAREWELL_SECONDS", 0.1)
        message = refusal(shardfx.save(path, run.sharded, extra="bad", background=True).wait)
        dist.barrier()
        release.set()
    run.sharded._world.timeout = 60.0
    return message, run.load(path).extra


@pytest.mark.slow
def test_a_rank_whose_storage_hangs_is_named_on_all_ranks(tmp_path):
    for message, extra in ranks.run(2, stalled, tmp_path):
        assert "No more progress from rank 1" in message and extra == "good"
