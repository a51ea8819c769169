"""Keeps the memory that a step frees for the next step, as torch's own allocator does on a GPU.

On the CPU torch leaves that to malloc. glibc's hands a step's buffers back to the kernel, and the next step
pays a page fault for every 4 KiB of them, which can be a tenth of its time.
"""

from __future__ import annotations

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES = 2**30
# The most that glibc accepts. A larger block is always mapped for itself, and unmapped when it is freed.
_LARGEST_BLOCK_BYTES = 32 * 2**20
_OWN_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "MALLOC_MMAP_MAX_")


@functools.cache
def keep_freed_memory() -> None:
    """It holds for the whole process, so a user's own tuning of malloc goes first."""
    tuned = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(map(os.getenv, _OWN_SETTINGS))
    if platform.libc_ver()[0] == "glibc" and not tuned:
        mallopt = ctypes.CDLL(None).mallopt
        # Setting either stops glibc from adapting the other.
        if mallopt(_M_MMAP_THRESHOLD, _LARGEST_BLOCK_BYTES):
            mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)
