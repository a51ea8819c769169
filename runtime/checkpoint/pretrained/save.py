"""Exports a sharded model as a Hugging Face folder. Rank 0 gathers, writes and drops one tensor at a time."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.disk import Disk
from shardfx.runtime.checkpoint.parts import Entry, entries_of, other_state, part_of
from shardfx.runtime.checkpoint.pretrained import adapters, libraries
from shardfx.runtime.checkpoint.pretrained.publish import Staging
from shardfx.runtime.checkpoint.pretrained.writer import Writer, split_into_files
from shardfx.runtime.checkpoint.storage import LocalPath, Location
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.model.gather import assemble
from shardfx.runtime.model.members import parameters_of
from shardfx.runtime.model.shards import Shards


def save_safetensors(path: Location, shards: Shards, module: str, max_file_bytes: int) -> None:
    world = shards.world
    with world.roll_call("save_safetensors") as roll:
        shards.check_before_saving(roll)
        if not isinstance(max_file_bytes, int) or max_file_bytes < 1:
            raise RunError(f"max_file_bytes must be a positive int, not {max_file_bytes!r}.")
        modules = dict(shards.model.named_modules(remove_duplicate=False))
        if module not in modules:
            children = ", ".join(dict(shards.model.named_children()))
            raise RunError(f"The model has no submodule {module}. It has {children}.")
        advice = "Pass the same arguments on every rank."
        roll.facts.append(
            Facts("would save different things", advice, {"folder": path.name, "module": module})
        )
    model, disk = modules[module], Disk(world, "save_safetensors", path)
    with contextlib.ExitStack() as on_failure:
        staging = None
        with disk.working():
            if world.rank == 0:
                if isinstance(path, LocalPath) and not os.path.exists(path.text):
                    on_failure.callback(_ignoring_os_errors, Path(path.text).rmdir)
                stem = adapters.STEM if adapters.has_adapters(model) else libraries.file_stem(model)
                staging = Staging(path, stem, disk.progress)
                on_failure.callback(staging.clean_up)
        if adapters.has_adapters(model):
            _write_adapters(staging, model, shards, disk)
            weight_map, total_bytes = dict[str, str](), 0
        else:
            weight_map, total_bytes = _write_model(staging, model, shards, max_file_bytes, disk)
        # From here on, the hidden files may be the only complete copy. The next export cleans up.
        on_failure.pop_all()
    with disk.working():
        if staging:
            staging.publish(
                weight_map, total_bytes, libraries.is_from_transformers(model) and bool(weight_map)
            )


def gather_on_rank_0(shards: Shards, entry: Entry) -> torch.Tensor:
    """Return the full tensor in host memory on rank 0, and a meta tensor elsewhere. All ranks must call."""
    if entry.is_buffer:
        return entry.meta if shards.world.rank else entry.tensor.detach().cpu()
    with shards.world.guard(f"gathering {entry.name}"):
        full = assemble(shards, entry.tensor.sharding.name, entry.part.local, 0)  # type: ignore[attr-defined]
    return entry.meta if full is None else full


def _write_model(
    staging: Staging | None, model: nn.Module, shards: Shards, max_file_bytes: int, disk: Disk
) -> tuple[dict[str, str], int]:
    """Write the config and the weights. Return the file that holds each tensor, and their total size."""
    with contextlib.ExitStack() as stack:
        with disk.working():
            own_entries = entries_of(model, shards.world)
            others = {
                key: value for key, value in other_state(model, own_entries).items() if value is not None
            }
            for key, value in others.items():
                if not isinstance(value, torch.Tensor):
                    raise RunError(
                        f"{key} is not a tensor, so safetensors cannot store it. Use shardfx.save."
                    )
                own_entries.append(Entry(key, (key,), value, part_of(value, shards.world), True))
            entries = {key: entry for entry in own_entries for key in libraries.keys_on_disk(entry, model)}
            if not entries:
                raise RunError("The module has no parameters or buffers to export.")
            groups = libraries.conversions(model, {key: entry.meta for key, entry in entries.items()})
            # The widest dtypes come first, so that every tensor is aligned in its file.
            groups.sort(key=lambda group: -min((meta.itemsize for meta in group.made.values()), default=0))
            metas = {name: meta for group in groups for name, meta in group.made.items()}
            weight_map = split_into_files(metas, libraries.file_stem(model), max_file_bytes)
            if staging:
                _stage_output(staging, lambda folder: libraries.write_config(model, folder))
                files: dict[Location, dict[str, torch.Tensor]] = {}
                for name, meta in metas.items():
                    files.setdefault(staging.file(weight_map[name]), {})[name] = meta
                writer = Writer(files, disk.progress)
                stack.callback(_ignoring_os_errors, writer.close)
        for group in groups:
            gathered = {key: gather_on_rank_0(shards, entries[key]) for key in group.keys}
            with disk.working():
                if staging:
                    gathered = group.convert(gathered)
                    for name in group.made:
                        writer.write(name, gathered[name])
            del gathered
    return weight_map, sum(meta.nbytes for meta in metas.values())


def _write_adapters(staging: Staging | None, model: Any, shards: Shards, disk: Disk) -> None:
    """Have PEFT save the adapters, from a model in which only the tensors that it saves are gathered."""
    entries = {entry.name: entry for entry in entries_of(model, shards.world) if not entry.is_buffer}
    added = adapters.adapter_names(model, list(entries.values()))
    values = {
        name: gather_on_rank_0(shards, entry) if name in added else entry.meta
        for name, entry in entries.items()
    }
    with shards.world.roll_call("save_safetensors") as roll:
        if staging:
            with _holding(model, values):
                state = model.state_dict(keep_vars=True)
                saved = [
                    tensor
                    for name in model.peft_config
                    for tensor in adapters.select(model, state, name).values()
                ]
                saved_ids = set(map(id, saved))
                # PEFT also saves some weights of the base model, such as resized embeddings.
                roll.note = [
                    name for name, own in model.named_parameters() if own.is_meta and id(own) in saved_ids
                ]
    values |= {name: gather_on_rank_0(shards, entries[name]) for name in roll.notes[0]}
    with disk.working():
        if staging:
            with _holding(model, values):
                _stage_output(staging, lambda folder: model.save_pretrained(str(folder)))


def _stage_output(staging: Staging, write: Callable[[Path], object]) -> None:
    """Let a library write to a local folder, and add the files to the export."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for file in sorted(Path(folder).rglob("*")):
            if file.is_file():
                staging.add(file.relative_to(folder).as_posix(), file.read_bytes())


@contextlib.contextmanager
def _holding(model: nn.Module, values: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Temporarily replace the model's sharded parameters with plain tensors."""
    members = parameters_of(model)
    originals = {name: member.get() for name, member in members.items()}
    try:
        for name, value in values.items():
            members[name].set(nn.Parameter(value, originals[name].requires_grad))
        yield
    finally:
        for name, parameter in originals.items():
            members[name].set(parameter)


def _ignoring_os_errors(action: Callable[[], object]) -> None:
    with contextlib.suppress(OSError):
        action()
