"""How long a save blocks training, beside `torch.distributed.checkpoint`'s `save` and `async_save`."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections import defaultdict

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import shardfx
from benchmarks.contestants import SPECS, Job, Size
from benchmarks.launch import launch


def _adamw_with_state(model: torch.nn.Module) -> torch.optim.Optimizer:
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def _run(device: torch.device, size: Size, rounds: int, folder: str) -> dict:
    job = Job(size, device)
    sharded, peer = shardfx.compile(job.model(), SPECS["fsdp"], device=device), fully_shard(job.model())
    optimizer, peer_optimizer = _adamw_with_state(sharded), _adamw_with_state(peer)
    group = dist.new_group(backend="gloo")  # async_save communicates from a thread
    on_gpu = device.type == "cuda"
    # torch's fastest setting that is safe on return: a stager that keeps its host buffers between saves.
    stager = DefaultStager(StagingOptions(on_gpu, False, False, False))

    def state() -> dict:
        return dict(zip(("model", "optimizer"), get_state_dict(peer, peer_optimizer), strict=True))

    def async_save(path: str, **options: object) -> object:
        return dcp.async_save(state(), checkpoint_id=path, process_group=group, **options).result

    # Each starts a save, and returns a function that waits for it if it is still running.
    contestants = {
        "dcp.save": lambda path: dcp.save(state(), checkpoint_id=path) and None,
        "dcp.async_save": async_save,
        "dcp.async_save, reused buffers": lambda path: async_save(path, async_stager=stager),
        "shardfx.save": lambda path: shardfx.save(path, sharded, optimizer),
        "shardfx.save, background": lambda path: shardfx.save(path, sharded, optimizer, background=True).wait,
    }
    seconds = defaultdict(list)
    for _ in range(1 + rounds):
        for number, (name, start_save) in enumerate(contestants.items()):
            dist.barrier()
            start = time.perf_counter()
            wait = start_save(f"{folder}/{number}")
            blocked = time.perf_counter() - start
            if wait:
                wait()
            seconds[name].append((blocked, time.perf_counter() - start))
    return {"seconds": seconds, "bytes": 3 * sum(own.numel() * own.itemsize for own in peer.parameters())}


def measure(title: str, size: Size, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        by_rank = launch(2, "cpu", _run, size, rounds, folder)
    # A save ends when the slowest rank's does. The first one also allocates buffers.
    times = {
        name: torch.tensor([rank["seconds"][name] for rank in by_rank]).amax(0).tolist()
        for name in by_rank[0]["seconds"]
    }
    medians = {
        name: [statistics.median(column) for column in zip(*rows[1:], strict=True)]
        for name, rows in times.items()
    }
    columns = "".join(f"{name:>12}" for name in ("blocks ms", "ratio", "first ms", "complete ms"))
    heading = f"{title}, {by_rank[0]['bytes'] / 2**20:.0f} MiB"
    print(f"\n{heading:<34}{columns}")
    for name, (blocked, complete) in medians.items():
        ratio, first = blocked / medians["shardfx.save"][0], times[name][0][0]
        print(f"  {name:<32}{blocked * 1e3:>12.0f}{ratio:>12.2f}{first * 1e3:>12.0f}{complete * 1e3:>12.0f}")
