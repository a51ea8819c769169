"""A step on the CPU gets the memory of the step before, and not new pages from the kernel."""

import ctypes
import itertools
import platform
import resource
import statistics
from unittest import mock

import pytest

import shardfx
from shardfx.runtime.execute import heap
from tests.support import ranks
from tests.support.models import build

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's malloc is tuned")


def new_pages_of_each_step():
    """As a share of the step's memory."""
    # Whether malloc gives memory back depends on all that the process did before. With this it always does.
    ctypes.CDLL(None).mallopt(heap._M_MMAP_THRESHOLD, 128 * 1024)
    model, example, _ = build("mlp", batch=64, seq=64, width=16, hidden=256, depth=8)
    sharded, counts = shardfx.compile(model, "mesh dp=1", device="cpu"), []
    for _ in range(15):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        sharded.forward_backward(**example)
        model.zero_grad()
        counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return [count * resource.getpagesize() / sharded.plan.peak_bytes() for count in counts]


def test_steps_come_to_reuse_their_memory():
    (outcome,) = ranks.launch(1, new_pages_of_each_step)
    assert min(outcome.value[:4]) > 0.3, outcome
    assert statistics.median(outcome.value[-7:]) < 0.03, outcome


@pytest.mark.parametrize(
    ("faults", "environment", "tunings"),
    [
        ([9000] * 9, {}, 1),
        ([9000, 9000, 9000, 0, 9000, 0], {}, 0),
        ([9000] * 9, {"MALLOC_TRIM_THRESHOLD_": "0"}, 0),
        ([9000] * 9, {"GLIBC_TUNABLES": "glibc.malloc.top_pad=1"}, 0),
    ],
    ids=["needed", "growing", "variable", "tunable"],
)
def test_malloc_is_tuned_only_if_steps_need_it_and_the_user_has_not(faults, environment, tunings):
    counts = itertools.accumulate(it for count in faults for it in (0, count))
    with (
        mock.patch.dict("os.environ", environment),
        mock.patch.object(heap, "_page_faults", lambda: next(counts)),
        mock.patch.object(heap, "_keep_freed_memory") as tune,
    ):
        watch = heap.HeapWatch(on_cpu=True)
        for _ in faults:
            with watch:
                pass
    assert tune.call_count == tunings
