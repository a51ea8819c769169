"""How long backend="inductor" takes to start, by depth, with an empty cache and with a full one."""

from __future__ import annotations

import tempfile
import time
from dataclasses import replace

import torch

from benchmarks.contestants import CONTESTANTS, Job, Size
from benchmarks.launch import launch


def _start(device: torch.device, size: Size, compiled: bool) -> float:
    began = time.perf_counter()
    CONTESTANTS["shardfx fsdp"](Job(size, device, compiled))()
    return time.perf_counter() - began


def measure(title: str, size: Size) -> None:
    print(f"\n{title:<30}{'eager s':>10}{'inductor s':>13}{'second start s':>17}")
    for layers in (8, 32):
        deep = replace(size, layers=layers)
        with tempfile.TemporaryDirectory() as cache:
            eager, first, second = (
                max(launch(2, "cpu", _start, deep, compiled, TORCHINDUCTOR_CACHE_DIR=cache))
                for compiled in (False, True, True)
            )
        print(f"  {f'{layers} layers':<28}{eager:>10.1f}{first:>13.1f}{second:>17.1f}", flush=True)
