"""Exports a sharded model as a Hugging Face folder. Rank 0 gathers, writes and drops one tensor at a time."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint.disk import Disk, explaining_os_errors
from shardfx.runtime.checkpoint.parts import Entry, entries_of, other_state, part_of
from shardfx.runtime.checkpoint.pretrained import adapters, libraries
from shardfx.runtime.checkpoint.pretrained.publish import Staging
from shardfx.runtime.checkpoint.pretrained.writer import split_into_files
from shardfx.runtime.checkpoint.reader import Reader
from shardfx.runtime.checkpoint.storage import LocalPath, Location
from shardfx.runtime.cluster.world import World
from shardfx.runtime.model.members import parameters_of, substituted
from shardfx.runtime.model.shards import Shards
from shardfx.runtime.model.tensor import ShardedTensor

DEFAULT_FILE_BYTES = 5 * 10**9


def save_safetensors(path: Location, shards: Shards, module: str, max_file_bytes: int) -> None:
    world = shards.world
    with world.consistency_check("save_safetensors") as check:
        shards.check_before_gathering(check)
        if not isinstance(max_file_bytes, int) or max_file_bytes < 1:
            raise RunError(f"max_file_bytes must be a positive int, not {max_file_bytes!r}.")
        modules = dict(shards.model.named_modules(remove_duplicate=False))
        if module not in modules:
            children = ", ".join(dict(shards.model.named_children()))
            raise RunError(f"The model has no submodule {module}. It has {children}.")
        arguments = {"folder": path.name, "module": module}
        check.require("would save different things", "Pass the same arguments on every rank.", arguments)
    model, disk = modules[module], Disk(world, "save_safetensors", path)
    with contextlib.ExitStack() as on_failure:
        staging = None
        with disk.working():
            export = None if adapters.has_adapters(model) else _ModelExport(model, world, max_file_bytes)
            if world.rank == 0:
                if isinstance(path, LocalPath) and not os.path.exists(path.text):
                    on_failure.callback(_ignoring_os_errors, Path(path.text).rmdir)
                staging = Staging(path, export.stem if export else adapters.STEM, disk.progress)
                on_failure.callback(staging.clean_up)
        if export:
            export.write(staging, lambda entry: gather_on_rank_0(shards, entry), disk.working)
        else:
            _write_adapters(staging, model, shards, disk)
        # From here on, the hidden files may be the only complete copy. The next export cleans up.
        on_failure.pop_all()
    with disk.working():
        if staging:
            staging.publish()


def plan_export_from_checkpoint(path: Location, shards: Shards, checkpoint: Location) -> Callable[[], None]:
    """Return a function that exports the weights in `checkpoint`, which must have all of the model's.

    That function needs no other rank, so rank 0 can call it from a thread while training goes on.
    """
    export = _ModelExport(shards.model, shards.world, DEFAULT_FILE_BYTES)

    def read(reader: Reader, entry: Entry) -> torch.Tensor:
        key = ("model", entry.keys[0])
        if reader.items[key].dtype is None:
            return torch.as_tensor(reader.value(*key))
        full = torch.empty_like(entry.meta, device="cpu")
        reader.fill(part_of(full, shards.world), key)
        return full

    def run() -> None:
        with explaining_os_errors("save_safetensors", path):
            reader, staging = Reader(checkpoint, lambda: None), Staging(path, export.stem, lambda: None)
            export.write(staging, functools.partial(read, reader), contextlib.nullcontext)
            staging.publish()

    return run


def gather_on_rank_0(shards: Shards, entry: Entry) -> torch.Tensor:
    """Return the full tensor in host memory on rank 0, and a meta tensor elsewhere. All ranks must call."""
    if entry.is_buffer:
        return entry.meta if shards.world.rank else entry.tensor.detach().cpu()
    assert isinstance(entry.tensor, ShardedTensor)
    full = entry.tensor.sharding.gather_to_host(entry.part.local, 0)
    return entry.meta if full is None else full


class _ModelExport:
    """The config files of a model without adapters, and the plan for its weights files."""

    def __init__(self, model: nn.Module, world: World, max_file_bytes: int) -> None:
        entries = entries_of(model, world)
        for key, value in other_state(model, entries).items():
            if isinstance(value, torch.Tensor):
                entries.append(Entry(key, (key,), value, part_of(value, world), is_buffer=True))
            elif value is not None:
                raise RunError(f"{key} is not a tensor, so safetensors cannot store it. Use shardfx.save.")
        self._entries = {key: entry for entry in entries for key in libraries.keys_on_disk(entry, model)}
        if not self._entries:
            raise RunError("The module has no parameters or buffers to export.")
        self._groups = libraries.conversions(model, {key: entry.meta for key, entry in self._entries.items()})
        # The widest dtypes come first, so that every tensor is aligned in its file.
        self._groups.sort(
            key=lambda group: -min((meta.itemsize for meta in group.outputs.values()), default=0)
        )
        self.stem, self._is_transformers = libraries.file_stem(model), libraries.is_from_transformers(model)
        metas = {name: meta for group in self._groups for name, meta in group.outputs.items()}
        self._files = split_into_files(metas, self.stem, max_file_bytes)
        self._configs = {} if world.rank else _output_of(functools.partial(libraries.write_config, model))

    def write(
        self,
        staging: Staging | None,
        full_tensor: Callable[[Entry], torch.Tensor],
        working: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """Write the files on the rank that has `staging`. File operations run inside `working()`."""
        with contextlib.ExitStack() as stack:
            with working():
                if staging:
                    staging.add(self._configs)
                    writer = staging.add_weights(self._files, self._is_transformers)
                    stack.callback(_ignoring_os_errors, writer.close)
            for group in self._groups:
                tensors = {key: full_tensor(self._entries[key]) for key in group.keys}
                with working():
                    if staging:
                        tensors = group.convert(tensors)
                        for name in group.outputs:
                            writer.write(name, tensors[name])
                del tensors


def _write_adapters(staging: Staging | None, model: Any, shards: Shards, disk: Disk) -> None:
    """Have PEFT save the adapters, from a model in which only the tensors that it saves are gathered."""
    entries = {entry.name: entry for entry in entries_of(model, shards.world) if not entry.is_buffer}
    added = adapters.adapter_names(model, list(entries.values()))
    values = {
        name: gather_on_rank_0(shards, entry) if name in added else entry.meta
        for name, entry in entries.items()
    }
    with shards.world.consistency_check("save_safetensors") as check:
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
                check.payload = [
                    name
                    for name, weight in model.named_parameters()
                    if weight.is_meta and id(weight) in saved_ids
                ]
    values |= {name: gather_on_rank_0(shards, entries[name]) for name in check.payloads[0]}
    with disk.working():
        if staging:
            with _holding(model, values):
                staging.add(_output_of(lambda folder: model.save_pretrained(str(folder))))


def _output_of(write: Callable[[Path], object]) -> dict[str, bytes]:
    """Let a library write to a temporary local folder, and return the files by their relative paths."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def _holding(model: nn.Module, values: Mapping[str, torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Temporarily replace the model's sharded parameters with plain tensors."""
    pairs = [(member, values[name]) for name, member in parameters_of(model).items()]
    return substituted([(member, nn.Parameter(value, member.get().requires_grad)) for member, value in pairs])


def _ignoring_os_errors(action: Callable[[], object]) -> None:
    with contextlib.suppress(OSError):
        action()
