"""The machine that estimates assume. This module does not import torch."""

from __future__ import annotations

import difflib
import json
import numbers
import os
import reprlib
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

_LARGEST_FILE_BYTES = 65_536
_SMALLEST, _LARGEST = 1e-9, 1e15  # beyond these, estimates would overflow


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
        default=0.0, metadata={"help": "fraction of a collective's time that compute loses"}
    )
    slack: float = field(default=0.0, metadata={"help": "fraction of memory that tensors cannot use"})
    attention: float = field(default=1.0, metadata={"help": "attention's rate, relative to matmuls'"})
    fusion: float = field(default=0.0, metadata={"help": "1 for fused kernels, as Inductor's; 0 for eager"})
    packing: float = field(
        default=0.0, metadata={"help": "a CPU's copying of what it multiplies or sends, in passes"}
    )
    host_gb: float = field(default=250.0, metadata={"help": "GB of its host's memory that a rank may use"})
    host_gb_per_s: float = field(default=25.0, metadata={"help": "GB/s of that memory, for a rank's cores"})
    host_link_gb_per_s: float = field(
        default=25.0, metadata={"help": "GB/s each way, between host and device"}
    )
    dispatch_us: float = field(
        default=0.0, metadata={"help": "microseconds that the host needs to issue an op"}
    )
    softmax: float = field(
        default=0.0, metadata={"help": "attention's cost beside matmuls, in dims of a head"}
    )
    network_latency_us: float = field(default=0.0, metadata={"help": "microseconds more a hop between hosts"})
    congestion: float = field(
        default=0.0, metadata={"help": "fraction that the network slows for each doubling of the hosts"}
    )

    def __post_init__(self) -> None:
        for figure in fields(self):
            value = getattr(self, figure.name)
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            smallest = 0 if figure.default == 0 or figure.name == "latency_us" else _SMALLEST
            if not (is_number and smallest <= value <= _LARGEST):
                raise ValueError(
                    f"{figure.name} must be a positive number from {smallest:g} to {_LARGEST:g}, "
                    f"not {reprlib.repr(value)}"
                )
        if self.ranks_per_host % 1:
            raise ValueError(f"ranks_per_host must be a whole number, not {self.ranks_per_host}")
        if self.slack >= 1:
            raise ValueError(f"slack must be less than 1, not {self.slack}")
        if self.fusion > 1:
            raise ValueError(f"fusion must be at most 1, not {self.fusion}")
        for figure in fields(self):  # NumPy's numbers would not go into JSON
            kind = int if isinstance(figure.default, int) else float
            object.__setattr__(self, figure.name, kind(getattr(self, figure.name)))

    @staticmethod
    def of(given: Hardware | str | None) -> Hardware:
        """Convert a `hardware` argument to a `Hardware`."""
        return Hardware.named(given) if isinstance(given, str) else given or Hardware()

    @staticmethod
    def usual(device_type: str) -> Hardware:
        """Return the figures to compile with where none are given."""
        return NAMED["cpu"] if device_type == "cpu" else Hardware()

    @staticmethod
    def named(name: str) -> Hardware:
        """Return the figures of a100, h100, h200 or b200, in hosts of eight, or of a cpu core."""
        if name.lower() not in NAMED:
            raise ValueError(f"there is no hardware called {name}. The names are: {', '.join(NAMED)}.")
        return NAMED[name.lower()]

    @staticmethod
    def read(path: str | os.PathLike[str]) -> Hardware:
        """Read a JSON object of figures, as `shardfx measure` writes it."""
        try:
            with Path(path).open("rb") as file:
                text = file.read(_LARGEST_FILE_BYTES + 1)
            if len(text) > _LARGEST_FILE_BYTES:
                raise ValueError(f"it has more than {_LARGEST_FILE_BYTES:,} bytes")
            if not isinstance(figures := json.loads(text), dict):
                raise ValueError('it must hold one JSON object, like {"tflops": 500}')
            names = [figure.name for figure in fields(Hardware)]
            if unknown := figures.keys() - names:
                nearest = ", ".join(difflib.get_close_matches(min(unknown)[:100], names, 3, cutoff=0))
                raise ValueError(f"{reprlib.repr(min(unknown))} is not one of {nearest} or the other figures")
            return Hardware(**figures)
        except (OSError, RecursionError, ValueError) as error:
            raise ValueError(
                f"cannot read hardware from {path}: {error}. `shardfx measure` writes such a file."
            ) from None

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2)

    @property
    def usable_bytes(self) -> float:
        return self.memory_gb * 1e9 * (1 - self.slack)


def _gpu(
    tflops: float, fp32_tflops: float, gb: float, gb_per_s: float, link: float, network: float
) -> Hardware:
    """Return a GPU's figures, from the rate that large matmuls sustain and its data sheet's other peaks."""
    rates = tflops, 0.75 * fp32_tflops, gb, 0.8 * gb_per_s, 0.8 * link, 0.85 * network
    return Hardware(
        *rates,
        latency_us=5.0,
        launch_us=5.0,
        contention=0.25,
        slack=0.1,
        attention=0.8,
        fusion=1.0,
        dispatch_us=22.0,
        softmax=64.0,
        network_latency_us=100.0,
        congestion=0.15,
    )


# benchmarks/published.py and benchmarks/playbook.py hold the first two to published runs.
NAMED = {
    "a100": _gpu(220, 19.5, 85, 2039, 300, 25),
    "h100": _gpu(650, 67, 85, 3350, 450, 50),
    "h200": _gpu(650, 67, 150, 4800, 450, 50),
    "b200": _gpu(1450, 75, 191, 7700, 900, 50),
    # On Gloo the cores that compute also move the bytes.
    "cpu": Hardware(
        0.05, 0.08, 16, 10, 2, 1, 150, 64, launch_us=8.0, contention=0.5, attention=0.5, packing=1.0
    ),
}
