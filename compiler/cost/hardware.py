"""The machine that estimates assume. This module does not import torch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields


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

    def __post_init__(self) -> None:
        for figure in fields(self):
            value = getattr(self, figure.name)
            if not (0 < value < math.inf or (value == 0 and figure.name == "latency_us")):
                raise ValueError(f"{figure.name} must be a positive number, not {value}")
