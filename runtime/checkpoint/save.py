"""Collects what each rank must write for a checkpoint, and writes it now or in the background."""

from __future__ import annotations

import itertools
import uuid
from dataclasses import replace
from typing import Any

from shardfx.compiler.torch_private import local_shard
from shardfx.runtime.checkpoint import background, frozen, index, optimizer_state
from shardfx.runtime.checkpoint.disk import Disk
from shardfx.runtime.checkpoint.generators import global_generators
from shardfx.runtime.checkpoint.index import Key
from shardfx.runtime.checkpoint.job import Job
from shardfx.runtime.checkpoint.parts import Part, part_of
from shardfx.runtime.checkpoint.storage import locate
from shardfx.runtime.checkpoint.values import PLACEHOLDER, check_depth, plain
from shardfx.runtime.checkpoint.write import Contents, write
from shardfx.runtime.model.tensor import ShardedTensor

_SAME_ARGUMENTS = (
    "would save different things",
    "Pass the same arguments on every rank, and optimizers over all stages' parameters.",
)


def save(
    path: str,
    job: Job,
    extra: Any,
    *,
    keep_frozen: frozen.Keep,
    check_copies: bool,
    in_background: bool,
    extra_per_rank: bool = True,
) -> background.BackgroundSave | None:
    """Save a job. With `extra_per_rank=False`, only rank 0's plain values of `extra` are kept."""
    world = job.world
    with world.consistency_check("save") as check:
        background.wait_for_previous()
        check_depth(extra, "extra")
        parameters = list(job.parameters.values())
        state = [
            [optimizer.state.get(parameter) for parameter in parameters]
            for optimizer in job.optimizers.values()
        ]
        # The first model also checks the sharded tensors that belong to no compiled model.
        for shards, others in itertools.zip_longest(job.shards, [(state, extra, parameters)]):
            shards.check_before_saving(check, others, copies=check_copies)
        location = locate(path)
        settings = {"path": path, "check_copies": str(check_copies), "background": str(in_background)}
        check.require(*_SAME_ARGUMENTS, settings | job.describe() | _describe_groups(job))
        check.require(*_SAME_ARGUMENTS, {"tensors": str(len(job.entries))})
        check.payload = "".join(
            "01"[frozen.must_be_saved(job, entry, keep_frozen)] for entry in job.entries.values()
        )
    left_out = {
        key for key, *verdicts in zip(job.entries, *check.payloads, strict=True) if "1" not in verdicts
    }
    with world.consistency_check("save") as check:
        contents = Contents(check_copies)
        _add_models(contents, job, left_out)
        _add_optimizers(contents, job)
        placeholders = _add_extra(contents, job, extra, extra_per_rank)
        check.require(*_SAME_ARGUMENTS, {"the sharded tensors in extra": ascii(placeholders)})
        for name, generator in global_generators(world.device).items():
            contents.per_rank["generators", name] = plain(
                generator.get_state(), f"The state of {name}'s generator"
            )
        if world.rank == 0:
            contents.values["format_version",] = index.VERSION
            contents.values["model_count",] = len(job.models)
            contents.values["data_shards",] = list(job.data_shards)
            for key, random in job.random.items():
                contents.values[key,] = {"seed": random.seed, "counter": random.counter}
        if in_background:
            snapshot = background.HostCopy(contents, world)
        check.payload = uuid.uuid4().hex if in_background and world.rank == 0 else None
    if in_background:
        return background.BackgroundSave(snapshot, location, world, check.payloads[0])
    write(contents, location, world, Disk(world, "save", location))
    return None


def _describe_groups(job: Job) -> dict[str, str]:
    return {
        f"{name} in {slot}": f"group {number}"
        for slot, optimizer in job.optimizers.items()
        for number, names in enumerate(optimizer_state.names_by_group(job, optimizer))
        for name in names
    }


def _add_models(contents: Contents, job: Job, left_out: set[Key]) -> None:
    differing = {
        id(buffer) for shards in job.shards if shards.keeps_own_buffers for buffer in shards.model.buffers()
    }
    for key, entry in job.entries.items():
        if key in left_out:
            contents.frozen[key] = entry.meta, frozen.bit_sum(entry.part)
        else:
            part = entry.part
            if id(entry.tensor) in differing:  # saved as if only rank 0 had it
                part = replace(part, region=None if job.world.rank else part.region, replica=0, replicas=1)
            contents.parts[key] = part
            contents.aliases.update({(key[0], alias): key for alias in entry.keys[1:]})
    for key, value in job.other_state().items():
        contents.per_rank[key] = plain(value, key[1])


def _add_optimizers(contents: Contents, job: Job) -> None:
    for slot, optimizer in job.optimizers.items():
        settings = optimizer_state.settings_of(job, optimizer)
        global_state = optimizer_state.global_state_of(optimizer)
        if job.world.rank == 0:
            contents.values[slot, "param_groups"] = settings
            contents.values[slot, "class"] = type(optimizer).__name__
            if global_state:
                contents.values[slot, "global_state"] = global_state
        for (name, key), value in optimizer_state.state_of(job, optimizer).items():
            (contents.parts if isinstance(value, Part) else contents.values)[slot, "state", name, key] = value


def _add_extra(contents: Contents, job: Job, extra: Any, per_rank: bool) -> list[dict[str, Any]]:
    """Add `extra`, whose sharded tensors are saved like parameters. Return their placeholders."""
    sharded = {name: tensor for name, tensor in job.parameters.items() if isinstance(tensor, ShardedTensor)}
    # The first model with a sharding is the one that it was made for. A deep copy of that model shares it.
    names_by_sharding = {id(tensor.sharding): name for name, tensor in reversed(sharded.items())}
    names_by_shard = {id(local_shard(tensor)): name for name, tensor in sharded.items()}
    placeholders: list[dict[str, Any]] = []

    def add(tensor: ShardedTensor) -> Any:
        like = names_by_shard.get(id(local_shard(tensor))) or names_by_sharding.get(id(tensor.sharding))
        if like is None and tensor.sharding.replicated:
            return local_shard(tensor).detach()
        key, is_saved = ("extra_tensors", str(len(placeholders))), True
        if like is None or id(local_shard(tensor)) not in names_by_shard:
            contents.parts[key] = part_of(tensor, job.world)
        elif is_saved := job.parameter_keys[like] in contents.parts:
            contents.aliases[key] = job.parameter_keys[like]  # the parameter itself, as in a state dict
        placeholders.append({PLACEHOLDER: "sharded", "key": key if is_saved else None, "like": like})
        return placeholders[-1]

    value = plain(extra, "extra", add)
    if job.world.rank == 0 or (per_rank and value is not None):
        contents.per_rank["extra",] = value
    return placeholders
