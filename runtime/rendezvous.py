"""Chooses this rank's device and finds the other ranks."""

from __future__ import annotations

import os
import time
import uuid
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import HashStore, PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from shardfx.compiler.errors import CompileError, RunError, ShardfxWarning
from shardfx.runtime.failures import named


def choose_device(requested: torch.device | str | int | None) -> torch.device:
    """The device as requested, or else this rank's GPU if the host has one for each of its ranks."""
    gpus = torch.cuda.device_count()
    if requested is None:
        requested = "cuda" if _ranks_on_host() <= gpus else "cpu"
        if requested == "cpu" and gpus:
            warnings.warn(
                f"This host has {gpus} GPUs for {_ranks_on_host()} ranks, so they run on the CPU. Start one "
                "rank a GPU, or pass `device` to shardfx.compile.",
                ShardfxWarning,
                stacklevel=2,
            )
    try:
        device = torch.device(requested)
    except RuntimeError as error:
        raise CompileError(f'device={requested!r} is not a device. Pass "cpu" or "cuda".') from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise CompileError(f'shardfx does not run on {device.type} devices. Pass device="cpu" or "cuda".')
    if (device.index or 0) >= gpus:
        raise CompileError(f"device={requested!r} does not exist: this process sees {gpus} GPUs.")
    if device.index is None:
        # Without LOCAL_RANK, the script's own launcher has had to call `torch.cuda.set_device`.
        local_rank = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        return torch.device("cuda", local_rank % gpus)
    return device


def start_default_group(timeout: float) -> None:
    """Make the default process group from torchrun's environment, or of this process alone without it."""
    limit = timedelta(seconds=timeout)
    store: Store
    if "RANK" not in os.environ and "WORLD_SIZE" not in os.environ:
        store, rank, size = HashStore(), 0, 1
    else:
        missing = [
            name for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ
        ]
        if missing:
            raise RunError(f"The environment lacks {', '.join(missing)}. Start the script with torchrun.")
        try:
            store, rank, size = next(rendezvous("env://", timeout=limit))
            store = PrefixStore(_fresh_prefix(store, rank, size, timeout), store)
        except RuntimeError as error:
            place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            raise RunError(
                f"Rank {os.environ['RANK']} did not meet the other ranks at {place} within {timeout:g} s. "
                f"Check that all have started, reach that address and call shardfx.compile.\n{error}"
            ) from error
    # shardfx communicates over groups of its own. This one also serves the script's own collectives.
    gpu_each = dist.is_nccl_available() and _ranks_on_host() <= torch.cuda.device_count()
    backend = "cpu:gloo,cuda:nccl" if gpu_each else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)


def _ranks_on_host() -> int:
    alone = not dist.is_initialized() and "WORLD_SIZE" not in os.environ
    size = 1 if alone else dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    return int(os.environ.get("LOCAL_WORLD_SIZE", size))


def _fresh_prefix(store: Store, rank: int, size: int, timeout: float) -> str:
    """A prefix for keys that no earlier attempt has used.

    torchrun keeps its store across restarts, with the addresses of the dead ranks in it, and hosts may count
    restarts differently. So each rank asks with a ticket that is new, and rank 0 answers the latest tickets.
    """
    if rank:
        ticket = store.add(f"shardfx/tickets/{rank}", 1)
        prefix = store.get(f"shardfx/answers/{rank}/{ticket}").decode()
        store.set(f"{prefix}/arrived/{rank}", "")
        return prefix
    prefix, absent = f"shardfx/{uuid.uuid4().hex}", list(range(1, size))
    deadline = time.monotonic() + timeout
    while absent := [peer for peer in absent if not store.check([f"{prefix}/arrived/{peer}"])]:
        if time.monotonic() > deadline:
            raise RuntimeError(f"No answer from {named(absent)}.")
        for peer in absent:
            store.set(f"shardfx/answers/{peer}/{store.add(f'shardfx/tickets/{peer}', 0)}", prefix)
        time.sleep(0.01)
    return prefix
