"""The releases of torch and of the trainer libraries that shardfx supports."""

from __future__ import annotations

import importlib
import re

from shardfx.compiler.errors import ShardfxError, warn

# The oldest and newest minor versions that are tested. pyproject.toml has the bounds that pip enforces.
SUPPORTED = {
    "torch": ("2.11", "2.16"),
    "transformers": ("5.27", "5.27"),
    "accelerate": ("1.16", "1.16"),
    "trl": ("1.20", "1.21"),
    "lightning": ("2.6", "2.6"),
}


class UnsupportedVersion(ShardfxError, ImportError):
    """A library is older than any release that shardfx supports."""


def require_supported(*libraries: str) -> None:
    """Raise if one of the libraries is too old, and warn if it is newer than any that was tested."""
    for library in libraries:
        installed, (oldest, newest) = importlib.import_module(library).__version__, SUPPORTED[library]
        supported = oldest if oldest == newest else f"{oldest} to {newest}"
        problem = f"shardfx supports {library} {supported}, but {installed} is installed."
        fix = f'pip install "{library}=={newest}.*"'
        if _minor(installed) < _minor(oldest):
            raise UnsupportedVersion(f"{problem} Upgrade it: {fix}")
        if _minor(installed) > _minor(newest):
            warn(f"{problem} shardfx relies on its internals, so if anything fails, go back: {fix}")


def _minor(version: str) -> list[int]:
    """Return the major and minor number, so that a nightly or vendor build counts as its release."""
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
