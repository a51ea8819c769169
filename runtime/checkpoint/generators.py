"""The state of this process's global random number generators."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]


def global_generators(device: torch.device) -> dict[str, Generator]:
    """Return Python's, NumPy's and torch's default generators, and that of this rank's GPU."""
    generators = {
        "python": Generator(random.getstate, random.setstate),
        "torch": Generator(torch.get_rng_state, torch.set_rng_state),
    }
    if numpy := sys.modules.get("numpy"):
        generators["numpy"] = Generator(lambda: numpy.random.get_state(legacy=False), numpy.random.set_state)
    if device.type == "cuda":
        generators["cuda"] = Generator(
            lambda: torch.cuda.get_rng_state(device), lambda state: torch.cuda.set_rng_state(state, device)
        )
    return generators
