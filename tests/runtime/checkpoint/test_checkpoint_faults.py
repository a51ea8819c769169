"""A failed save loses nothing, and a bad checkpoint changes nothing."""

import contextlib
import functools
import itertools
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfx
from shardfx.runtime.checkpoint import index, storage
from shardfx.runtime.checkpoint import write as saving
from tests.support import ranks
from tests.support.models import Mlp
from tests.support.training import FSDP, Run, adamw, assert_same, disk_full_after, refusal


def die_at(owner, name, call):
    """Kill this process just before it calls the function for that time."""
    function, calls = getattr(owner, name), itertools.count(1)

    def dying(*args, **kwargs):
        if next(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    setattr(owner, name, dying)


def save_and_die(path, victim, name, call, earlier=True):
    if earlier:
        Run(FSDP, seed=1).save(path, 1)
    run = Run(FSDP, seed=2)
    if dist.get_rank() == victim:
        die_at(os if hasattr(os, name) else saving, name, call)
    run.save(path, 2)


def load_and_save_again(path):
    run = Run(FSDP, seed=3).load(path)
    assert_same(run.weights(), Run(FSDP, seed=run.extra).weights())
    run.save(path)
    return run.extra


@pytest.mark.parametrize(
    ("victim", "name", "call", "survivor"),
    [
        pytest.param(1, "_write_data", 1, 1, id="before writing"),
        pytest.param(1, "_compact", 3, 1, id="within its data"),
        pytest.param(0, "_merge", 1, 1, id="after all data"),
        pytest.param(0, "replace", 1, 1, id="before the commit"),
        pytest.param(0, "unlink", 3, 2, id="while deleting the old files"),
    ],
)
@pytest.mark.slow
def test_a_kill_during_a_save_leaves_an_intact_checkpoint(victim, name, call, survivor, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    outcomes = ranks.launch(2, save_and_die, tmp_path, victim, name, call)
    assert outcomes[victim].exit_code == -signal.SIGKILL
    assert isinstance(outcomes[1 - victim].error, shardfx.RunError)
    assert f"rank {victim}" in str(outcomes[1 - victim].error).lower()
    assert ranks.run(2, load_and_save_again, tmp_path) == [survivor] * 2
    assert sorted(file.suffix for file in tmp_path.iterdir()) == ["", ".distcp", ".distcp", ".txt"]


def save(path):
    Run(FSDP).train(1).save(path)


def test_a_kill_during_the_first_save_leaves_no_folder_to_resume_from(tmp_path):
    outcomes = ranks.launch(2, save_and_die, tmp_path / "first", 0, "replace", 3, earlier=False)
    assert outcomes[0].exit_code == -signal.SIGKILL and not (tmp_path / "first").exists()
    ranks.run(2, save, tmp_path / "first")
    assert [file.name for file in tmp_path.iterdir()] == ["first"]
    assert len(list((tmp_path / "first").iterdir())) == 3


def save_on_a_full_disk(path, victim, in_index):
    Run(FSDP, seed=1).save(path, 1)
    before, run = sorted(path.iterdir()), Run(FSDP, seed=2)
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == victim and in_index:
            encode = index.encode
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            patch.setattr(index, "encode", lambda it: stack.enter_context(disk_full_after(100)) or encode(it))
        elif dist.get_rank() == victim:
            stack.enter_context(disk_full_after(3000))
        message = refusal(run.save, path, 2)
    dist.barrier()
    assert sorted(path.iterdir()) == before
    return message, load_and_save_again(path)


@pytest.mark.parametrize(("victim", "in_index"), [(1, False), (0, True)])
def test_a_full_disk_fails_on_every_rank_and_leaves_the_last_checkpoint(victim, in_index, tmp_path):
    for message, survivor in ranks.run(2, save_on_a_full_disk, tmp_path, victim, in_index):
        assert "File too large" in message and "not damaged" in message and survivor == 1


def bad_saves(folder):
    run, rank = Run(FSDP).train(1), dist.get_rank()
    with shardfx.empty_weights():
        empty = nn.Linear(2, 2)
    messages = {
        "would save different things": refusal(run.save, folder / str(rank)),
        "extra['when'][0] is a object": refusal(run.save, folder / "new", {"when": [object()]}),
        "file is a file": refusal(run.save, folder / "file"),
        "no values yet": refusal(shardfx.save, folder / "new", shardfx.compile(empty, FSDP)),
        "what shardfx.compile returned": refusal(shardfx.save, folder / "new", run.model),
        "Protocol not known: nowhere": refusal(run.save, "nowhere://bucket/run"),
        "has lost a slash": refusal(run.save, Path("s3://bucket/run")),
        "not one of this model's": refusal(shardfx.save, folder / "new", run.sharded, Run(FSDP).optimizer),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "LOOKUP_CACHE_SECONDS", 0.1)
        if rank == 1:  # on a host with a disk of its own
            patch.setattr(storage.LocalPath, "size", lambda self: None)
        messages["all hosts share"] = refusal(run.save, folder / "new")
    run.optimizer.state[run.model.head.weight]["step"] += rank
    return messages | {"disagree on optimizer.state.head.weight.step": refusal(run.save, folder / "new")}


def test_a_save_that_could_not_be_loaded_is_refused_on_every_rank(tmp_path):
    (tmp_path / "file").write_text("mine")
    for messages in ranks.run(2, bad_saves, tmp_path):
        for expected, message in messages.items():
            assert expected in message
    assert (tmp_path / "file").read_text() == "mine" and not (tmp_path / "new").exists()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved")
    ranks.run(2, save, path)
    return path


def refused_loads(paths, **options):
    run = Run(FSDP, seed=1, **options)
    before, messages = run.weights(), [refusal(run.load, path) for path in paths]
    assert_same(run.weights(), before)
    assert not (run.optimizer and run.optimizer.state) and run.sharded._steps.seed == 1
    return messages


def no_optimizer(parameters):
    return None


def flip(file, share):
    data = bytearray(file.read_bytes())
    data[int(share * (len(data) - 1))] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("optimizer", [adamw, no_optimizer])
def test_a_damaged_checkpoint_is_refused_before_anything_changes(saved, optimizer, tmp_path):
    damages = [(functools.partial(flip, share=share), "corrupted") for share in (0, 0.2, 0.8, 1)]
    damages.append((lambda file: os.truncate(file, file.stat().st_size - 1), "truncated"))
    damages.append((os.unlink, "no .metadata|No such file"))
    expected = {}
    for (damage, fault), file in itertools.product(damages, saved.iterdir()):
        copy = shutil.copytree(saved, tmp_path / str(len(expected)))
        damage(copy / file.name)
        expected[copy] = (file.name, fault)
    for messages in ranks.run(3, refused_loads, list(expected), optimizer=optimizer):
        for message, (name, fault) in zip(messages, expected.values(), strict=True):
            assert name in message and re.search(fault, message)


def without_the_first(parameters):
    return torch.optim.AdamW(list(parameters)[1:])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"depth": 3}, "layers.2.up.weight is not in the checkpoint"),
        ({"depth": 1}, "layers.1.up.weight is not in the model"),
        ({"hidden": 19}, "layers.0.up.weight was saved with shape [18, 10], and now has [19, 10]"),
        ({"optimizer": torch.optim.SGD}, "the optimizer was AdamW, and is now SGD"),
        ({"optimizer": without_the_first}, "embed.weight was in the optimizer's group 0, and is now outside"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused(saved, options, expected):
    assert all(expected in message for [message] in ranks.run(2, refused_loads, [saved], **options))


def other_bad_loads(saved, folder):
    run, tied = Run(FSDP), Mlp()
    tied.head.weight = tied.embed.weight
    shardfx.save(folder / "bare", run.sharded)
    run.save(folder / "other")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "VERSION", 2)
        run.save(folder / "future")
    return {
        "does not exist": refusal(run.load, folder / "absent"),
        "saved without an optimizer": refusal(run.load, folder / "bare"),
        "format version 2": refusal(run.load, folder / "future"),
        "would load different things": refusal(run.load, folder / "other" if dist.get_rank() else saved),
        "head.weight is tied to embed.weight": refusal(shardfx.load, saved, shardfx.compile(tied, FSDP)),
    }


def test_other_mistakes_in_loading_are_named(saved, tmp_path):
    for messages in ranks.run(2, other_bad_loads, saved, tmp_path):
        for expected, message in messages.items():
            assert expected in message
