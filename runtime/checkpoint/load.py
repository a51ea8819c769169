"""Restores a checkpoint on any mesh. Nothing changes until every rank has found it undamaged and matching."""

from __future__ import annotations

import functools
import itertools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from shardfx.compiler.errors import RunError, warn
from shardfx.compiler.ir.tensor_classes import is_packed
from shardfx.runtime.checkpoint import background, frozen, optimizer_state
from shardfx.runtime.checkpoint.disk import Disk
from shardfx.runtime.checkpoint.generators import global_generators
from shardfx.runtime.checkpoint.index import Key
from shardfx.runtime.checkpoint.job import Job, qualified, slot
from shardfx.runtime.checkpoint.parts import Entry, listed, part_of
from shardfx.runtime.checkpoint.pretrained.adapters import mark_restored
from shardfx.runtime.checkpoint.reader import Reader
from shardfx.runtime.checkpoint.storage import locate
from shardfx.runtime.checkpoint.values import restored
from shardfx.runtime.checkpoint.write import rank_key
from shardfx.runtime.model.tensor import ShardedTensor
from shardfx.runtime.optimizer.distributed import DistributedOptimizer

_SAME_ARGUMENTS = "would load different things", "Pass the same arguments on every rank."
# shardfx 0.1 kept this prefix in the names of a model that torch.compile had wrapped.
_COMPILED = "_orig_mod."


def load(path: str, job: Job, *, generators: bool, check_frozen: bool, weights: bool = True) -> Any:
    """Restore a job and return its `extra`. With `weights=False`, leave the models alone and return None."""
    world = job.world
    with world.consistency_check("load") as check:
        background.wait_for_previous()
        for shards in job.shards:
            shards.check_before_loading(check)
        folder = locate(path)
        check.require(*_SAME_ARGUMENTS, job.describe() | {"check_frozen": str(check_frozen)})
    with (disk := Disk(world, "load", folder)).working():
        reader = Reader(folder, disk.progress)
        if not any(name.startswith(_COMPILED) for _, name in job.entries):
            reader.drop_prefix(_COMPILED)
        left_out = {reader.name(name): record for name, record in reader.get("frozen", default={}).items()}
        entries = {key: entry for key, entry in job.entries.items() if qualified(*key) not in left_out}
        if _is_from_0_1(reader):  # which did not save a quantized weight's scales
            entries = {
                key: entry
                for key, entry in entries.items()
                if key in reader.items or not is_packed(entry.tensor)
            }
        other_keys = list(job.other_state())
        differences = _model_differences(reader, job, entries, other_keys)
        differences += frozen.shape_differences(job, left_out) + _optimizer_differences(reader, job)
        if differences:
            raise RunError(
                f"The checkpoint at {folder} does not fit, so nothing was "
                f"loaded:{listed(differences)}\nBuild the model and the optimizer as they were. To load "
                "only the weights, leave the optimizer out."
            )
    with world.consistency_check("load") as check:
        check.require(*_SAME_ARGUMENTS, {"checkpoint": reader.digest})
    if not weights:
        entries, other_keys = {}, []
    elif check_frozen:
        frozen.check_values(folder, job, left_out)

    # Read everything but the weights, and verify those. Every byte is verified by at least one rank.
    with disk.working():
        optimizers = {key: _read_optimizer(reader, job, key) for key in job.optimizers}
        per_rank = _PerRankValues(reader, job)
        other_state = {key: per_rank.own(key) for key in other_keys if key in reader.items}
        generator_states = per_rank.generator_states() if generators else {}
        extra, random_states = None, {}
        if weights:
            extra = restored(per_rank.own(("extra",)), functools.partial(_read_extra_tensor, reader, job))
            random_states = {key: reader.value(key) for key in job.random if (key,) in reader.items}
            reader.check(reader.chunks_to_verify(world.rank, world.size))
        reader.check(chunk for key, entry in entries.items() for chunk in reader.chunks_for(entry.part, key))
    per_rank.warn_if_lost()

    with disk.working():
        for name, optimizer in job.optimizers.items():
            optimizer_state.restore(job, optimizer, *optimizers[name])
        try:
            for key, entry in entries.items():
                reader.fill(entry.part, key)
        except RunError as error:
            raise RunError(f"Loading was interrupted, so the model is only partly loaded. {error}") from None
        _load_other_state(job, other_state)
        for name, state in generator_states.items():
            global_generators(world.device)[name].set_state(state)
    _mark_written([entry.tensor for entry in entries.values()])
    for name, state in random_states.items():
        job.random[name].seed, job.random[name].counter = state["seed"], state["counter"]
    return extra


def _is_from_0_1(reader: Reader) -> bool:
    return ("data_shards",) not in reader.items


def _mark_written(tensors: list[torch.Tensor]) -> None:
    """Record writes that went straight to the local shards, where the sharded tensors cannot see them."""
    # A new version is also what makes a tensor from the meta device count as filled.
    torch.autograd.graph.increment_version(tensors)
    for tensor in tensors:
        if isinstance(tensor, ShardedTensor):
            tensor.lineage.root.restart(tensor.sharding.new_lineage())
    mark_restored(tensor for tensor in tensors if tensor.requires_grad)


class _PerRankValues:
    """Chooses this rank's version of the values that each rank saved for itself."""

    def __init__(self, reader: Reader, job: Job) -> None:
        self._reader, self._job = reader, job
        self._saved_shards = reader.get("data_shards", default=[])
        self._differing = {key[2:] for key in reader.items if key[0] == "ranks"}
        self._lost: list[str] = []

    def own(self, key: Key) -> Any:
        """Return what this rank saved, or what rank 0 saved if the number of ranks has changed."""
        world = self._job.world
        if len(self._saved_shards) == world.size:
            return self._of_rank(world.rank, key)
        if key in self._differing:
            self._lost.append(".".join(key))
        return self._of_rank(0, key)

    def generator_states(self) -> dict[str, Any]:
        """Return this rank's states. Ranks that share a data shard must keep drawing the same numbers."""
        world, shards = self._job.world, list(self._job.data_shards)
        source: int | None = world.rank
        if shards != self._saved_shards:
            shard = shards[world.rank]
            source = self._saved_shards.index(shard) if shard in self._saved_shards else None
        keys = {name: ("generators", name) for name in global_generators(world.device)}
        # A new data shard keeps its own seed, rather than repeat another shard's numbers.
        return {
            name: self._of_rank(source or 0, key)
            for name, key in keys.items()
            if key in self._reader.items and (source is not None or key not in self._differing)
        }

    def warn_if_lost(self) -> None:
        if self._lost:
            warn(
                f"The {len(self._saved_shards)} ranks that saved {self._reader.folder} had different values "
                "for the following. The number of ranks has changed, so every rank gets rank "
                f"0's:{listed(self._lost)}"
            )

    def _of_rank(self, rank: int, key: Key) -> Any:
        own_key = rank_key(rank, key)
        return self._reader.value(*(own_key if own_key in self._reader.items else key))


def _model_differences(
    reader: Reader, job: Job, entries: Mapping[Key, Entry], other_keys: list[Key]
) -> list[str]:
    items = reader.items
    count = reader.get("model_count", default=1)
    if count != len(job.models):
        return [f"the number of models was {count}, and is now {len(job.models)}; pass None for one to skip"]
    tensor_keys = [(key[0], name) for key, entry in entries.items() for name in entry.keys]
    # shardfx 0.1 saved only the values of `get_extra_state`.
    required = tensor_keys + [
        key for key in other_keys if key[1].endswith("_extra_state") or not _is_from_0_1(reader)
    ]
    differences = [f"{qualified(*key)} is not in the checkpoint" for key in required if key not in items]
    unused = sorted({key for key in items if key[0] in job.modules} - {*tensor_keys, *other_keys})
    differences += [f"{qualified(*key)} is not in the model" for key in unused]
    differences += [
        f"{qualified(*key)} was saved as a parameter or buffer, and is neither in the model"
        for key in other_keys
        if key in items and items[key].dtype
    ]
    for key, entry in entries.items():
        name, part = qualified(*key), entry.part
        if (item := items.get(key)) is None:
            continue
        both_float = item.dtype and item.dtype.is_floating_point and part.local.is_floating_point()
        if item.shape != part.shape:
            differences.append(
                f"{name} was saved with shape {list(item.shape)}, and now has {list(part.shape)}"
            )
        elif item.dtype != part.local.dtype and not both_float:
            differences.append(f"{name} was saved as {item.dtype}, and is now {part.local.dtype}")
        untied = [alias for alias in entry.keys if items.get((key[0], alias), item) != item]
        differences += [f"{alias} is tied to {name} in the model, but was not when saved" for alias in untied]
    return differences


def _optimizer_differences(reader: Reader, job: Job) -> list[str]:
    saved = next(
        count for count in itertools.count() if (slot("optimizer", count), "class") not in reader.items
    )
    if job.optimizers and not saved:
        return ["it was saved without an optimizer"]
    if job.optimizers and saved != len(job.optimizers):
        return [f"the number of optimizers was {saved}, and is now {len(job.optimizers)}"]
    differences = []
    for number, (key, optimizer) in enumerate(job.optimizers.items()):
        kind, groups = reader.value(key, "class"), _groups(reader, key)
        which = f"at place {number} of the list, " if saved > 1 else ""
        differences += [which + text for text in optimizer_state.differences(job, optimizer, kind, groups)]
    return differences


def _groups(reader: Reader, optimizer_slot: str) -> list[dict[str, Any]]:
    groups = reader.value(optimizer_slot, "param_groups")
    return [group | {"params": [*map(reader.name, group["params"])]} for group in groups]


def _read_optimizer(reader: Reader, job: Job, optimizer_slot: str) -> tuple[Any, Any, Any]:
    """Return the groups, the state by parameter, and the global state.

    A rank also gets the state of other stages' parameters, because all ranks must take the same path in a
    step.
    """
    state: dict[str, dict[str, Any]] = {}
    optimizer = job.optimizers[optimizer_slot]
    for key, item in reader.items.items():
        if key[:2] != (optimizer_slot, "state"):
            continue
        name, field = key[2:]
        if item.dtype is None:
            value = reader.value(*key)
        elif item.sharded:
            # State that had its parameter's dtype follows the parameter to a new one.
            parameter, saved_dtype = job.parameters[name], reader.items[job.parameter_keys[name]].dtype
            value = _read_tensor(
                reader, job, key, parameter, parameter.dtype if item.dtype == saved_dtype else item.dtype
            )
        else:
            value = _read_tensor(reader, job, key, None, item.dtype)
        if isinstance(optimizer, DistributedOptimizer) and not item.sharded:
            value = optimizer.distribution.keep_on_owner(optimizer, job.parameters[name], field, value)
        state.setdefault(name, {})[field] = value
    return _groups(reader, optimizer_slot), state, reader.get(optimizer_slot, "global_state", default={})


def _read_extra_tensor(reader: Reader, job: Job, placeholder: Mapping[str, Any]) -> torch.Tensor:
    key, parameter = placeholder["key"], job.parameters.get(placeholder["like"])
    if key is not None:
        return _read_tensor(reader, job, key, parameter, reader.items[key].dtype)
    if parameter is None:
        raise RunError(
            f"extra holds {placeholder['like']}, which was left out as frozen. Load that model too."
        )
    return parameter.detach()


def _read_tensor(
    reader: Reader, job: Job, key: Key, like: torch.Tensor | None, dtype: torch.dtype | None
) -> torch.Tensor:
    """Return a saved tensor, sharded as the parameter `like` is, or else replicated in host memory."""
    if like is None:
        tensor = torch.empty(reader.items[key].shape, dtype=dtype, device="cpu")
    else:
        tensor = torch.empty_like(like.detach(), dtype=dtype)
    reader.fill(part_of(tensor, job.world), key)
    return tensor


def _load_other_state(job: Job, values: Mapping[Key, Any]) -> None:
    for model_slot, model in job.modules.items():
        if state := OrderedDict((key[1], value) for key, value in values.items() if key[0] == model_slot):
            # Modules read their format's version from an attribute of the state dict.
            vars(state).update(vars(model.state_dict(keep_vars=True)))
            model.load_state_dict(state, strict=False)
