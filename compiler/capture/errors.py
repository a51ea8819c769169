"""The form of the errors that capture raises."""

from __future__ import annotations

import linecache

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import Origin


class ValueDependentShape(CompileError):
    """An op's result has a shape that depends on the values in a tensor."""


class NotLayerDrop(CompileError):
    """A branch on a random draw does something other than skip one module."""


class PlacedError(CompileError):
    """A `CompileError` whose message already has the user's file and line."""

    reason: CompileError | None = None  # the original error, whose type tells capture whether to try again


def untraceable(message: str) -> CompileError:
    """Return the error for code that the per-rank view may run eagerly instead."""
    error = CompileError(message)
    error.is_untraceable = True
    return error


def refusal(origin: Origin, message: str | CompileError) -> PlacedError:
    """Return an error that quotes the user's line between the problem and the fix.

    `message` states the problem in its first sentence, and the fix in the rest.
    """
    problem, _, fix = str(message).partition(". ")
    place = f"{origin.file}:{origin.line}: " if origin.file else ""
    source = linecache.getline(origin.file, origin.line).strip()
    lines = [f"{place}in {origin.module or 'the top module'}: {problem}", source and f"    {source}", fix]
    placed = PlacedError("\n".join(filter(None, lines)))
    placed.reason = message if isinstance(message, CompileError) else None
    return placed
