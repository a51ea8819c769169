"""Saves beside other jobs, other tools and slow disks, and of values that could not come back."""

import dataclasses
import os
import shutil
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import shardfx
from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.checkpoint import load as loading
from shardfx.runtime.checkpoint import storage
from shardfx.runtime.checkpoint import write as saving
from shardfx.runtime.checkpoint.draft import Draft
from shardfx.runtime.checkpoint.storage import locate
from tests.support import ranks
from tests.support.training import ALONE, FSDP, Run, assert_same, refusal

DDP = "mesh dp=*\ninput ** (dp, ...)"


def before(patch, owner, name, action, call=1):
    """Run `action` just before the function is called for that time."""
    function, calls = getattr(owner, name), []

    def preceded(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            action()
        return function(*args, **kwargs)

    patch.setattr(owner, name, preceded)


def interleaved(folder):
    """At each point of a save another one runs, to its end or only through its beginning."""
    runs = [Run(ALONE, seed=seed) for seed in range(3)]
    points = [(saving, "_write_data"), (saving, "_merge"), (storage.LocalPath, "move_to")]
    for number, (owner, name) in enumerate(points):
        for earlier, finishes in ((False, True), (True, True), (True, False)):
            path = folder / f"{number}-{earlier}-{finishes}"
            if earlier:
                runs[0].save(path, 0)
            with pytest.MonkeyPatch.context() as patch:
                other = (
                    (lambda at=path: runs[2].save(at, 2))
                    if finishes
                    else lambda at=path: Draft.begin(locate(at))
                )
                before(patch, owner, name, other)
                assert "other job" in refusal(runs[1].save, path, 1)
            loaded = Run(ALONE, seed=9).load(path)
            assert loaded.extra == (2 if finishes else 0)
            assert_same(loaded.weights(), runs[loaded.extra].weights())
            assert len(list(runs[1].save(path) and path.iterdir())) == 2


def test_of_two_jobs_that_save_to_one_path_the_later_wins(tmp_path):
    ranks.run(1, interleaved, tmp_path)


def begun_as_another_commits(path):
    run, drafts = Run(ALONE).save(path, 0), []
    with pytest.MonkeyPatch.context() as patch:
        replace = os.replace

        def then_another_begins(*args):
            replace(*args)
            drafts.append(Draft.begin(locate(path)))
            drafts[0].file(0, "distcp").write(b"under way")

        patch.setattr(os, "replace", then_another_begins)
        run.save(path, 1)
    assert drafts[0].file(0, "distcp").is_file() and run.load(path).extra == 1
    with pytest.MonkeyPatch.context() as patch:
        before(patch, loading, "_read_optimizer", lambda: run.save(path, 2))
        return refusal(run.load, path)


def test_a_save_spares_the_files_of_a_later_one_and_a_load_notices_one(tmp_path):
    assert "Another job saved to" in ranks.run(1, begun_as_another_commits, tmp_path)[0]


def beside_torch(folder):
    run = Run(FSDP).save(folder / "was ours")
    for path in (folder / "theirs", folder / "was ours"):
        dcp.save({"theirs": torch.ones(3)}, checkpoint_id=path)
        files = {file: file.read_bytes() for file in path.iterdir()}
        assert "shardfx did not write" in refusal(run.save, path)
        assert "not written by shardfx.save" in refusal(run.load, path)
        assert shardfx.has_checkpoint(path) and files == {file: file.read_bytes() for file in path.iterdir()}
    run.save(folder / "damaged")
    os.truncate(folder / "damaged" / ".metadata", 0)
    return run.save(folder / "damaged", "again").load(folder / "damaged").extra


def test_another_tools_checkpoint_is_kept_and_a_damaged_one_of_ours_is_replaced(tmp_path):
    assert ranks.run(2, beside_torch, tmp_path) == ["again"] * 2


def drifted(folder):
    rank, messages = dist.get_rank(), {}
    targets = {
        "model.head.weight": lambda run: run.model.head.weight,
        "model.count": lambda run: run.model.count,
        "optimizer.state.head.bias.exp_avg": lambda run: run.optimizer.state[run.model.head.bias]["exp_avg"],
    }
    for name, target in targets.items():
        run = Run(DDP)
        run.model.register_buffer("count", torch.zeros(2))
        tensor = target(run.train(1).save(folder / name, "good"))
        local = (tensor if name == "model.count" else local_shard(tensor)).detach().view(-1)
        first = local.clone()
        if rank:
            local[-1] = local[-1].nextafter(torch.tensor(9.0))
        messages[name] = refusal(run.save, folder / name, "bad")
        shardfx.save(folder / "forced", run.sharded, run.optimizer, check_copies=False)
        again = target(run.load(folder / "forced"))
        assert torch.equal((again if name == "model.count" else local_shard(again)).view(-1), first)
        assert run.load(folder / name).extra == "good"
    return messages


def test_copies_that_differ_in_one_bit_are_refused_or_on_request_taken_from_the_lowest_rank(tmp_path):
    for name, message in ranks.run(2, drifted, tmp_path)[1].items():
        assert f"disagree on {name}: the copies on ranks 0 and 1" in message


class Tagged(torch.Tensor):
    pass


def unloadable(path):
    run, tagged = Run(FSDP).train(1).save(path, "good"), torch.ones(2).as_subclass(Tagged)
    messages = {
        "extra['best'] is a Tagged": refusal(run.save, path, {"best": tagged}),
        "extra[0] is a meta tensor": refusal(run.save, path, [torch.ones(2, device="meta")]),
        "would not load again": refusal(run.save, path, 2**3000),
    }
    run.optimizer.state[run.model.head.bias]["scale"] = tagged
    messages["'scale' for head.bias is a Tagged"] = refusal(run.save, path)
    assert run.load(path).extra == "good"
    run.model.register_buffer("tagged", tagged.clone())
    run.save(path, nn.Parameter(torch.ones(1))).model.tagged.zero_()
    assert run.load(path).model.tagged.tolist() == [1, 1] and run.extra == 1
    return messages


def test_what_could_not_be_loaded_is_refused_and_the_last_checkpoint_stays(tmp_path):
    for expected, message in ranks.run(2, unloadable, tmp_path)[1].items():
        assert expected in message


def resume_from(path, copy):
    run = Run(ALONE)
    assert not shardfx.has_checkpoint(path / "absent") and not shardfx.has_checkpoint(path)
    assert "has_checkpoint" in refusal(run.load, path)
    Draft.begin(locate(path)).file(0, "distcp").write(b"of a killed save")
    assert not shardfx.has_checkpoint(path)
    assert run.save(path) and shardfx.has_checkpoint(path)
    shutil.copytree(path, copy, ignore=shutil.ignore_patterns(".*"))
    assert shardfx.has_checkpoint(copy)
    return refusal(run.load, copy)


def test_a_folder_made_beforehand_is_no_checkpoint_but_a_copy_without_its_index_is(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "slurm.out").touch()
    assert "`cp *` skips" in ranks.run(1, resume_from, tmp_path / "run", tmp_path / "copy")[0]


def on_a_slow_disk(path):
    run = Run(FSDP).save(path, "first")
    world = run.sharded._steps.shards.world
    # Only now, so that a busy machine may take its time to compile.
    world.timeout, world.control = 2.0, dataclasses.replace(world.control, timeout=2.0)
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            before(patch, os, "fsync", lambda: time.sleep(3.5))
        message = refusal(run.save, path, "stalled")
    dist.barrier()
    assert run.load(path).extra == "first"
    with pytest.MonkeyPatch.context() as patch:
        for call in range(1, 8) if dist.get_rank() == 1 else ():
            before(patch, saving, "_compact", lambda: time.sleep(0.5), call)
        run.save(path, "slow")
    return message, run.load(path).extra


@pytest.mark.slow
def test_a_slow_disk_is_waited_for_and_one_that_stalls_is_named(tmp_path):
    for message, extra in ranks.run(2, on_a_slow_disk, tmp_path):
        assert "disk is too slow: in save, rank 1 waited" in message and extra == "slow"
