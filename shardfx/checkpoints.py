"""Checkpoints and pretrained weights. Every rank must make each call, and all raise if it fails on one."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import torch
from torch import nn
from torch.optim import Optimizer

from shardfx.compiler.errors import RunError
from shardfx.compiler.torch_private import unwrap_compiled
from shardfx.model import ShardedModel
from shardfx.runtime.checkpoint import draft
from shardfx.runtime.checkpoint import load as loading
from shardfx.runtime.checkpoint import save as saving
from shardfx.runtime.checkpoint.background import BackgroundSave as BackgroundSave
from shardfx.runtime.checkpoint.background import wait_for_previous
from shardfx.runtime.checkpoint.disk import explaining_os_errors
from shardfx.runtime.checkpoint.job import Job, slot
from shardfx.runtime.checkpoint.pretrained import load as pretrained
from shardfx.runtime.checkpoint.pretrained import save as exporting
from shardfx.runtime.checkpoint.storage import locate
from shardfx.runtime.model.init_weights import empty_weights as empty_weights
from shardfx.runtime.model.shards import Shards
from shardfx.runtime.model.wrapper import ModelWrapper

PathLike = str | os.PathLike[str]
Optimizers = Optimizer | Sequence[Optimizer] | None
Frozen = bool | Callable[[torch.Tensor], bool]


@overload
def save(
    path: PathLike,
    sharded: ShardedModel | Sequence[nn.Module],
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    background: Literal[True],
    frozen: Frozen = True,
    check_copies: bool = True,
) -> BackgroundSave: ...


@overload
def save(
    path: PathLike,
    sharded: ShardedModel | Sequence[nn.Module],
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    background: bool = False,
    frozen: Frozen = True,
    check_copies: bool = True,
) -> BackgroundSave | None: ...


def save(
    path: PathLike,
    sharded: ShardedModel | Sequence[nn.Module],
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    background: bool = False,
    frozen: Frozen = True,
    check_copies: bool = True,
) -> BackgroundSave | None:
    """Write a checkpoint. One that is already at `path` stays intact until the new one is complete.

    Args:
        path: A folder that all hosts share, or an fsspec URL such as `s3://bucket/run`.
        sharded: What `shardfx.compile` returned, or a list of models that includes at least one of those.
        optimizer: An optimizer, or a list of them. Each may hold parameters of several of the models.
        extra: Other state, such as the step number, a scheduler's state dict or sharded tensors.
        background: Copy the state to host memory, and write it while training goes on.
        frozen: If False, leave out the parameters that need no gradient and have no optimizer state. A
            function is called with each such parameter, and returns whether to save it.
        check_copies: If False, save the lowest rank's copy of a replicated tensor even if others differ.

    Returns:
        With `background`, an object whose `wait()` blocks until the checkpoint is complete. Otherwise None.
    """
    job = job_of("save", sharded, optimizer)
    return saving.save(
        _checked_path("save", path),
        job,
        extra,
        keep_frozen=frozen if callable(frozen) else lambda _: bool(frozen),
        check_copies=check_copies,
        in_background=background,
    )


def has_checkpoint(path: PathLike) -> bool:
    """Return whether a run should resume from `path`. Any rank may call this by itself.

    This is False for a folder that has only other files, or the leftovers of a first save that was killed. It
    is True for a damaged checkpoint, so that `load` says what is wrong and the run does not start over.
    """
    location = locate(_checked_path("has_checkpoint", path))
    wait_for_previous(report=False)
    with explaining_os_errors("has_checkpoint", location):
        return draft.has_checkpoint(location)


def load(
    path: PathLike,
    sharded: ShardedModel | Sequence[nn.Module | None],
    optimizer: Optimizers = None,
    *,
    generators: bool = True,
    check_frozen: bool = True,
) -> Any:
    """Restore what `save` wrote, under any spec and world size, and return its `extra`.

    A checkpoint that is damaged, or is of another model or optimizer, is refused before anything changes.

    Args:
        path: The folder or URL.
        sharded: The model, or the list of models in the order in which they were saved. None skips one.
        optimizer: The optimizer, or the list of them. Leave it out to load only the weights.
        generators: If False, leave the global random number generators as they are.
        check_frozen: If False, accept other values for the frozen parameters that the checkpoint left out.
    """
    job = job_of("load", sharded, optimizer)
    return loading.load(_checked_path("load", path), job, generators=generators, check_frozen=check_frozen)


def save_safetensors(
    path: PathLike,
    sharded: ShardedModel,
    *,
    module: str = "",
    max_file_bytes: int = exporting.DEFAULT_FILE_BYTES,
) -> None:
    """Export the weights as a folder that `from_pretrained` loads. For a PEFT model, export the adapters.

    Args:
        path: A folder that rank 0 sees, or an fsspec URL. Earlier weights are replaced, and other files stay.
        sharded: The model. If it is from transformers or diffusers, its config is written too.
        module: The name of a submodule to export as a model of its own.
        max_file_bytes: A larger model is split into several files, with an index.
    """
    shards = _shards_of("save_safetensors", sharded)
    folder = locate(_checked_path("save_safetensors", path))
    exporting.save_safetensors(folder, shards, module, max_file_bytes)


def load_safetensors(
    path: PathLike, sharded: ShardedModel, *, strict: bool = True, rename: pretrained.Rename | None = None
) -> list[str]:
    """Load pretrained weights, or a PEFT adapter. Each rank reads only its own shards.

    Args:
        path: A Hugging Face folder, an index, a safetensors file or a `pytorch_model.bin`. It may be a URL.
        sharded: The model to fill. It may have been built under `empty_weights`.
        strict: If False, the files may lack tensors, such as those of a new head, or have extra ones.
        rename: A function from a name in the files to the name to load it under, or to None to skip it.

    Returns:
        The names of the model's tensors that the files did not fill.
    """
    shards = _shards_of("load_safetensors", sharded)
    location = locate(_checked_path("load_safetensors", path))
    return pretrained.load_safetensors(location, shards, strict, rename)


def job_of(call: str, sharded: Any, optimizer: Any) -> Job:
    """Check the models and the optimizers that `shardfx.save` or `shardfx.load` was given."""
    models = list(map(unwrap_compiled, sharded if isinstance(sharded, list | tuple) else [sharded]))
    steps = {
        slot("random", number): model._steps
        for number, model in enumerate(models)
        if isinstance(model, ShardedModel)
    }
    if not steps or not all(model is None or isinstance(model, nn.Module) for model in models):
        kinds = ", ".join(type(model).__name__ for model in models) or "an empty list"
        raise RunError(
            f"shardfx.{call} takes a path and then what shardfx.compile returned, or a list of modules that "
            f"includes one of those. It got {kinds}."
        )
    if call == "save" and None in models:
        raise RunError(
            "The list of models for shardfx.save has None in it. Only shardfx.load can skip a model."
        )
    if not isinstance(optimizer, list | tuple):
        optimizer = [] if optimizer is None else [optimizer]
    modules = [model._model if isinstance(model, ModelWrapper) else model for model in models]
    data_shards = next(iter(steps.values())).inputs.indices
    return Job(modules, [compiled.shards for compiled in steps.values()], optimizer, data_shards, steps)


def _shards_of(call: str, sharded: object) -> Shards:
    sharded = unwrap_compiled(sharded)
    if not isinstance(sharded, ShardedModel):
        raise RunError(
            f"shardfx.{call} takes a path and then what shardfx.compile returned, not a "
            f"{type(sharded).__name__}."
        )
    return sharded._steps.shards


def _checked_path(call: str, path: object) -> str:
    if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)):
        raise RunError(
            f"shardfx.{call} takes a path or a URL first, not "
            f"{path if isinstance(path, str) else type(path).__name__!r}."
        )
    return str(text)
