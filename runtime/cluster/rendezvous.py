"""Finds the other ranks."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import HashStore, PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import lazy_nccl_options
from shardfx.runtime.transport.failures import named

_ENVIRONMENT = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Gloo connects every pair of a group's ranks, with a socket each. A consistency check needs 2 log2(ranks).
_FULL_MESH_RANKS = 64
_LAZY = "TORCH_GLOO_LAZY_INIT"


@contextlib.contextmanager
def connecting_on_demand(size: int) -> Iterator[bool]:
    """Have large Gloo groups created inside the block connect lazily. Yield whether `size` is that large."""
    before = os.environ.get(_LAZY)
    os.environ[_LAZY] = str(int(size > _FULL_MESH_RANKS))
    try:
        yield size > _FULL_MESH_RANKS
    finally:
        del os.environ[_LAZY]
        if before is not None:
            os.environ[_LAZY] = before


def start_default_group(timeout: float, may_share_gpus: bool) -> None:
    """Make the default process group from torchrun's environment, or of this process alone without it."""
    limit = timedelta(seconds=timeout)
    if "RANK" not in os.environ and "WORLD_SIZE" not in os.environ:
        _init_group(HashStore(), 0, 1, limit, may_share_gpus)
        return
    if missing := [name for name in _ENVIRONMENT if name not in os.environ]:
        raise RunError(f"The environment lacks {', '.join(missing)}. Start the script with torchrun.")
    try:
        store, rank, size = next(rendezvous("env://", timeout=limit))
        prefix = _follow(store, rank, timeout) if rank else _lead(store, size, timeout)
        store = PrefixStore(prefix, store)
        with connecting_on_demand(size):
            _init_group(store, rank, size, limit, may_share_gpus)
    except RuntimeError as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RunError(
            f"Rank {os.environ['RANK']} did not meet the other ranks at {place} within {timeout:g} s. "
            f"Check that all have started, reach that address and call shardfx.compile.\n{error}"
        ) from error


def _init_group(store: Store, rank: int, size: int, limit: timedelta, may_share_gpus: bool) -> None:
    """shardfx communicates over groups of its own. The default one serves the script's own collectives."""
    gpus = torch.cuda.device_count()
    shared = may_share_gpus and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpus
    init = functools.partial(dist.init_process_group, store=store, rank=rank, world_size=size, timeout=limit)
    if gpus and not shared and dist.is_nccl_available():
        # NCCL must not connect yet: the ranks have not chosen their GPUs, and there may be too few.
        init("cpu:gloo,cuda:nccl", pg_options=lazy_nccl_options())
        assert dist.group.WORLD is not None
        dist.group.WORLD.bound_device_id = None  # or barriers would use the GPU that torch has guessed
    else:
        init("gloo")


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
