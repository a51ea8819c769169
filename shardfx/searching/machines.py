"""The `Hardware` of the machines at hand: looked up by the device's name, or measured."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import socket
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from shardfx.compiler.cost.hardware import NAMED, Hardware
from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.collectives import Collective, Exchange, SplitSizes, TensorSpec
from shardfx.compiler.ir.mesh import Mesh
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.channel import Channel

Work = Callable[[], object]

_REPEATS = 15
# An op is made so large that it takes this long, as those do that decide a step's time.
_OP_SECONDS = 1e-3
# Of each tensor in a test of the memory. Together they are beyond the caches, as a step's tensors are.
_STREAMED_BYTES = {"cpu": 30 << 20, "cuda": 512 << 20}
_ROWS, _WIDTH = 32, 512
_GATHERED_BYTES = {"cpu": 8 << 20, "cuda": 512 << 20}


def hardware_at_hand(device: torch.device) -> Hardware:
    """Return the built-in figures for this rank's device, with its actual memory size."""
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if there is one
        host_bytes = min(host_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    host_gb = host_bytes / int(os.environ.get("LOCAL_WORLD_SIZE", 1)) / 1e9
    if device.type == "cpu":
        return replace(Hardware.named("cpu"), memory_gb=host_gb, host_gb=host_gb)
    gpu = torch.cuda.get_device_properties(device)
    known = next((figures for name, figures in NAMED.items() if name in gpu.name.lower()), Hardware())
    return replace(known, memory_gb=gpu.total_memory / 1e9, host_gb=host_gb)


def measure_hardware(device: torch.device | str | None = None) -> Hardware:
    """Measure this job's devices and links. Every rank must call it, and all get the same result.

    It takes some seconds. What cannot be measured, such as the network in a job on one host, keeps the
    built-in figure for the device.
    """
    world = World(device, timeout=600.0)
    with world.consistency_check("measure_hardware") as check:
        check.payload = socket.gethostname()
    hosts = len(set(check.payloads))
    per_host = world.size // hosts
    if check.payloads != [name for name in dict.fromkeys(check.payloads) for _ in range(per_host)]:
        raise RunError("To measure the links, give every host equally many ranks, with consecutive numbers.")
    mesh, timer = Mesh(("network", "link"), (hosts, per_host)), _Timer(world.device)
    with world.abort_on_error("measuring the hardware"):
        measured = _device_figures(timer)
        for axis in reversed([axis for axis in mesh.axes if mesh.size(axis) > 1]):
            link = _link_figures(world, mesh, axis, timer)
            if axis == "network":
                hop_us = link.pop("latency_us")
                link["network_latency_us"] = max(0.0, hop_us - measured.setdefault("latency_us", hop_us))
            measured |= link
    with world.consistency_check("measure_hardware") as check:
        check.payload = measured | {"memory_gb": hardware_at_hand(world.device).memory_gb}
    medians = {name: statistics.median(own[name] for own in check.payloads) for name in check.payload}
    figures = {name: float(f"{median:.3g}") for name, median in medians.items()}
    return replace(hardware_at_hand(world.device), ranks_per_host=per_host, **figures)


class _Timer:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def seconds(self, work: Work) -> float:
        """Return the median time of `work`, after one run to warm up."""
        stamps = []
        for _ in range(_REPEATS + 1):
            work()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            stamps.append(time.perf_counter())
        return statistics.median(end - start for start, end in itertools.pairwise(stamps))

    def grown(self, make: Callable[[int], Work], size: int, most: int) -> tuple[int, float]:
        """Double `size` until its work takes long enough to time. Return that size and its seconds."""
        while (seconds := self.seconds(make(size))) < _OP_SECONDS and size < most:
            size *= 2
        return size, seconds

    def matmul(self, size: int, dtype: torch.dtype = torch.float32) -> Work:
        # Random, since a GPU multiplies zeros with less power, and so faster.
        drawn = torch.randn(2, size, size, generator=torch.Generator(), device="cpu")
        left, right = drawn.to(self.device, dtype)
        return lambda: left @ right

    def addition(self, numel: int) -> Work:
        """Return an addition, with views such as a step has between its kernels."""
        left, right, total = torch.zeros(3, 1, numel, device=self.device)
        return lambda: torch.add(left.reshape(numel, 1).permute(1, 0), right, out=total)

    def thin_matmuls(self, count: int) -> Work:
        """Return products of a few rows with each of many weights, as in a small microbatch."""
        weights = torch.ones(count, _WIDTH, _WIDTH, device=self.device)
        rows = torch.ones(_ROWS, _WIDTH, device=self.device)
        return lambda: [rows @ weight.t() for weight in weights]


def _device_figures(timer: _Timer) -> dict[str, float]:
    measured = {}
    for name, dtype in (("tflops", torch.bfloat16), ("fp32_tflops", torch.float32)):
        size, seconds = timer.grown(functools.partial(timer.matmul, dtype=dtype), 64, 8192)
        measured[name] = 2 * size**3 / seconds / 1e12
    numel = _STREAMED_BYTES[timer.device.type] // 4
    seconds, small = timer.seconds(timer.addition(numel)), timer.addition(1)
    launches = timer.seconds(lambda: [small() for _ in range(100)])
    measured |= {"memory_gb_per_s": 3 * 4 * numel / seconds / 1e9, "launch_us": launches / 100 * 1e6}
    if timer.device.type == "cpu":
        count = 3 * numel // _WIDTH**2
        arithmetic = count * 2 * _ROWS * _WIDTH**2 / (measured["fp32_tflops"] * 1e12)
        # These read as many bytes as the addition moved.
        measured["packing"] = max(0.0, timer.seconds(timer.thin_matmuls(count)) - arithmetic) / seconds
    else:
        pinned = torch.empty(numel, device="cpu", pin_memory=True)
        measured["host_link_gb_per_s"] = 4 * numel / timer.seconds(lambda: pinned.to(timer.device)) / 1e9
    return measured


def _link_figures(world: World, mesh: Mesh, axis: str, timer: _Timer) -> dict[str, float]:
    """Time all-gathers over `axis` with the transport that steps use, alone and beside matmuls."""
    group, count = world.over(mesh, (axis,)), mesh.size(axis)

    def gathering(numel: int, meanwhile: Work = list) -> float:
        split_sizes = SplitSizes((1, count, numel), tuple(((at, at + 1),) for at in range(count)))
        tensor_spec = TensorSpec((count, numel), torch.float32, receive=split_sizes)
        collective = Collective("all_gather", (axis,))
        exchange = Exchange(collective, world.rank, group.ranks, (tensor_spec,), "measuring")
        channel, shard = Channel(world, exchange, group), torch.zeros(1, numel, device=world.device)

        def gather() -> None:
            handle = channel.start(shard)
            meanwhile()
            channel.wait(handle)

        return timer.seconds(gather)

    numel = _GATHERED_BYTES[world.device.type] // 4 // count
    latency, alone = gathering(1), gathering(numel)
    size, seconds = timer.grown(timer.matmul, 64, 8192)
    matmul, times = timer.matmul(size), math.ceil(2 * alone / seconds)

    def compute() -> None:
        for _ in range(times):
            matmul()

    return {
        f"{axis}_gb_per_s": 4 * numel * (count - 1) / max(alone - latency, alone / 2) / 1e9,
        "latency_us": latency / (count - 1) * 1e6,
        "contention": min(1.0, max(0.0, (gathering(numel, compute) - timer.seconds(compute)) / alone)),
    }
