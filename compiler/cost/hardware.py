"""The machine that estimates assume. This module does not import torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields, replace

_MAY_BE_ZERO = ("latency_us", "launch_us", "contention", "slack")


@dataclass(frozen=True)
class Hardware:
    """The figures behind time estimates. The defaults are round guesses for hosts of eight 80 GB GPUs."""

    tflops: float = field(default=500.0, metadata={"help": "sustained TFLOP/s of 16-bit matmuls"})
    fp32_tflops: float = field(default=50.0, metadata={"help": "sustained TFLOP/s of 32-bit matmuls"})
    memory_gb: float = field(default=80.0, metadata={"help": "GB of memory a rank"})
    memory_gb_per_s: float = field(default=2500.0, metadata={"help": "GB/s of that memory"})
    link_gb_per_s: float = field(default=300.0, metadata={"help": "GB/s a rank sends within its host"})
    network_gb_per_s: float = field(default=40.0, metadata={"help": "GB/s a rank sends to other hosts"})
    latency_us: float = field(default=10.0, metadata={"help": "microseconds a hop of a collective"})
    ranks_per_host: int = field(default=8, metadata={"help": "consecutive ranks that share a host"})
    launch_us: float = field(default=0.0, metadata={"help": "microseconds that any kernel adds"})
    contention: float = field(
        default=0.0, metadata={"help": "share of a collective's time that compute loses"}
    )
    slack: float = field(default=0.0, metadata={"help": "share of memory that tensors cannot use"})

    def __post_init__(self) -> None:
        for figure in fields(self):
            value = getattr(self, figure.name)
            if not (0 < value < math.inf or (value == 0 and figure.name in _MAY_BE_ZERO)):
                raise ValueError(f"{figure.name} must be a positive number, not {value}")
        if self.slack >= 1:
            raise ValueError(f"slack must be less than 1, not {self.slack}")

    @staticmethod
    def named(name: str) -> Hardware:
        """The figures of a100, h100, h200 or b200, in hosts of eight, or of a cpu core."""
        if name.lower() not in NAMED:
            raise ValueError(f"there is no hardware called {name}. The names are: {', '.join(NAMED)}.")
        return NAMED[name.lower()]

    @property
    def usable_bytes(self) -> float:
        return self.memory_gb * 1e9 * (1 - self.slack)


def _gpu(
    tflops: float, fp32_tflops: float, gb: float, gb_per_s: float, link: float, network: float
) -> Hardware:
    """From a data sheet's peaks, of which every GPU is taken to sustain the same shares."""
    rates = 0.65 * tflops, 0.75 * fp32_tflops, gb, 0.8 * gb_per_s, 0.8 * link, 0.85 * network
    return Hardware(*rates, latency_us=2.0, launch_us=5.0, contention=0.1, slack=0.1)


NAMED = {
    "a100": _gpu(312, 19.5, 85, 2039, 300, 25),
    "h100": _gpu(989, 67, 85, 3350, 450, 50),
    "h200": _gpu(989, 67, 150, 4800, 450, 50),
    "b200": _gpu(2250, 75, 191, 7700, 900, 50),
    # On Gloo the cores that compute also move the bytes.
    "cpu": replace(Hardware(0.05, 0.08, 16, 10, 2, 1, 150, 64), launch_us=4.0, contention=0.5),
}
