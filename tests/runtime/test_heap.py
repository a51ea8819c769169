"""A step on the CPU gets the memory of the step before, and not new pages from the kernel."""

import platform
import resource
import statistics
from unittest import mock

import pytest

import shardfx
from shardfx.runtime import heap
from tests.support import ranks
from tests.support.models import build

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is tuned")


def new_pages_of_a_step():
    model, example, _ = build("mlp", batch=64, seq=64, width=16, hidden=256, depth=8)
    sharded, counts = shardfx.compile(model, "mesh dp=1", device="cpu"), []
    for _ in range(9):
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        sharded.forward_backward(**example)
        model.zero_grad()
        counts.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    return statistics.median(counts[2:]) * resource.getpagesize() / sharded.plan.peak_bytes()


def test_steps_reuse_their_memory():
    (outcome,) = ranks.launch(1, new_pages_of_a_step)
    assert outcome.value < 0.01, outcome


def test_a_user_s_own_settings_for_malloc_are_left_alone(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "0")
    with mock.patch.object(heap.ctypes, "CDLL") as library:
        heap.keep_freed_memory.__wrapped__()
    assert not library.called
