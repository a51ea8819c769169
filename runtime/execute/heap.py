"""Keeps the memory that a step frees for the next step, as torch's own allocator does on a GPU.

On the CPU torch leaves that to malloc. glibc's may hand a step's buffers back to the kernel, and the next
step then pays a page fault for every 4 KiB of them, which can be a tenth of its time. The cure is a setting
of the whole process, so it waits until steps are seen to need it, and a user's own tuning goes first.
"""

from __future__ import annotations

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**30
# The most that glibc accepts. A larger block is always mapped for itself, and unmapped when it is freed.
_LARGEST_BLOCK_BYTES = 32 * 2**20
_OWN_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_MAX_")
# The heap grows in the first steps whatever is done, and now and then after them.
_MANY_FAULTS, _STEPS_IN_A_ROW = 512, 4


class HeapWatch:
    """A context around each run of one program."""

    def __init__(self, on_cpu: bool) -> None:
        tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(map(os.getenv, _OWN_SETTINGS))
        self._watching = on_cpu and not tuned and platform.libc_ver()[0] == "glibc"
        self._before = self._costly_steps = 0

    def __enter__(self) -> None:
        if self._watching:
            self._before = _page_faults()

    def __exit__(self, *error: object) -> None:
        if self._watching:
            costly = _page_faults() - self._before > _MANY_FAULTS
            self._costly_steps = self._costly_steps + 1 if costly else 0
            if self._costly_steps == _STEPS_IN_A_ROW:
                self._watching = False
                _keep_freed_memory()


def _page_faults() -> int:
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def _keep_freed_memory() -> None:
    mallopt = ctypes.CDLL(None).mallopt
    # Setting either stops glibc from adapting the other.
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK_BYTES):
        mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
