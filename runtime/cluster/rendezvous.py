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
from shardfx.runtime.cluster.failures import named

_ENVIRONMENT = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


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
    # shardfx communicates over groups of its own. This one also serves the script's own collectives.
    gpu_each = dist.is_nccl_available() and _ranks_on_host() <= torch.cuda.device_count()
    backend = "cpu:gloo,cuda:nccl" if gpu_each else "gloo"
    if "RANK" not in os.environ and "WORLD_SIZE" not in os.environ:
        dist.init_process_group(backend, store=HashStore(), rank=0, world_size=1, timeout=limit)
        return
    if missing := [name for name in _ENVIRONMENT if name not in os.environ]:
        raise RunError(f"The environment lacks {', '.join(missing)}. Start the script with torchrun.")
    try:
        store, rank, size = next(rendezvous("env://", timeout=limit))
        prefix = _follow(store, rank, timeout) if rank else _lead(store, size, timeout)
        store = PrefixStore(prefix, store)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    except RuntimeError as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RunError(
            f"Rank {os.environ['RANK']} did not meet the other ranks at {place} within {timeout:g} s. "
            f"Check that all have started, reach that address and call shardfx.compile.\n{error}"
        ) from error


def _ranks_on_host() -> int:
    alone = not dist.is_initialized() and "WORLD_SIZE" not in os.environ
    size = 1 if alone else dist.get_world_size() if dist.is_initialized() else int(os.environ["WORLD_SIZE"])
    return int(os.environ.get("LOCAL_WORLD_SIZE", size))


def _lead(store: Store, size: int, timeout: float) -> str:
    """Hand the other ranks a prefix for keys that no earlier attempt has used.

    torchrun keeps its store across restarts, with the addresses of the dead ranks in it, and hosts may count
    restarts differently. So each rank asks with a ticket that is new, and rank 0 answers the latest tickets.
    """
    prefix, absent = f"shardfx/{uuid.uuid4().hex}", list(range(1, size))
    deadline = time.monotonic() + timeout
    while absent and time.monotonic() < deadline:
        for peer in absent:
            store.set(f"shardfx/answers/{peer}/{store.add(f'shardfx/tickets/{peer}', 0)}", prefix)
        time.sleep(0.01)
        absent = [peer for peer in absent if not store.check([f"{prefix}/arrived/{peer}"])]
    store.set(f"{prefix}/absent", named(absent) if absent else "")
    return _once_all_arrived(store, prefix)


def _follow(store: Store, rank: int, timeout: float) -> str:
    ticket = store.add(f"shardfx/tickets/{rank}", 1)
    try:
        prefix: str = store.get(f"shardfx/answers/{rank}/{ticket}").decode()
    except RuntimeError as error:
        raise RuntimeError("No answer from rank 0.") from error
    store.set(f"{prefix}/arrived/{rank}", "")
    # A little longer than rank 0 waits, to hear from it who is absent.
    store.wait([f"{prefix}/absent"], timedelta(seconds=timeout + 2))
    return _once_all_arrived(store, prefix)


def _once_all_arrived(store: Store, prefix: str) -> str:
    if absent := store.get(f"{prefix}/absent").decode():
        raise RuntimeError(f"No answer from {absent}.")
    return prefix
