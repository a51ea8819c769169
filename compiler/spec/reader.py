"""Read the parts of statements: numbers, choices, options, axes, layouts and patterns."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

from lark import Token

from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.spec.patterns import Pattern
from shardfx.compiler.spec.source import MAX_TEXT_BYTES, Source, Span, suggestion
from shardfx.compiler.spec.syntax import Tree, subtrees, tokens
from shardfx.compiler.spec.values import LayoutSpec

UNSPLIT_WORDS = ("_", "none")
MAX_EXPANDED_CHARACTERS = 2 * MAX_TEXT_BYTES

_Word = TypeVar("_Word", bound=str)


@dataclass
class Reader:
    """Reads words against what the statements before them have declared."""

    source: Source
    mesh_axes: Axes = ()
    pipeline_axis: str | None = None
    expanded_characters: int = 0

    def span(self, part: Token | Tree) -> Span:
        place = part if isinstance(part, Token) else part.meta
        assert place.line and place.column and place.end_column
        return self.source.span(place.line, place.column, place.end_column - place.column)

    def number(self, word: Token, what: str, low: int, high: int, hint: str = "") -> int:
        match = re.fullmatch("(-?)0*([0-9]{1,18})", word)
        if match and low <= (number := int(match[1] + match[2])) <= high:
            return number
        raise self.span(word).error(f"{what} must be a whole number from {low} to {high}", hint)

    def choice(self, word: Token, valid: Collection[_Word], noun: str) -> _Word:
        """Return the entry of `valid` that equals `word`, ignoring case."""
        for candidate in valid:
            if candidate.lower() == word.lower():
                return candidate
        raise self.span(word).error(f"unknown {noun} {word[:40]}", suggestion(word, valid, f"{noun}s"))

    def options(self, statement: Tree, *valid: str, lists: Collection[str] = ()) -> Mapping[str, list[Token]]:
        """The values of a statement's options. Only those in `lists` may have more than one."""
        options: dict[str, list[Token]] = {}
        for option in subtrees(statement):
            if option.data not in ("option", "list_option"):
                continue
            word, *values = tokens(option)
            name = self.choice(word, valid, "option")
            if name in options:
                raise self.span(word).error(f"{name} is given twice", "Remove one of the two.")
            if len(values) > 1 and name not in lists:
                raise self.span(values[1]).error(f"{name} takes one value", "Put spaces between options.")
            options[name] = values
        return options

    def axis(self, word: Token) -> str:
        if word not in self.mesh_axes:
            hint = suggestion(word, self.mesh_axes, "mesh's axes")
            raise self.span(word).error(f"unknown axis {word[:40]}", hint)
        if word == self.pipeline_axis:
            raise self.span(word).error(
                f"{word} is the pipeline's axis, so it cannot split tensors too",
                "Its ranks hold different stages. Use another axis of the mesh.",
            )
        return str(word)

    def axes(self, group: Tree, used: list[str]) -> Axes:
        """The axes of one dim. They join `used`, and may not be in it already."""
        for word in tokens(group):
            if self.axis(word) in used:
                raise self.span(word).error(
                    f"axis {word} is used twice", "An axis can split a tensor only once. Remove one use."
                )
            used.append(str(word))
        return tuple(map(str, tokens(group)))

    def layout(self, tree: Tree, *, in_mesh_order: bool = False) -> LayoutSpec:
        entries: list[Axes | None] = []
        used: list[str] = []
        for entry in tree.children:
            if isinstance(entry, Token):
                if None in entries:
                    raise self.span(entry).error("a layout can have only one ...", "Write _ for each dim.")
                entries.append(None)
            elif len(entry.children) == 1 and tokens(entry)[0].lower() in UNSPLIT_WORDS:
                entries.append(())
            else:
                axes = self.axes(entry, used)
                if in_mesh_order and axes != self.ordered(axes):
                    raise self.span(entry).error(
                        "in a param, axes that share a dim must follow the mesh's order",
                        f"Write ({', '.join(self.ordered(axes))}), or reorder the mesh.",
                    )
                entries.append(axes)
        return LayoutSpec(tuple(entries), span=self.span(tree))

    def ordered(self, axes: Axes) -> Axes:
        return tuple(sorted(axes, key=self.mesh_axes.index))

    def pattern(self, word: Token) -> Pattern:
        pieces = [piece.strip() for piece in re.split(r"([{,}]|\.\.)", word)]
        if any(" " in piece for piece in pieces):
            raise self.span(word).error("a name in these braces has a space", "Put commas between choices.")
        pattern = Pattern("".join(pieces), self.span(word))
        self.expanded_characters += sum(map(len, pattern.alternatives))
        if self.expanded_characters > MAX_EXPANDED_CHARACTERS:
            raise pattern.span.error(
                "with this one, the spec's patterns expand to more than the limit of 2 MB",
                "Use * in place of some braces.",
            )
        return pattern
