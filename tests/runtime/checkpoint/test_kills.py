"""A job is killed before each file operation in turn. The old or the new state must then load, complete."""

import contextlib
import itertools
import os
import signal
import sys
import traceback

import pytest
import torch.distributed as dist
from torch import nn

import shardfx
from shardfx.runtime.checkpoint.storage import locate
from tests.support import ranks, s3
from tests.support.models import build
from tests.support.training import ALONE

OLD, NEW = 1, 2


def compiled(model, version):
    for parameter in model.parameters():
        nn.init.constant_(parameter, version)
    return shardfx.compile(model, ALONE)


def layers(version):
    return compiled(nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2))), version)


def version_of(model):
    (version,) = {value for parameter in model.parameters() for value in parameter.flatten().tolist()}
    return version


class Save:
    def write(self, path, version):
        shardfx.save(path, layers(version), extra=version)

    def read(self, path):
        if not shardfx.has_checkpoint(path):
            return None
        sharded = layers(0)
        assert shardfx.load(path, sharded) == version_of(sharded)
        return version_of(sharded)


class BackgroundSave(Save):
    def write(self, path, version):
        shardfx.save(path, layers(version), extra=version, background=True).wait()


class Export:
    def __init__(self, old_file_bytes, new_file_bytes):
        self.file_bytes = {OLD: old_file_bytes, NEW: new_file_bytes}

    def write(self, path, version):
        shardfx.save_safetensors(path, layers(version), max_file_bytes=self.file_bytes[version])

    def read(self, path):
        shardfx.load_safetensors(path, sharded := layers(0))
        return version_of(sharded)


class ExportWithAnotherConfig(Export):
    def write(self, path, version):
        sharded = compiled(build("llama", rms_norm_eps=float(version))[0], version)
        shardfx.save_safetensors(path, sharded, max_file_bytes=self.file_bytes[version])

    def read(self, path):
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(path)
        shardfx.load_safetensors(path, sharded := compiled(build("llama")[0], 0))
        assert model.config.rms_norm_eps == version_of(model) == version_of(sharded)
        return version_of(model)


def die_before_operation(number, path):
    counter = itertools.count(1)

    def count():
        if next(counter) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    if path.startswith("s3://"):
        import s3fs

        call = s3fs.S3FileSystem._call_s3

        async def counted_call(self, method, *args, **kwargs):
            if not method.startswith(("get_", "head_", "list_")):
                count()
            return await call(self, method, *args, **kwargs)

        s3fs.S3FileSystem._call_s3 = counted_call
        s3fs.S3FileSystem.call_s3 = s3fs.core.sync_wrapper(counted_call)
        return

    def audit(event, args):
        changes = event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link")
        if (changes or (event == "open" and args[1] == "w")) and os.path.dirname(path) in str(args[0]):
            count()

    sys.addaudithook(audit)


def start_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def is_killed(kind, path, has_old, number):
    """Run the job in a child process."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, -signal.SIGKILL)
        return code != 0
    try:
        start_group()
        if has_old:
            kind.write(path, OLD)
        die_before_operation(number, path)
        kind.write(path, NEW)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def survivors(kind, root, has_old, endpoint=None):
    """Return the version that loads after each kill, and last after no kill."""
    import shardfx.checkpoints  # noqa: F401 (once, for all children)

    with s3.client_of(endpoint) if endpoint else contextlib.nullcontext():
        if endpoint:
            import s3fs  # noqa: F401
        paths = []
        for number in itertools.count(1):
            paths.append(f"{root}/{number}/saved")
            if not is_killed(kind, paths[-1], has_old, number):
                break
        start_group()
        versions = [kind.read(path) for path in paths]
        file_count = len(locate(paths[-1]).names())
        for path in paths:
            kind.write(path, NEW)
            assert kind.read(path) == NEW and len(locate(path).names()) == file_count
            assert locate(path).parent.names() == ["saved"]
    return versions


def check(kind, root, has_old, endpoint=None):
    (outcome,) = ranks.launch(1, survivors, kind, root, has_old, endpoint, timeout=280)
    assert not outcome.traceback, outcome.traceback
    assert [version for version, _ in itertools.groupby(outcome.value)] == [OLD if has_old else None, NEW]
    assert len(outcome.value) > 3


def case(name, kind, has_old=True, quick=False):
    return pytest.param(kind, has_old, id=name, marks=() if quick else pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "has_old"),
    [
        case("save", Save(), quick=True),
        case("first background save", BackgroundSave(), has_old=False),
        case("background save", BackgroundSave()),
        case("export of several files", Export(64, 64)),
        case("one file over several", Export(64, 999)),
        case("several files over one", Export(999, 64)),
        case("one file with another config", ExportWithAnotherConfig(10**6, 10**6)),
        case("several files with another config", ExportWithAnotherConfig(30_000, 30_000)),
    ],
)
def test_a_kill_at_any_operation_in_a_folder(kind, has_old, tmp_path):
    check(kind, str(tmp_path), has_old)


@pytest.mark.parametrize(
    ("kind", "has_old"),
    [
        case("first save", Save(), has_old=False),
        case("save", Save()),
        case("background save", BackgroundSave()),
        case("export of several files", Export(64, 64)),
    ],
)
@pytest.mark.weekly_except("save", "background save", "export of several files")
def test_a_kill_at_any_request_to_s3(kind, has_old, tmp_path):
    with s3.server() as endpoint:
        check(kind, f"s3://{s3.BUCKET}/{tmp_path.name}", has_old, endpoint)
