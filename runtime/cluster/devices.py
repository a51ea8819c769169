"""Gives each rank its device. A process that sees a GPU runs on the CPU only if it is told to."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from shardfx.compiler.errors import CompileError
from shardfx.runtime.cluster.consistency import ConsistencyCheck
from shardfx.runtime.transport.failures import named

Requested = torch.device | str | int | None


def parse_device(requested: Requested) -> torch.device:
    """Check the `device` argument. The result has no index if the GPU is still to be chosen."""
    gpus = torch.cuda.device_count()
    try:
        device = torch.device(("cuda" if gpus else "cpu") if requested is None else requested)
    except RuntimeError as error:
        raise CompileError(f'device={requested!r} is not a device. Pass "cpu" or "cuda".') from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise CompileError(f'shardfx does not run on {device.type} devices. Pass device="cpu" or "cuda".')
    if torch.version.hip:
        raise CompileError(
            f"shardfx does not run on AMD GPUs, and this is a ROCm build of torch (HIP {torch.version.hip}). "
            'Its attention kernels take other arguments than CUDA\'s. Use NVIDIA GPUs, or pass device="cpu".'
        )
    if (device.index or 0) >= gpus:
        raise CompileError(f"device={requested!r} does not exist: this process sees {gpus} GPUs.")
    return device


def claim_gpu(
    device: torch.device,
    rank: int,
    may_share: bool,
    consistency_check: Callable[[], AbstractContextManager[ConsistencyCheck]],
) -> tuple[torch.device, bool]:
    """Make this rank's GPU the current one. Return it, and whether every rank has a GPU to itself."""
    host = socket.gethostname()
    with consistency_check() as check:
        check.payload = [host, torch.cuda.current_device()]
    neighbours = {
        other: current for other, (hostname, current) in enumerate(check.payloads) if hostname == host
    }
    with consistency_check() as check:
        if device.index is None:
            device = torch.device("cuda", _local_rank(rank, neighbours) % torch.cuda.device_count())
        # By its identity, because each rank may see its own GPU as number 0.
        check.payload = [host, str(torch.cuda.get_device_properties(device).uuid)]
    users: dict[tuple[str, str], list[int]] = {}
    for other, (hostname, gpu) in enumerate(check.payloads):
        users.setdefault((hostname, gpu), []).append(other)
    shared = [(hostname, ranks) for (hostname, _), ranks in users.items() if len(ranks) > 1]
    if shared and not may_share:
        raise CompileError(
            f"The host {shared[0][0]} has too few GPUs: {named(shared[0][1])} would share one. Start one "
            'rank per GPU. Or compile with device="cuda" to share GPUs, which is slow, or with device="cpu".'
        )
    torch.cuda.set_device(device)
    return device, not shared


def _local_rank(rank: int, current_devices: dict[int, int]) -> int:
    """Return LOCAL_RANK, else the GPU from `torch.cuda.set_device`, else the rank's index on its host."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    return current_devices[rank] if any(current_devices.values()) else list(current_devices).index(rank)
