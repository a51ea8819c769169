"""Commits a save so that its folder holds the old checkpoint or the new one, complete, at every moment.

Each save has an ID, which is part of its files' names. It creates an empty ticket file, writes its data,
writes its index under a temporary name, checks that the ticket still exists, and moves the index into place.
A new save deletes the tickets and then the temporary indexes of all others, which therefore can never commit.
This cleans up after killed saves and keeps two jobs apart. It needs no lock, which a frozen job could hold
forever, and no atomic rename, which object stores lack.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import uuid
from collections.abc import Collection
from dataclasses import dataclass, replace

from shardfx.compiler.errors import RunError
from shardfx.runtime.checkpoint import index
from shardfx.runtime.checkpoint.index import INDEX_FILE
from shardfx.runtime.checkpoint.storage import LocalPath, Location

# No other file in the folder is ever deleted.
_OUR_FILES = re.compile(r"shardfx-([0-9a-f]{12})-\d+\.(distcp|json|tmp|index)")
_TICKET, _TEMPORARY_INDEX = "tmp", "index"


@dataclass(frozen=True)
class Draft:
    """A save in progress. Only rank 0 begins, commits and abandons it."""

    target: Location
    id: str
    in_place: bool  # otherwise it is written beside `target`, which appears only once it is complete

    @classmethod
    def begin(cls, target: Location) -> Draft:
        """Start a save, and cancel any other save to `target` that is still in progress."""
        if target.is_file():
            raise RunError(f"{target} is a file, and a checkpoint is a folder. Pass another path.")
        if is_foreign(target):
            raise RunError(
                f"{target} holds a checkpoint that shardfx did not write, and saving would destroy it. Pass "
                "another path, or move that checkpoint."
            )
        if isinstance(target, LocalPath):
            target = LocalPath(os.path.realpath(target.text))
        draft = cls(target, uuid.uuid4().hex[:12], in_place=not _make_partial_folder(target))
        folder = draft.folder
        folder.make_folder()
        draft.ticket.write(b"")
        for other in _saves(folder).keys() - {draft.id}:
            _file(folder, other, 0, _TICKET).delete()
        committing = [
            other
            for other, names in _saves(folder).items()
            if any(name.endswith(_TEMPORARY_INDEX) for name in names)
        ]
        for other in committing:
            _file(folder, other, 0, _TEMPORARY_INDEX).delete()
        # An object store may still be copying such an index, so its data stays until this save commits.
        _sweep(folder, spare=committing)
        return draft

    @property
    def folder(self) -> Location:
        return self.target if self.in_place else _partial_folder(self.target)

    @property
    def ticket(self) -> Location:
        return self.file(0, _TICKET)

    def file(self, rank: int, suffix: str) -> Location:
        return _file(self.folder, self.id, rank, suffix)

    def check_not_cancelled(self) -> None:
        if not self.ticket.is_file():
            raise RunError(
                f"Another job began to save to {self.target} during this save, so this one was dropped. A "
                "checkpoint at that path is intact. End one of the jobs, or give each its own path."
            )

    def commit(self, encoded_index: bytes) -> None:
        temporary = self.file(0, _TEMPORARY_INDEX)
        temporary.write(encoded_index)
        self.check_not_cancelled()
        temporary.move_to(self.folder / INDEX_FILE)
        if not self.in_place:
            self._move_into_place()
        with contextlib.suppress(OSError):
            replace(self, in_place=True).ticket.delete()
        _sweep(self.target)
        if isinstance(self.target, LocalPath):
            _delete_partial_folder(self.target)

    def abandon(self) -> None:
        """Delete what a failed save has written, so that a full disk gets its space back."""
        with contextlib.suppress(OSError):
            self.file(0, _TEMPORARY_INDEX).delete()
            _delete_unless_indexed(
                self.folder,
                [name for name in _saves(self.folder).get(self.id, []) if name != self.ticket.name],
            )
            # Without an index, only the ticket tells a slow rank's late file from a damaged checkpoint.
            if (self.folder / INDEX_FILE).is_file():
                self.ticket.delete()

    def _move_into_place(self) -> None:
        try:
            self.folder.move_to(self.target)
        except OSError:
            # The script has put other files into the target meanwhile, or this folder cannot be renamed.
            self.check_not_cancelled()
            self.target.make_folder()
            replace(self, in_place=True).ticket.write(b"")
            data_files = [name for name in _saves(self.folder)[self.id] if _is_data_file(name)]
            for name in [*data_files, INDEX_FILE]:
                (self.folder / name).move_to(self.target / name)


def has_checkpoint(folder: Location) -> bool:
    """Whether `folder` has a checkpoint.

    A damaged one or another tool's counts too, so that a run does not start over beside it.
    """
    names = folder.names()
    if INDEX_FILE in names or (not names and folder.is_file()):
        return True
    data_files = [_OUR_FILES.fullmatch(name) for name in names if _is_data_file(name)]
    has_ticket = any(_OUR_FILES.fullmatch(name) and name.endswith(_TICKET) for name in names)
    return not all(data_files) or (bool(data_files) and not has_ticket)


def is_foreign(folder: Location) -> bool:
    """Return whether the folder has another tool's files in torch's format, and no valid index of ours."""
    names = folder.names()
    ours = [bool(_OUR_FILES.fullmatch(name)) for name in names if _is_data_file(name)]
    is_suspect = not all(ours) or (not ours and INDEX_FILE in names)
    return is_suspect and not index.sealed_text(folder)


def _is_data_file(name: str) -> bool:
    return name.endswith(".distcp") and not name.startswith("._")  # macOS adds ._NAME files


def _partial_folder(target: Location) -> Location:
    return target.parent / f".{target.name}.partial"


def _make_partial_folder(target: Location) -> bool:
    """Create the folder beside a new target, and return True, if the file system can rename folders."""
    if not isinstance(target, LocalPath) or os.path.exists(target.text):
        return False
    (probe := target.parent / f".{target.name}.probe").make_folder()
    try:
        os.replace(probe.text, _partial_folder(target).text)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.rmdir(probe.text)
        return error.errno in (errno.ENOTEMPTY, errno.EEXIST)  # an earlier save has made it
    return True


def _delete_partial_folder(target: Location) -> None:
    """Delete what saves that began before `target` existed have left beside it, and so cancel them."""
    folder = _partial_folder(target)
    with contextlib.suppress(OSError):
        for name in sorted(folder.names(), key=lambda name: not name.endswith(_TICKET)):
            if name == INDEX_FILE or _OUR_FILES.fullmatch(name):
                (folder / name).delete()
        os.rmdir(folder.text)


def _file(folder: Location, save_id: str, rank: int, suffix: str) -> Location:
    return folder / f"shardfx-{save_id}-{rank}.{suffix}"


def _saves(folder: Location) -> dict[str, list[str]]:
    """Return the names of our files in the folder, by the ID of their save."""
    saves: dict[str, list[str]] = {}
    for name in folder.names():
        if match := _OUR_FILES.fullmatch(name):
            saves.setdefault(match[1], []).append(name)
    return saves


def _sweep(folder: Location, spare: Collection[str] = ()) -> None:
    """Delete the files that no save needs. If that fails, the next save tries again."""
    with contextlib.suppress(OSError):
        # Tickets are read before the index, so a save that commits in between is seen in one of them.
        ended = [
            name
            for save_id, names in _saves(folder).items()
            if save_id not in spare and not _file(folder, save_id, 0, _TICKET).is_file()
            for name in names
        ]
        _delete_unless_indexed(folder, ended)


def _delete_unless_indexed(folder: Location, names: Collection[str]) -> None:
    has_index = (folder / INDEX_FILE).is_file()
    text = index.sealed_text(folder) if has_index else ""
    # If the index is damaged, any file might be needed to repair it.
    if text or not has_index:
        for name in sorted(set(names) - set(re.findall(r'"(shardfx-[^"]+)"', text))):
            (folder / name).delete()
