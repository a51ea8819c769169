"""Tracks which of a Trainer's checkpoint folders are complete, and deletes older ones only when safe."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import rotate_checkpoints, sort_checkpoints

from shardfx.compiler.errors import RunError, warn
from shardfx.runtime.cluster.world import World

# A folder has this file until all its other files are written. transformers uses the name for the same thing.
INCOMPLETE = "checkpoint-is-incomplete.txt"


def is_complete(folder: Path) -> bool:
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return not (folder / INCOMPLETE).exists()


def mark_incomplete(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / INCOMPLETE).write_text("This checkpoint is still being written, or its job was killed.\n")


def finish(folder: Path, limit: int | None, best: str | None) -> None:
    """Mark a checkpoint as complete, and only then delete those beyond `save_total_limit`."""
    (folder / INCOMPLETE).unlink(missing_ok=True)
    if limit:
        # The leftovers of a killed job must not count towards the limit.
        for other in sort_checkpoints(str(folder.parent)):
            if Path(other, INCOMPLETE).exists():
                shutil.rmtree(other, ignore_errors=True)
        rotate_checkpoints(str(folder.parent), limit, best, use_mtime=True)


def to_resume_from(requested: Any, output_dir: str) -> Any:
    """Resolve `resume_from_checkpoint`, skipping the checkpoints that a killed job left incomplete."""
    if not requested or (requested is not True and is_complete(Path(requested))):
        return requested
    folders = [
        Path(name)
        for name in sort_checkpoints(output_dir if requested is True else str(Path(requested).parent))
    ]
    # Scripts often pass what `get_last_checkpoint` returns.
    if requested is not True and folders[-1:] != [Path(requested)]:
        if Path(requested, INCOMPLETE).exists():
            raise RunError(
                f"{requested} is incomplete, because its job was killed. Resume from another checkpoint."
            )
        return requested
    if not folders:
        return requested
    latest = next(filter(is_complete, reversed(folders)), None)
    if latest is None:
        raise RunError(
            f"There is no complete checkpoint in {folders[-1].parent}: the job was killed while it wrote "
            f"{folders[-1].name}. Start without resume_from_checkpoint."
        )
    if latest != folders[-1]:
        warn(f"{folders[-1]} is incomplete, so training resumes from {latest}.")
    return str(latest)


class SaveOnSigterm(transformers.TrainerCallback):  # type: ignore[misc]
    """Implements `enable_jit_checkpoint` for ranks that get the signal at different times.

    transformers' own callback saves at once on the rank that got the signal, but a sharded save needs all
    ranks.
    """

    def __init__(self, original: Any, world: Callable[[], World]) -> None:
        self._original, self._world = original, world

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        manager = self._original.jit_manager
        with self._world().consistency_check("checking for SIGTERM") as check:
            check.payload = manager.is_checkpoint_requested
        if any(check.payloads):
            manager.is_checkpoint_requested = control.should_evaluate = False
            control.should_save = control.should_training_stop = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._original.on_train_end(*args, **kwargs)
