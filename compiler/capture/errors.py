"""The form of the errors that capture raises."""

from __future__ import annotations

import linecache

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import Origin


class PlacedError(CompileError):
    """A `CompileError` that already says where."""


def refusal(origin: Origin, message: str) -> PlacedError:
    """`message` is the problem in one sentence and then the fix. The user's line goes between them."""
    problem, _, fix = message.partition(". ")
    place = f"{origin.file}:{origin.line}: " if origin.file else ""
    source = linecache.getline(origin.file, origin.line).strip()
    lines = [f"{place}in {origin.module or 'the top module'}: {problem}", source and f"    {source}", fix]
    return PlacedError("\n".join(filter(None, lines)))
