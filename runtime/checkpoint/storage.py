"""Files and folders on a mounted file system or behind an fsspec URL, with one interface.

Saving, loading and exporting use only these operations, which object stores support too. A file is written
once, from start to end, and only `move_to` replaces a file that a reader may open. Every failure is an
`OSError`.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Self, TypeVar

from shardfx.compiler.errors import RunError

# NFS and mounted buckets remember for up to a minute that a name did not exist.
LOOKUP_CACHE_SECONDS = 65.0
_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)

Result = TypeVar("Result")


def locate(path: str | os.PathLike[str]) -> Location:
    """Return the location that a path or URL names. This does not access the storage."""
    text = os.fspath(path)
    # Python decodes the bytes of a file name that are not UTF-8 to U+DC80..U+DCFF, so those are valid.
    if invalid := re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise RunError(f"The path {text!r} has {invalid[0]!r}, which no file name can have. Remove it.")
    # pathlib turns s3://bucket into s3:/bucket, which would be a local folder.
    if match := re.match(r"([a-z][a-z0-9+]+):/(?!/)", text):
        raise RunError(
            f"{text} looks like a URL that has lost a slash. Pass it as a string that starts with "
            f"{match[1]}://, not as a Path."
        )
    if "://" not in text or text.startswith("file://"):
        return LocalPath(os.path.join(os.getcwd(), os.path.expanduser(text.removeprefix("file://"))))
    try:
        import fsspec

        filesystem, inner_path = fsspec.core.url_to_fs(text)
    except (ImportError, ValueError) as error:
        raise RunError(
            f"Cannot open {text}: {error}. URLs need fsspec and its package for that protocol. For s3://, "
            "run: pip install 'shardfx[s3]'"
        ) from error
    return RemotePath(text.rstrip("/"), filesystem, inner_path.rstrip("/"))


@dataclass(frozen=True)
class Location(ABC):
    """A file or folder that may or may not exist."""

    text: str  # an absolute path or a URL

    def __str__(self) -> str:
        return self.text

    @property
    def name(self) -> str:
        return os.path.basename(self.text.rstrip("/"))

    def __truediv__(self, name: str) -> Self:
        return replace(self, text=os.path.join(self.text, name))

    @property
    def parent(self) -> Self:
        return replace(self, text=os.path.dirname(self.text.rstrip("/")))

    @abstractmethod
    def names(self) -> list[str]:
        """Return the names in this folder, or an empty list if this is not a folder."""

    @abstractmethod
    def size(self) -> int | None:
        """Return the file's size in bytes, or None if this is not a file."""

    def is_file(self) -> bool:
        return self.size() is not None

    @abstractmethod
    def read(self, start: int = 0, length: int | None = None) -> bytes:
        """Return all of the file, or up to `length` bytes from `start`."""

    @abstractmethod
    def make_folder(self) -> None:
        """Create this folder and its parents, unless they exist."""

    @abstractmethod
    def create(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Open a new file for writing. Its contents are durable when the block ends."""

    def write(self, data: bytes) -> None:
        with self.create() as stream:
            stream.write(data)

    @abstractmethod
    def move_to(self, target: Self) -> None:
        """Rename this file. A reader of `target` sees all of the old file or all of this one."""

    @abstractmethod
    def copy_to(self, target: Self) -> None:
        """Make this file available under a second, new name."""

    @abstractmethod
    def delete(self) -> None:
        """Delete this file if it exists."""

    def wait_until_visible(self, timeout: float) -> bool:
        """Return whether this host sees a file, or a folder with files, that another host just made."""
        deadline = time.monotonic() + min(timeout, LOOKUP_CACHE_SECONDS)
        while not (self.is_file() or self.names()):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.2)
        return True


class LocalPath(Location):
    """A location on a mounted file system."""

    def names(self) -> list[str]:
        try:
            return self._look_up(os.listdir)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def size(self) -> int | None:
        try:
            with self._open("rb") as stream:
                return stream.seek(0, os.SEEK_END)
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        with self._open("rb") as stream:
            stream.seek(start)
            return stream.read(-1 if length is None else length)

    def make_folder(self) -> None:
        os.makedirs(self.text, exist_ok=True)

    @contextlib.contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        with self._open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())

    def move_to(self, target: Self) -> None:
        """This also renames a folder, on file systems that can."""
        self.parent._sync()
        try:
            os.replace(self.text, target.text)
        except OSError as error:
            if error.errno not in _UNSUPPORTED or not self.is_file():
                raise
            # A bucket that is mounted without renaming uploads a file in one piece when it is closed.
            self._copy_bytes(target)
            self.delete()
        target.parent._sync()

    def copy_to(self, target: Self) -> None:
        try:
            os.link(self.text, target.text)
        except FileExistsError:
            raise
        except OSError:  # the file system has no hard links
            self._copy_bytes(target)

    def delete(self) -> None:
        Path(self.text).unlink(missing_ok=True)

    def _copy_bytes(self, target: Self) -> None:
        with self._open("rb") as source, target.create() as copy:
            shutil.copyfileobj(source, copy)

    def _open(self, mode: str) -> IO[bytes]:
        return self._look_up(lambda path: open(path, mode))

    def _look_up(self, operation: Callable[[str], Result]) -> Result:
        """Run an operation on the path, and repeat it while a stale lookup cache hides the path."""
        deadline = time.monotonic() + LOOKUP_CACHE_SECONDS
        while True:
            try:
                return operation(self.text)
            except FileNotFoundError:
                if not _is_listed(Path(self.text)) or time.monotonic() > deadline:
                    raise
            time.sleep(0.1)

    def _sync(self) -> None:
        """Make this folder's entries durable. Network file systems may refuse, and do it by themselves."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.text, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def _is_listed(path: Path) -> bool:
    """Return whether the parent's listing has `path`. Listing also refreshes the host's lookup cache."""
    try:
        return path.name in os.listdir(path.parent) and not path.is_symlink()
    except FileNotFoundError:
        return _is_listed(path.parent)
    except OSError:
        return False


@dataclass(frozen=True)
class RemotePath(Location):
    """A location behind an fsspec URL."""

    filesystem: Any
    path: str  # as `filesystem` names it

    def __truediv__(self, name: str) -> Self:
        return replace(self, text=f"{self.text}/{name}", path=f"{self.path}/{name}")

    @property
    def parent(self) -> Self:
        return replace(self, text=self.text.rpartition("/")[0], path=self.path.rpartition("/")[0])

    def names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._request():
            paths = [path.strip("/") for path in self.filesystem.ls(self.path, detail=False)]
            return [path.rpartition("/")[2] for path in paths if path != self.path.strip("/")]
        return []

    def size(self) -> int | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), self._request():
            info = self.filesystem.info(self.path)
            return int(info["size"]) if info["type"] == "file" else None
        return None

    def read(self, start: int = 0, length: int | None = None) -> bytes:
        byte_range = {} if length is None else {"start": start, "end": start + length}
        with self._request():
            return bytes(self.filesystem.cat_file(self.path, **byte_range))

    def make_folder(self) -> None:
        with self._request():
            # fsspec would also create a bucket whose name is mistyped.
            if self.filesystem.exists(self.path.partition("/")[0] or "/"):
                self.filesystem.makedirs(self.path, exist_ok=True)

    @contextlib.contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        with self._request(), self.filesystem.open(self.path, "wb") as stream:
            yield stream

    def move_to(self, target: Self) -> None:
        with self._request():
            if not self._copy_on_server(target):
                self.filesystem.mv(self.path, target.path)
        self.delete()

    def copy_to(self, target: Self) -> None:
        with self._request():
            if not self._copy_on_server(target):
                with self.filesystem.open(self.path, "rb") as source, target.create() as copy:
                    shutil.copyfileobj(source, copy)

    def _copy_on_server(self, target: Self) -> bool:
        """Return False if the protocol cannot copy. Such a protocol, like SFTP, can rename instead."""
        try:
            self.filesystem.cp_file(self.path, target.path)
        except NotImplementedError:
            return False
        return True

    def delete(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._request():
            self.filesystem.rm_file(self.path)

    @contextlib.contextmanager
    def _request(self) -> Iterator[None]:
        """Forget cached listings, which other ranks make stale, and report any error as an `OSError`."""
        self.filesystem.invalidate_cache()
        try:
            yield
        except (OSError, RunError):
            raise
        except Exception as error:
            raise OSError(f"{type(error).__name__}: {error}") from error
