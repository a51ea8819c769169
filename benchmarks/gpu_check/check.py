"""What a check is given, and how it states what it expects."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor


@dataclass(frozen=True)
class Setup:
    """The ranks that a list of checks is made for."""

    ranks: int
    own_gpus: bool  # whether each rank has a GPU to itself, as NCCL and CUDA graphs need
    backends: tuple[str, ...]


@dataclass
class Run:
    """One check on one rank. It goes on after an expectation fails, so that the report lists them all."""

    device: torch.device
    folder: Path  # empty, and the same on all ranks
    failures: list[str] = field(default_factory=list)
    closest: float = 0.0  # the largest error so far, as a share of its tolerance

    def expect(self, holds: bool, failure: str) -> None:
        if not holds:
            self.failures.append(failure)

    def expect_close(
        self, where: str, actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float
    ) -> None:
        """Expect each tensor's error to be at most `tolerance` times the norm of the expected one."""
        for name, tensor in expected.items():
            if actual[name] is None:
                self.failures.append(f"{where}: {name} is missing")
                continue
            wanted = tensor.detach().cpu().double()
            difference = (actual[name].detach().cpu().double() - wanted).norm()
            self.expect_small(f"{where}: {name}", float(difference and difference / wanted.norm()), tolerance)

    def expect_small(self, what: str, error: float, tolerance: float) -> None:
        self.expect(error <= tolerance, f"{what} has a relative error of {error:.1e}, over {tolerance:.0e}")
        if error and tolerance:
            self.closest = max(self.closest, error / tolerance)


@dataclass(frozen=True)
class Check:
    name: str
    function: Callable[[Run], None]  # it is pickled, so a module-level function or a `partial` of one
