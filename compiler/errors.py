"""The errors that users see. This module does not import torch."""

from __future__ import annotations

import itertools
import sys
import traceback
import warnings
from collections.abc import Sequence


class ShardfxError(Exception):
    """The base of every error that shardfx raises on purpose."""


class SpecError(ShardfxError):
    """A mistake in a spec, with its file, line and column, which count from 1."""

    def __init__(self, message: str, file: str = "<spec>", line: int = 1, column: int = 1) -> None:
        super().__init__(message)
        self.file, self.line, self.column = file, line, column


class CompileError(ShardfxError):
    """The model cannot be compiled so that it gives the results of a single process."""

    mixes_samples = False  # whether it is refused only because it cannot run in microbatches
    is_untraceable = False  # whether the model's code is refused only because a trace cannot follow it


class RunError(ShardfxError):
    """A call failed at run time, for example because ranks disagree or one stopped answering."""


class ShardfxWarning(UserWarning):
    """Something that is correct, but probably slower than the user meant, or not what they meant."""


def warn(message: str) -> None:
    """A `ShardfxWarning` at the line that called shardfx."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    inside = itertools.takewhile(
        lambda name: name.partition(".")[0] in ("shardfx", "torch", "contextlib"), names
    )
    warnings.warn(message, ShardfxWarning, stacklevel=1 + len(list(inside)))


def first_few(items: Sequence[str], count: int) -> list[str]:
    """For a message: the items, or the first `count` and the number of the others."""
    return [*items] if len(items) <= count + 1 else [*items[:count], f"and {len(items) - count} more"]
