"""Slow links, on which communication that is not hidden shows.

The ranks run in a network namespace of their own, whose loopback `tc` slows down. That needs no privileges.
"""

from __future__ import annotations

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from benchmarks import contestants, experts
from benchmarks.contestants import SIZES, SPECS, Job, Step
from benchmarks.launch import launch, process_figure
from benchmarks.steps import WARM_UP_STEPS, quartiles

_SHAPE = "ip link set lo up && tc qdisc add dev lo root tbf rate 5gbit burst 512kb latency 500ms"
IN_NAMESPACE = ["unshare", "--map-root-user", "--net", "sh", "-c", f'{_SHAPE} && exec "$@"', "sh"]
_FAST_BYTES_PER_S, _LINK_FRACTION = 10**10, 0.7
# The compiler assumes a fast link, so the specs say whether to overlap.
_CASES = {
    "fsdp": (contestants.ours, SPECS["fsdp"], SIZES["small"]),
    **{
        f"{name}, overlap {choice}": (make, f"{spec}\noverlap {choice}", size)
        for name, make, spec, size in (
            ("tp", contestants.ours, SPECS["tp"], SIZES["small"]),
            ("ep", experts.ours, experts.EP, experts.SIZE),
        )
        for choice in ("off", "on")
    },
}


def run(*options: str) -> None:
    """Run the benchmarks with these options on a link of 5 Gbit/s."""
    print("\nOn a link of 5 Gbit/s:", flush=True)
    _in_namespace("-m", "benchmarks", *options)


def measure_waiting(rounds: int, names: Sequence[str] = tuple(_CASES)) -> None:
    """Compare each step with itself, on a fast link and on one where its bytes take 70% of its time."""
    print(f"\n{'A step against itself':<24}{'fast link, ms':>24}{'slow over fast':>30}", flush=True)
    _in_namespace("-c", f"from benchmarks import slow_link; slow_link._launch({rounds}, {names!r})")


def _in_namespace(*arguments: str) -> None:
    if subprocess.run([*IN_NAMESPACE, sys.executable, *arguments]).returncode:
        sys.exit("The slow link's run failed. It needs Linux with user namespaces, and iproute2.")


def _launch(rounds: int, names: Sequence[str]) -> None:
    launch(2, "cpu", _heat, rounds, names)


def _heat(device: torch.device, rounds: int, names: Sequence[str]) -> None:
    for name in names:
        make, spec, size = _CASES[name]
        timed = functools.partial(_timed, make(spec, Job(size, device)))
        times, ratios = [], []
        for _ in range(WARM_UP_STEPS):
            timed(_FAST_BYTES_PER_S)
        for _ in range(rounds):
            seconds, sent_bytes = timed(_FAST_BYTES_PER_S)
            times.append(1e3 * seconds)
            # From the latest steps, because a core's speed drifts.
            link_seconds = _LINK_FRACTION * statistics.median(times[-3:]) / 1e3
            ratios.append(timed(sent_bytes / link_seconds)[0] / seconds)
        if dist.get_rank() == 0:
            print(f"  {name:<22}{quartiles(times, 1):>24}{quartiles(ratios, 2):>30}", flush=True)


def _timed(step: Step, bytes_per_s: float) -> tuple[float, float]:
    """Return the slower rank's seconds for a step, and the bytes of both ranks, which share the link."""
    if dist.get_rank() == 0:
        # A larger burst would let whole messages through at once.
        shape = f"tbf rate {8 * bytes_per_s:.0f}bit burst 128kb latency 2s"
        subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", *shape.split()], check=True)
    dist.barrier()
    sent, began = process_figure("io", "wchar"), time.perf_counter()
    step()
    figures = [None] * dist.get_world_size()
    dist.all_gather_object(figures, (time.perf_counter() - began, process_figure("io", "wchar") - sent))
    seconds, sent_bytes = zip(*figures, strict=True)
    return max(seconds), sum(sent_bytes)
