"""The frozen parameters that a checkpoint leaves out.

The checkpoint lists each with its dtype, its shape and the sum of its bits. That sum is the same under every
layout, so loading can check that the model has the same frozen weights as when it was saved.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardfx.compiler.errors import RunError, warn
from shardfx.runtime.checkpoint import index
from shardfx.runtime.checkpoint.index import Key
from shardfx.runtime.checkpoint.job import Job, qualified
from shardfx.runtime.checkpoint.parts import Entry, Part, blocks, listed
from shardfx.runtime.checkpoint.storage import Location
from shardfx.runtime.transport.base import as_bytes

Keep = Callable[[torch.Tensor], bool]
Described = Mapping[str, Mapping[str, Any]]


def must_be_saved(job: Job, entry: Entry, keep: Keep) -> bool:
    """Whether this rank needs the entry saved. A frozen parameter with optimizer state was once trained."""
    if entry.is_buffer or entry.tensor.requires_grad or keep(entry.tensor):
        return True
    return any(optimizer.state.get(entry.tensor) for optimizer in job.optimizers.values())


def bit_sum(part: Part) -> torch.Tensor:
    """Return this rank's term of a tensor's sum of bits, on the tensor's device."""
    word = torch.int16 if part.local.itemsize > 1 else torch.uint8
    total = torch.zeros((), dtype=torch.int64, device=part.local.device)
    if part.replica == 0:
        for block in blocks(part):
            total = total + as_bytes(part.view(block).contiguous()).view(word).sum()
    return total


def check_nothing_is_lost(folder: Location, left_out: Mapping[Key, object]) -> None:
    if left_out and (text := index.sealed_text(folder)):
        items = index.decode(text, folder)
        if lost := [qualified(*key) for key in left_out if key in items]:
            raise RunError(
                f"The checkpoint at {folder} has frozen weights that this save leaves out, so saving over it "
                f"would lose them:{listed(lost)}\nPass another path, or frozen=True."
            )


def shape_differences(job: Job, saved: Described) -> list[str]:
    shapes = {qualified(*key): entry.part.shape for key, entry in job.entries.items()}
    return [
        f"{name} was frozen with shape {list(record['shape'])}, and the model "
        + (f"has {list(shapes[name])}" if name in shapes else "lacks it")
        for name, record in saved.items()
        if shapes.get(name) != record["shape"] and (name.rpartition("/")[0] or "model") in job.modules
    ]


def check_values(folder: Location, job: Job, saved: Described) -> None:
    """Raise on all ranks if a parameter that was left out now has other values than when it was saved."""
    with job.world.consistency_check("load") as check:
        unfilled = {id(shards.parameters.get(name)) for shards in job.shards for name in shards.unfilled()}
        entries = {
            qualified(*key): entry for key, entry in job.entries.items() if id(entry.tensor) not in unfilled
        }
        names = [name for name in saved if name in entries]
        converted = [name for name in names if saved[name]["dtype"] != str(entries[name].tensor.dtype)]
        names = [name for name in names if saved[name]["dtype"] == str(entries[name].tensor.dtype)]
        check.payload = [int(bit_sum(entries[name].part)) for name in names]
    if changed := [
        name for name, *terms in zip(names, *check.payloads, strict=True) if sum(terms) != saved[name]["sum"]
    ]:
        raise RunError(
            f"{folder} leaves out these frozen parameters, and they had other values when it was saved, so "
            f"nothing was loaded:{listed(changed)}\nLoad the same base weights first. To use this checkpoint "
            "with other base weights, pass check_frozen=False to shardfx.load."
        )
    if converted:
        warn(
            f"{folder} leaves out these frozen parameters. They had another dtype when it was saved, so "
            f"shardfx cannot check that they are the same weights:{listed(converted)}"
        )
