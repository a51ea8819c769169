"""Runs a function on fresh ranks. Every contestant gets its settings from here, so all get the same."""

from __future__ import annotations

import json
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import multiprocessing

# glibc would otherwise give a step's memory back to the kernel, and fault it in again at the next step.
_MALLOC = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


def launch(
    ranks: int, device_type: str, function: Callable[..., Any], *args: Any, **environment: str
) -> list:
    """Each rank's result of `function(device, *args)`, which must be JSON-like."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, _MALLOC | environment):
        multiprocessing.spawn(_rank, (ranks, device_type, folder, function, args), ranks)
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(ranks)]


def _rank(rank: int, ranks: int, device_type: str, folder: str, function: Any, args: tuple) -> None:
    warnings.simplefilter("ignore")
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        backend = "nccl" if ranks <= torch.cuda.device_count() else "gloo"
    elif hasattr(os, "sched_setaffinity"):
        _pin(rank)
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=ranks)
    Path(folder, str(rank)).write_text(json.dumps(function(device, *args)))
    dist.barrier()
    dist.destroy_process_group()


def _pin(rank: int) -> None:
    """One core a rank. Threads started later, such as Gloo's, inherit both settings."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    # Otherwise Gloo's I/O thread preempts a sender that holds its lock, and then spins for a time slice.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def process_figure(file: str, name: str) -> int:
    """A counter from /proc/self, or 0 on a system that has none."""
    path = Path("/proc/self", file)
    lines = path.read_text().splitlines() if path.exists() else []
    return next((int(line.split()[1]) for line in lines if line.startswith(f"{name}:")), 0)
