"""Object stores, network file systems and mounted buckets."""

import builtins
import errno
import os

import pytest
import torch.distributed as dist

import shardfx
from shardfx.runtime.checkpoint import storage, write
from shardfx.runtime.checkpoint.draft import Draft
from tests.support import ranks, s3
from tests.support.training import FSDP, PIPELINE, Run, assert_same, refusal


def round_trips(path):
    """Save, save over that, and export twice. Each must load under another spec."""
    assert not shardfx.has_checkpoint(f"{path}/run")
    run, other = Run(FSDP).train(1).save(f"{path}/run", 1), Run(PIPELINE, seed=1)
    shardfx.save(f"{path}/run", run.train(1).sharded, run.optimizer, 2, background=True)
    assert shardfx.has_checkpoint(f"{path}/run") and other.load(f"{path}/run").extra == 2
    assert_same(other.weights(), run.weights())
    for _ in range(2):
        shardfx.save_safetensors(f"{path}/export", run.train(1).sharded, max_file_bytes=3000)
    shardfx.load_safetensors(f"{path}/export", other.sharded)
    assert_same(other.weights(), run.weights())
    assert len(storage.locate(f"{path}/run").names()) == 3
    assert sorted(storage.locate(path).names()) == ["export", "run"]
    return run


def on_s3(endpoint):
    with s3.client_of(endpoint):
        run, path = round_trips(f"s3://{s3.BUCKET}/a [b]"), f"s3://{s3.BUCKET}/a [b]/run"
        assert "Cannot save to s3://mistyped/run" in refusal(run.save, "s3://mistyped/run")
        assert "does not exist" in refusal(run.load, f"s3://{s3.BUCKET}/absent")
        with pytest.MonkeyPatch.context() as patch:
            merge = write._merge

            def merge_as_another_job_begins(listings):
                merged = merge(listings)
                Draft.begin(storage.locate(path))
                return merged

            patch.setattr(write, "_merge", merge_as_another_job_begins)
            assert "Another job began to save" in refusal(run.save, path, 3)
        assert run.load(path).extra == 2


@pytest.mark.slow
def test_s3_has_the_guarantees_of_a_folder():
    with s3.server() as endpoint:
        ranks.run(2, on_s3, endpoint)


def on_a_mounted_bucket(path, renames_files):
    def unsupported(*args):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def open_without_edits(file, mode="r", *args, real=open, **kwargs):
        assert not str(file).startswith(str(path)) or mode in ("rb", "wb")
        return real(file, mode, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        replace = os.replace
        patch.setattr(
            os,
            "replace",
            lambda *args: (replace if renames_files and os.path.isfile(args[0]) else unsupported)(*args),
        )
        patch.setattr(os, "link", unsupported)
        patch.setattr(builtins, "open", open_without_edits)
        round_trips(str(path))


@pytest.mark.parametrize("renames_files", [True, False], ids=["gcsfuse", "mountpoint"])
def test_a_file_system_without_links_or_renaming(renames_files, tmp_path):
    ranks.run(2, on_a_mounted_bucket, tmp_path, renames_files)


def with_a_lookup_cache(path):
    """Rank 1 remembers the names that it did not find until it lists their folder, as NFS clients do."""
    missing, listdir = set(), os.listdir

    def cached(operation):
        def call(name, *args, **kwargs):
            if not str(name).startswith(str(path)):
                return operation(name, *args, **kwargs)
            if any(str(name).startswith(known) for known in missing):
                raise FileNotFoundError(errno.ENOENT, "cached", name)
            try:
                return operation(name, *args, **kwargs)
            except FileNotFoundError:
                missing.add(str(name))
                raise

        return call

    def refreshing_listdir(folder):
        names = listdir(folder)
        missing.difference_update(os.path.join(folder, name) for name in names)
        return names

    run = Run(FSDP)
    with pytest.MonkeyPatch.context() as patch:
        if dist.get_rank() == 1:
            patch.setattr(os, "listdir", cached(refreshing_listdir))
            patch.setattr(os, "stat", cached(os.stat))
            patch.setattr(builtins, "open", cached(open))
        assert not shardfx.has_checkpoint(path / "run")
        run.save(path / "run", 1).save(path / "run", 2)
        return shardfx.has_checkpoint(path / "run"), run.load(path / "run").extra


def test_a_host_that_has_cached_the_folders_absence_still_saves_and_loads(tmp_path):
    assert ranks.run(2, with_a_lookup_cache, tmp_path) == [(True, 2)] * 2


def under_home(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        run = Run(FSDP).save("~/run", 1)
        shardfx.save_safetensors("~/export", run.sharded)
        shardfx.load_safetensors("~/export", run.sharded)
    return run.load(f"file://{home}/run").extra


def test_a_tilde_is_the_home_folder_and_macos_companion_files_are_ignored(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "._shardfx-0123456789ab-0.distcp").touch()
    assert not shardfx.has_checkpoint(tmp_path / "run")
    assert ranks.run(1, under_home, tmp_path) == [1] and sorted(os.listdir(tmp_path)) == ["export", "run"]
