"""A checkpoint's folder, which at every moment holds the old checkpoint or the new one, whole.

A save has an ID, which is in the names of its files. It begins by making an empty file, its ticket, and it
commits by writing the index into the ticket and renaming that. So whoever deletes a ticket knows that its
save will never commit, and that its files may go. That clears away killed saves and keeps two jobs apart,
with no lock that a frozen job could hold or a network file system ignore.
"""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint import index
from shardfx.runtime.checkpoint.index import INDEX_FILE

# Nothing else in the folder is ever deleted.
_OUR_FILES = re.compile(r"shardfx-([0-9a-f]{12})-\d+\.(distcp|json|tmp)")


@dataclass(frozen=True)
class Draft:
    """A save that is under way. Only rank 0 begins, commits and abandons it."""

    target: Path
    id: str
    in_place: bool  # otherwise it is written beside `target`, which appears only once it holds a checkpoint

    @classmethod
    def begin(cls, target: Path) -> Draft:
        """Any save to `target` that is still under way loses to this one."""
        if target.exists() and not target.is_dir():
            raise RunError(f"{target} is a file, and a checkpoint is a folder. Pass another path.")
        if is_foreign(target):
            raise RunError(
                f"{target} holds a checkpoint that shardfx did not write, and saving would destroy it. Pass "
                "another path, or move that checkpoint."
            )
        draft = cls(target, uuid.uuid4().hex[:12], target.exists())
        draft.folder.mkdir(parents=True, exist_ok=True)
        for other in _files_by_save(draft.folder):
            _ticket(draft.folder, other).unlink(missing_ok=True)
        _sweep(draft.folder)
        draft.ticket.touch(exist_ok=False)
        return draft

    @property
    def folder(self) -> Path:
        return self.target if self.in_place else self.target.with_name(f".{self.target.name}.partial")

    @property
    def ticket(self) -> Path:
        return _ticket(self.folder, self.id)

    def file(self, rank: int, suffix: str) -> Path:
        return self.folder / f"shardfx-{self.id}-{rank}.{suffix}"

    def commit(self, encoded_index: bytes) -> None:
        # "r+", so that a ticket which another save has deleted is not made again.
        with durable(self.ticket, "r+b") as stream:
            stream.write(encoded_index)
        sync(self.folder)
        os.replace(self.ticket, self.folder / INDEX_FILE)
        sync(self.folder)
        if not self.in_place:
            os.replace(self.folder, self.target)
            sync(self.target.parent)
        _sweep(self.target)

    def abandon(self) -> None:
        """Give a full disk its space back."""
        with contextlib.suppress(OSError):
            self.ticket.unlink()
        _sweep(self.folder)


def has_checkpoint(folder: Path) -> bool:
    """Also true of one that is damaged or another tool's, so that a run does not start over beside it."""
    if folder.is_file() or (folder / INDEX_FILE).exists():
        return True
    matches = [_OUR_FILES.fullmatch(file.name) for file in folder.glob("*.distcp")]
    return any(not match or not _ticket(folder, match[1]).exists() for match in matches)


def is_foreign(folder: Path) -> bool:
    """Whether it has the files of another tool that writes torch's format, and no sound index of ours."""
    ours = [bool(_OUR_FILES.fullmatch(file.name)) for file in folder.glob("*.distcp")]
    suspect = not all(ours) or (not ours and (folder / INDEX_FILE).exists())
    return suspect and not index.sealed_text(folder)


@contextlib.contextmanager
def durable(file: Path, mode: str = "xb") -> Iterator[BinaryIO]:
    with file.open(mode) as stream:
        yield stream  # type: ignore[misc]
        stream.flush()
        os.fsync(stream.fileno())


def sync(folder: Path) -> None:
    # Some network file systems refuse this, and order their renames by themselves.
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _ticket(folder: Path, save_id: str) -> Path:
    return folder / f"shardfx-{save_id}-0.tmp"


def _files_by_save(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for file in folder.glob("shardfx-*"):
        if match := _OUR_FILES.fullmatch(file.name):
            found.setdefault(match[1], []).append(file)
    return found


def _sweep(folder: Path) -> None:
    """Delete the files that no save needs. If that fails, the next save tries again."""
    with contextlib.suppress(OSError):
        # Tickets first and the index second: a save that commits in between is then seen in one of them.
        ended = [
            file
            for save_id, files in _files_by_save(folder).items()
            if not _ticket(folder, save_id).exists()
            for file in files
        ]
        indexed = (folder / INDEX_FILE).exists()
        text = index.sealed_text(folder) if indexed else ""
        # Beside an index that cannot be read, any file might be needed.
        if text or not indexed:
            needed = set(re.findall(r'"(shardfx-[^"]+)"', text))
            for file in ended:
                if file.name not in needed:
                    file.unlink(missing_ok=True)
