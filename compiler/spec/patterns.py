"""Patterns over dotted names: `*` within a segment, `**` for any segments, `{a,b}` and `{0..15}`."""

from __future__ import annotations

import difflib
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from shardfx.compiler.errors import SpecError
from shardfx.compiler.spec.source import Span

MAX_PATTERN_CHARACTERS = 1000
MAX_ALTERNATIVES = 1024
_RANGE = re.compile(r"(?<=[{,])([0-9]+)(?:\.\.\.?|\N{HORIZONTAL ELLIPSIS})([0-9]+)(?=[,}])")


@dataclass(frozen=True)
class Pattern:
    """`text` has balanced braces and no spaces."""

    text: str
    span: Span = field(default=Span(), compare=False, repr=False)
    alternatives: tuple[str, ...] = field(init=False, compare=False, repr=False)  # with braces expanded

    def __post_init__(self) -> None:
        if len(self.text) > MAX_PATTERN_CHARACTERS:
            raise self.span.error(
                f"this pattern is longer than the limit of {MAX_PATTERN_CHARACTERS} characters",
                "Use wildcards, or several statements.",
            )
        object.__setattr__(self, "alternatives", self._expand())
        for alternative in self.alternatives:
            segments = alternative.split(".")
            if "" in segments:
                raise self.span.error(
                    "this pattern has an empty segment", "Remove the extra dot, or write * for any segment."
                )
            if any("**" in segment and segment != "**" for segment in segments):
                raise self.span.error(
                    "** must be a segment of its own",
                    "Write * within a segment, as in **.*_proj.weight.",
                )

    def matches(self, name: str) -> bool:
        segments = name.split(".") if name else []
        return any(_glob(option.split("."), segments, "**", _segment_matches) for option in self.alternatives)

    def matches_literally(self, name: str) -> bool:
        """Whether the pattern matches `name` without the help of a wildcard."""
        return name in self.alternatives

    def select(self, names: Iterable[str], noun: str) -> list[str]:
        """The names that match, in order. `noun` says what they are, for the error when none does."""
        names = list(names)
        matching = [name for name in names if self.matches(name)]
        if not matching:
            raise self.unmatched(names, noun)
        return matching

    def unmatched(self, names: Iterable[str], noun: str) -> SpecError:
        nearest = self._nearest([name for name in names if name])
        if not nearest:
            hint = f"There is no {noun} to match. Remove the statement."
        elif len(nearest) == 1:
            hint = f"The nearest name is {nearest[0]}."
        else:
            hint = f"The nearest names are {', '.join(nearest)}."
        return self.span.error(f"no {noun} matches this pattern", hint)

    def _nearest(self, names: list[str]) -> list[str]:
        # A name's tail is compared too: the pattern may begin with `**`, or have left a prefix out.
        wanted = self.alternatives[0].removeprefix("**.")
        matcher = difflib.SequenceMatcher(b=wanted.lower(), autojunk=False)

        def likeness(text: str) -> float:
            matcher.set_seq1(text.lower())
            return matcher.ratio()

        count = wanted.count(".") + 1
        scores = {name: max(likeness(name), likeness(".".join(name.split(".")[-count:]))) for name in names}
        return sorted(scores, key=lambda name: -scores[name])[:3]

    def _expand(self) -> tuple[str, ...]:
        # For each open brace: the texts before it, and the choices that it has closed so far.
        stack: list[tuple[list[str], list[str]]] = []
        current = [""]
        for char in _RANGE.sub(self._numbers, self.text):
            if char == "{":
                stack.append((current, []))
                current = [""]
            elif char in ",}":
                before, choices = stack[-1]
                choices += current
                if len(before) * len(choices) > MAX_ALTERNATIVES:
                    raise self._too_many()
                current = [""]
                if char == "}":
                    stack.pop()
                    current = [head + choice for head in before for choice in choices]
            else:
                current = [head + char for head in current]
        return tuple(current)

    def _numbers(self, match: re.Match[str]) -> str:
        """Return a range as choices. As in a shell, both ends count, and `00..15` keeps its width."""
        first, last = map(int, match.groups())
        if first > last:
            raise self.span.error(f"the range {match[0]} is empty", f"Write {last}..{first}.")
        if last - first >= MAX_ALTERNATIVES:
            raise self._too_many()
        width = len(match[1]) if match[1].startswith("0") else 1
        return ",".join(f"{number:0{width}}" for number in range(first, last + 1))

    def _too_many(self) -> SpecError:
        return self.span.error(
            f"these braces expand to more than the limit of {MAX_ALTERNATIVES} patterns",
            "Use * in place of some of them.",
        )

    def __str__(self) -> str:
        return self.text


def _segment_matches(pattern: str, segment: str) -> bool:
    return _glob(pattern, segment, "*", operator.eq) if "*" in pattern else pattern == segment


def _glob(pattern: Sequence[str], items: Sequence[str], star: str, same: Callable[[str, str], bool]) -> bool:
    """Whether `items` match `pattern`, in which `star` stands for any run of them.

    Only the latest star is ever retried, which is enough, and takes len(pattern) * len(items) steps at most.
    """
    position = index = 0
    retry: tuple[int, int] | None = None
    while index < len(items):
        if position < len(pattern) and pattern[position] == star:
            position += 1
            retry = position, index + 1
        elif position < len(pattern) and same(pattern[position], items[index]):
            position, index = position + 1, index + 1
        elif retry is not None:
            position, index = retry
            retry = position, index + 1
        else:
            return False
    return all(rest == star for rest in pattern[position:])
