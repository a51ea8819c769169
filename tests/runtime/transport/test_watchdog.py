"""The watch on a GPU's queue, with plain functions in place of CUDA events."""

import os
import resource
import signal
import threading
import time

import torch.distributed as dist

from shardfx.runtime.transport.failures import FailureBreaker, named
from shardfx.runtime.transport.watchdog import Queued, Watchdog


def test_the_first_collective_that_a_gpu_does_not_finish_is_printed_once(capsys):
    watchdog = Watchdog(FailureBreaker(rank=0, size=2, store=dist.HashStore()))
    try:
        for activity, finished in [("first", True), ("second", False), ("third", False)]:
            watchdog.queue.append(Queued(activity, (1,), lambda finished=finished: finished, timeout=0.01))
        assert watchdog.oldest_unfinished().activity == "second"
        printed, deadline = "", time.monotonic() + 30
        while not printed and time.monotonic() < deadline:
            time.sleep(0.1)
            printed = capsys.readouterr().err
    finally:
        watchdog.stop()
    printed += capsys.readouterr().err
    assert printed.count("RunError") == 1 and "Rank 0 waited 0.01 s for rank 1 in second" in printed


def test_ctrl_c_is_heard_in_a_process_with_over_a_thousand_open_files():
    limits, breaker = resource.getrlimit(resource.RLIMIT_NOFILE), FailureBreaker(0, 2, dist.HashStore())
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
    files, breaker.disconnect = (
        [os.open(os.devnull, os.O_RDONLY) for _ in range(1024)],
        (cut := threading.Event()).set,
    )
    watchdog, handler = Watchdog(breaker), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        watchdog.wait = "a frozen peer"
        watchdog._wakeup.send(bytes([signal.SIGINT]))
        assert cut.wait(30)
    finally:
        watchdog.stop()
        signal.signal(signal.SIGINT, handler)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for file in files:
            os.close(file)


def test_long_runs_of_ranks_are_shortened():
    assert named([3]) == "rank 3"
    assert named([9, 0, 1, 4, 5, 6, 7]) == "ranks 0, 1, 4-7, 9"
