"""Boxes and arrows as Graphviz source, and that source as a file."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import graphviz

from shardfx.compiler.errors import ShardfxError

FORMATS = ("dot", "svg", "png", "pdf")
FONT = "Helvetica"
_LINE_CHARACTERS = 200

Look = Literal["compute", "repeat", "activation", "weight", "gradient", "wait", "port"]

_BOXES: dict[Look, dict[str, str]] = {
    "compute": {},
    "repeat": {"shape": "box3d", "style": "filled", "fillcolor": "#e9ecef", "margin": "0.15,0.1"},
    "activation": {"fillcolor": "#ffd8a8", "color": "#d9480f", "penwidth": "1.6", "style": "filled"},
    "weight": {"fillcolor": "#bfe0ff", "color": "#1864ab", "penwidth": "1.6", "style": "filled"},
    "gradient": {"fillcolor": "#c3f0ca", "color": "#2b8a3e", "penwidth": "1.6", "style": "filled"},
    "wait": {"shape": "ellipse", "fontsize": "9", "height": "0.2", "width": "0.4", "margin": "0.02"},
    "port": {"style": "rounded,dashed", "fontcolor": "#495057", "fontsize": "10"},
}
_FLIGHT = {"style": "dashed", "penwidth": "1.6", "weight": "4"}


@dataclass(eq=False)
class Box:
    look: Look
    clusters: tuple[str, ...]  # the titles of the frames around it, outermost first
    lines: list[str] = field(default_factory=list)
    tails: list[Box] = field(default_factory=list)  # the boxes with an arrow to this one

    def join(self, tails: Iterable[Box]) -> None:
        self.tails += [tail for tail in dict.fromkeys(tails) if tail is not self and tail not in self.tails]

    def follows(self, other: Box) -> bool:
        """Whether arrows lead from `other` to this box."""
        seen, unvisited = {self}, [self]
        while unvisited:
            tails = unvisited.pop().tails
            if other in tails:
                return True
            unvisited += [tail for tail in tails if tail not in seen]
            seen.update(tails)
        return False


@dataclass
class Diagram:
    boxes: list[Box] = field(default_factory=list)
    note: str = ""

    def add(self, look: Look, clusters: tuple[str, ...], lines: Iterable[str] = ()) -> Box:
        self.boxes.append(Box(look, clusters, list(lines)))
        return self.boxes[-1]


def to_dot(diagram: Diagram, title: str) -> str:
    drawing = graphviz.Digraph(
        graph_attr={
            "fontname": FONT,
            "labelloc": "t",
            "ranksep": "0.22",
            "nodesep": "0.2",
            "newrank": "true",
        },
        node_attr={
            "fontname": FONT,
            "fontsize": "11",
            "shape": "box",
            "height": "0.3",
            "margin": "0.12,0.06",
        },
        edge_attr={"color": "#495057", "arrowsize": "0.6"},
    )
    drawing.attr("node", style="rounded,filled", fillcolor="white", color="#868e96")
    drawing.attr(label=label([title, diagram.note]))
    names = {box: f"n{index}" for index, box in enumerate(diagram.boxes)}
    _draw(drawing, diagram.boxes, names, 0, itertools.count())
    for head in diagram.boxes:
        for tail in head.tails:
            drawing.edge(names[tail], names[head], **(_FLIGHT if head.look == "wait" else {}))
    return str(drawing.source)


def label(lines: Iterable[str]) -> str:
    """Lines that Graphviz shows as they are, though they may look like HTML, entities or escapes."""

    def plain(line: str) -> str:
        line = line if len(line) <= _LINE_CHARACTERS else line[:_LINE_CHARACTERS] + "..."
        line = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in line)
        return line.replace("\\", "\\\\").replace("&", "&amp;")

    text: str = graphviz.nohtml("\\n".join(plain(line) for line in lines if line))
    return text


def check_picture_path(path: Path) -> None:
    """Raise now what `write_picture` would raise after the slow work of planning."""
    kind = path.suffix[1:].lower()
    if kind not in FORMATS:
        raise ShardfxError(f"cannot draw to {path}: its name must end in .{', .'.join(FORMATS)}.")
    if kind != "dot":
        try:
            graphviz.version()
        except graphviz.ExecutableNotFound:
            raise ShardfxError(
                f"drawing a .{kind} file needs Graphviz's dot program, which is not on the PATH.\n"
                "Install it (apt install graphviz, brew install graphviz, or conda install graphviz), "
                f"or write {path.with_suffix('.dot')}, which needs nothing."
            ) from None


def write_picture(source: str, path: Path) -> None:
    """Write Graphviz source in the format that the end of `path` names."""
    check_picture_path(path)
    kind, data = path.suffix[1:].lower(), source.encode()
    if kind != "dot":
        try:
            data = graphviz.pipe("dot", kind, data, quiet=True)
        except graphviz.CalledProcessError as error:
            raise ShardfxError(
                f"Graphviz could not draw {path}: {error.stderr.decode(errors='replace').strip()}\n"
                "Draw a smaller part, or write a .dot file."
            ) from None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    except OSError as error:
        raise ShardfxError(f"cannot write {path}: {error.strerror}.") from None


def _draw(
    drawing: graphviz.Digraph, boxes: list[Box], names: dict[Box, str], depth: int, numbers: Iterator[int]
) -> None:
    inner: dict[str, list[Box]] = {}
    for box in boxes:
        if len(box.clusters) > depth:
            inner.setdefault(box.clusters[depth], []).append(box)
        else:
            drawing.node(names[box], label(box.lines), **_BOXES[box.look])
    for title, members in inner.items():
        with drawing.subgraph(name=f"cluster_{next(numbers)}") as frame:
            fill = "white" if depth % 2 else "#f8f9fa"
            frame.attr(label=label([title]), labeljust="l", fontsize="11" if depth else "13")
            frame.attr(style="rounded,filled", fillcolor=fill, color="#ced4da")
            _draw(frame, members, names, depth + 1, numbers)
