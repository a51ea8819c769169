"""The parameters that `save(frozen=False)` leaves out.

A checkpoint lists each with its dtype, its shape and the sum of its bits. That sum is the same under every
layout, so loading can tell whether the model's frozen weights are the ones that the rest was trained with.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from shardfx.compiler.errors import RunError, warn
from shardfx.runtime.checkpoint import index
from shardfx.runtime.checkpoint.parts import Entry, Part, blocks, listed
from shardfx.runtime.model.shards import Shards
from shardfx.runtime.transport.base import as_bytes

Described = Mapping[str, Mapping[str, Any]]


def among(entries: Sequence[Entry], shards: Shards) -> list[Entry]:
    return [it for it in entries if not it.is_buffer and not shards.parameters[it.name].requires_grad]


def note(entries: Sequence[Entry], shards: Shards, optimizers: Sequence[Optimizer]) -> list[int | None]:
    """This rank's term of each sum, or None for a parameter that was trained before it was frozen."""
    return [
        None
        if any(optimizer.state.get(shards.parameters[entry.name]) for optimizer in optimizers)
        else _bit_sum(entry.part)
        for entry in entries
    ]


def describe(entries: Sequence[Entry], notes: Sequence[Sequence[Any]]) -> Described:
    """Those that no rank has trained, from every rank's `note`."""
    return {
        entry.keys[0]: {"dtype": str(entry.part.local.dtype), "shape": entry.part.shape, "sum": sum(terms)}
        for entry, *terms in zip(entries, *notes, strict=True)
        if None not in terms
    }


def check_nothing_is_lost(folder: Path, left_out: Described) -> None:
    if left_out and (text := index.sealed_text(folder)):
        items = index.decode(text, folder)
        if lost := [name for name in left_out if ("model", name) in items]:
            raise RunError(
                f"The checkpoint at {folder} has weights that frozen=False leaves out, so saving over it "
                f"would lose them:{listed(lost)}\nPass another path, or frozen=True."
            )


def differences(entries: Sequence[Entry], saved: Described) -> list[str]:
    shapes = {entry.keys[0]: entry.part.shape for entry in entries}
    return [
        f"{name} was frozen with shape {list(facts['shape'])}, and the model "
        + (f"has {list(shapes[name])}" if name in shapes else "lacks it")
        for name, facts in saved.items()
        if shapes.get(name) != facts["shape"]
    ]


def warn_if_changed(folder: Path, now: Described, saved: Described) -> None:
    if changed := [
        name for name, it in now.items() if it["dtype"] == saved[name]["dtype"] and it != saved[name]
    ]:
        warn(
            f"{folder} was saved with frozen=False, and these parameters that it leaves out had other values "
            f"then:{listed(changed)}\nTo go on with that run, load the same base weights before it."
        )


def _bit_sum(part: Part) -> int:
    word = torch.int16 if part.local.itemsize > 1 else torch.uint8
    own = blocks(part) if part.replica == 0 else ()
    return int(sum(as_bytes(part.view(block).contiguous()).view(word).sum() for block in own))
