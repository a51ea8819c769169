"""Checkpoints and pretrained weights. Every rank must make each call, and all raise if it fails on one."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from shardfx.compiler.errors import RunError
from shardfx.model import ShardedModel
from shardfx.runtime.checkpoint import folder
from shardfx.runtime.checkpoint import load as loading
from shardfx.runtime.checkpoint import save as saving
from shardfx.runtime.checkpoint.pretrained import load as pretrained
from shardfx.runtime.checkpoint.pretrained import save as exporting
from shardfx.runtime.model.init_weights import empty_weights as empty_weights
from shardfx.step_cache import StepCache

Optimizers = Optimizer | Sequence[Optimizer] | None


def save(
    path: str | os.PathLike[str],
    sharded: ShardedModel,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    frozen: bool = True,
    check_copies: bool = True,
) -> None:
    """Write a torch.distributed.checkpoint folder. One that is there stays whole until the new one is.

    Args:
        path: A folder on a file system that all hosts share.
        sharded: Its weights, its buffers and the state of its random ops are saved.
        optimizer: One, or a list. Their state and settings are saved.
        extra: JSON-like data, such as the step number or a scheduler's state dict. Rank 0's is saved.
        frozen: If False, leave out the parameters that need no gradient and have no optimizer state.
        check_copies: If False, save the lowest rank's copy of a replicated tensor even if others differ.
    """
    steps = _steps_of("save", path, sharded)
    random, optimizers = {"seed": steps.seed, "counter": steps.counter}, _listed(optimizer)
    saving.save(
        Path(path), steps.shards, optimizers, random, extra, with_frozen=frozen, check_copies=check_copies
    )


def has_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether a run should resume from `path`. It needs no other rank.

    False for a folder that has only other files, or what a killed first save left. True for a damaged
    checkpoint, so that `load` says what is wrong and the run does not start over.
    """
    return folder.has_checkpoint(Path(path))


def load(path: str | os.PathLike[str], sharded: ShardedModel, optimizer: Optimizers = None) -> Any:
    """Restore what `save` wrote, under any spec and world size, and give its `extra`.

    A checkpoint that is damaged, or is of another model or optimizer, is refused before anything changes.
    """
    steps = _steps_of("load", path, sharded)
    random, extra = loading.load(Path(path), steps.shards, _listed(optimizer))
    steps.seed, steps.counter = random["seed"], random["counter"]
    return extra


def save_safetensors(
    path: str | os.PathLike[str], sharded: ShardedModel, *, module: str = "", max_file_bytes: int = 5 * 10**9
) -> None:
    """Write a folder that `from_pretrained` loads, gathering a tensor at a time. Of PEFT, the adapters.

    Args:
        path: A folder that rank 0 sees. Earlier weights in it are replaced, and other files stay.
        sharded: Its weights and buffers are saved, with its config if it is from transformers or diffusers.
        module: Save only this submodule, as a model of its own.
        max_file_bytes: A bigger model goes into several files, with an index.
    """
    steps = _steps_of("save_safetensors", path, sharded)
    exporting.save_safetensors(Path(path), steps.shards, module, max_file_bytes)


def load_safetensors(
    path: str | os.PathLike[str], sharded: ShardedModel, *, strict: bool = True
) -> list[str]:
    """Read a safetensors file or a Hugging Face model folder, each rank reading only its shards.

    Args:
        path: A file, an index, or a folder with either.
        sharded: The model to fill. It may have been built under `empty_weights`.
        strict: If False, tensors that the files lack stay as they are, as a new head or adapters must.

    Returns:
        The names of the model's tensors that the files lack.
    """
    steps = _steps_of("load_safetensors", path, sharded)
    return pretrained.load_safetensors(Path(path), steps.shards, strict)


def _listed(optimizer: Optimizers) -> list[Any]:
    return (
        [] if optimizer is None else list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    )


def _steps_of(call: str, path: object, sharded: object) -> StepCache:
    if not isinstance(path, str | os.PathLike) or not isinstance(sharded, ShardedModel):
        raise RunError(
            f"shardfx.{call} takes a path and then what shardfx.compile returned, not a "
            f"{type(path).__name__} and a {type(sharded).__name__}."
        )
    if not os.fspath(path) or "://" in str(path):
        raise RunError(f"shardfx.{call} takes a path on a mounted file system, not {path!r}.")
    return sharded._steps
