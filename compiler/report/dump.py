"""Write a graph to a folder, for reading what a pass did."""

from __future__ import annotations

import os
from pathlib import Path

from torch import fx

from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.edit import with_hints
from shardfx.compiler.ir.printing import listing
from shardfx.compiler.report.draw.dot import to_dot
from shardfx.compiler.report.draw.overview import overview


def write_dump(folder: str | os.PathLike[str], index: int, pass_name: str, graph: fx.Graph) -> None:
    """Write `03-name.txt`, which lists every node, and `03-name.dot`, which draws an overview."""
    texts = {"txt": listing(graph), "dot": to_dot(overview(with_hints(graph)), f"after {pass_name}")}
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        for suffix, text in texts.items():
            Path(folder, f"{index:02}-{pass_name}.{suffix}").write_text(text, "utf-8", "backslashreplace")
    except (OSError, TypeError, ValueError) as error:
        raise CompileError(
            f"Cannot write to dump={folder!r}: {error}. Pass a folder that can be written."
        ) from None
