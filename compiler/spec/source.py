"""A spec's text as editors save it, made plain, and places in it."""

from __future__ import annotations

import difflib
import json
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass

from shardfx.compiler.errors import SpecError

MAX_TEXT_BYTES = 1_000_000
MAX_NESTING = 4  # of brackets; the grammar's PATTERN has the same depth

_SHOWN_COLUMNS = 100
_BLANK = re.compile(r"[\s\u200b\u200e\u200f\u2060\ufeff]")
_UNREADABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffd]")
_CLOSER = {"(": ")", "{": "}"}


@dataclass(frozen=True)
class Span:
    """A run of characters on one line. Lines and columns count from 1."""

    file: str = "<spec>"
    line: int = 1
    column: int = 1
    length: int = 1
    text: str = ""  # the whole line

    def error(self, message: str, hint: str = "") -> SpecError:
        """An error that underlines this span. `hint` and any later lines of `message` go below it."""
        head, _, rest = message.partition("\n")
        lines = [f"{self.file}:{self.line}:{self.column}: {head}", *self._underlined(), rest, hint]
        return SpecError("\n".join(filter(None, lines)), self.file, self.line, self.column)

    def _underlined(self) -> list[str]:
        if not self.text.strip():
            return []
        start = self.column - 1
        first = max(0, start - _SHOWN_COLUMNS)
        shown = self.text[first : start + _SHOWN_COLUMNS]
        shown = "".join(char if char.isprintable() else "?" for char in shown)
        before, marked = shown[: start - first], shown[start - first :][: self.length]
        return [f"    {shown.rstrip()}", "    " + " " * _width(before) + "^" * max(1, _width(marked))]


class Source:
    """Lines without their comments, and with every blank a space. Columns stay as they were typed."""

    def __init__(self, text: str | bytes, file: str, skipped: Collection[int] = ()) -> None:
        self.file = file
        data = text.encode(errors="replace") if isinstance(text, str) else text
        if len(data) > MAX_TEXT_BYTES:
            raise Span(file).error(
                "this spec is longer than the limit of 1 MB",
                "Check that it is the right file, or name many tensors with one pattern.",
            )
        if not isinstance(text, str):
            # Bytes of a legacy encoding do no harm in a comment. Elsewhere they are refused below.
            text = text.decode(json.detect_encoding(text), errors="replace")
        lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
        self.lines = [_BLANK.sub(" ", line.partition("#")[0]) for line in lines]
        for number, line in enumerate(self.lines, 1):
            if number in skipped:
                self.lines[number - 1] = ""
            elif match := _UNREADABLE.search(line):
                raise self.span(number, match.start() + 1).error(
                    "this character is not readable text", "Save the spec as plain text in UTF-8."
                )
            else:
                self._check_brackets(number, line)

    def span(self, line: int, column: int, length: int = 1) -> Span:
        return Span(self.file, line, column, length, self.lines[line - 1])

    def _check_brackets(self, number: int, line: str) -> None:
        opened: list[re.Match[str]] = []
        for bracket in re.finditer(r"[(){}]", line):
            if bracket[0] in _CLOSER:
                opened.append(bracket)
                if len(opened) > MAX_NESTING:
                    raise self.span(number, bracket.end()).error(
                        f"brackets nest deeper than the limit of {MAX_NESTING}", "Flatten them."
                    )
            elif not opened:
                raise self.span(number, bracket.end()).error(
                    f"this {bracket[0]} closes nothing", "Remove it, or add the opening bracket."
                )
            elif _CLOSER[opened[-1][0]] == bracket[0]:
                opened.pop()
            else:
                break
        if opened:
            raise self.span(number, opened[-1].end()).error(
                f"this {opened[-1][0]} is never closed",
                f"Add the {_CLOSER[opened[-1][0]]} on the same line: a statement is one line.",
            )


def suggestion(word: str, valid: Collection[str], plural: str) -> str:
    """Return a hint that suggests the nearest valid word, if one is near, and lists them all."""

    def likeness(choice: str) -> float:
        # `quick_ratio` ignores order, so swapped letters count as nearer than wrong ones.
        matcher = difflib.SequenceMatcher(None, word[:_SHOWN_COLUMNS].lower(), choice.lower())
        return (matcher.ratio() + matcher.quick_ratio()) / 2

    nearest = max(valid, key=likeness)
    guess = f"Did you mean {nearest}? " if likeness(nearest) >= 0.5 else ""
    return f"{guess}The {plural} are: {', '.join(valid)}."


def _width(text: str) -> int:
    """The columns that `text` takes in a terminal."""
    return sum(
        0 if unicodedata.combining(char) else 2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
    )
