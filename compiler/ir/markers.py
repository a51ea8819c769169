"""Calls that only passes understand. Localizing turns each into torch ops or communication.

Each stands for its operand's full value. What it does is the difference between the two layouts.
"""

from __future__ import annotations

import torch


def emit(value: torch.Tensor) -> torch.Tensor:
    """Leave the graph through the port in the node's `Info`."""
    return value


def reshard(value: torch.Tensor) -> torch.Tensor:
    """Reach the node's layout by any means."""
    return value


def communicate(value: torch.Tensor) -> torch.Tensor:
    """Reach the node's layout by the one collective in its `Info`."""
    return value


def shard(value: torch.Tensor) -> torch.Tensor:
    """Reach the node's layout by keeping a part of what the rank already holds."""
    return value


def join(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Put together a value's two halves, each of which stands for the full value."""
    return first


def contribute(value: torch.Tensor) -> torch.Tensor:
    """Take a data shard's own value as its term of the node's partial sum, or as its slice of the node."""
    return value


def collect(value: torch.Tensor, earlier: torch.Tensor | None = None) -> torch.Tensor:
    """Sum or join over the microbatches that it runs for, after those that gave `earlier`."""
    return value
