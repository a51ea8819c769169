"""When things run: the actions of a schedule, and the sections of a graph that they repeat."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shardfx.compiler.ir.mesh import MICROBATCH
from shardfx.compiler.ir.sizes import Bindings, HostInt

# A schedule has the kinds F (forward), B (backward) and W (weight gradients). Around them, `weights` sends
# tied weights to their other stages, `totals` adds totals from different stages, and `results` hands over.
ActionKind = Literal["weights", "F", "B", "W", "totals", "results"]
SCHEDULED = ("F", "B", "W")


class Action(NamedTuple):
    kind: ActionKind
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}{self.stage}.{self.microbatch}" if self.kind in SCHEDULED else self.kind


class PostRecv(NamedTuple):
    """Between two actions: start a recv."""

    transfer: int
    microbatch: int


class WaitForSend(NamedTuple):
    """Between two actions: wait for a send, and so let go of its tensors."""

    transfer: int
    microbatch: int


# All that one rank of a pipeline does, in order.
Order = tuple[Action | PostRecv | WaitForSend, ...]


class Section(NamedTuple):
    """When a node runs: in the action `kind` of `stage`, for each of `microbatches`.

    It reads the value that an operand has for the same microbatch, or else for the latest one before.
    """

    kind: ActionKind
    stage: int
    # Nodes of one task always run in the graph's order with nothing between them, so they may be reordered.
    task: int
    microbatches: range
    # -1 to run during the action before, whichever that is, and 1 during the one after.
    shift: int = 0

    def __str__(self) -> str:
        if self.kind not in SCHEDULED:
            return self.kind
        first, last = self.microbatches[0], self.microbatches[-1]
        times = f"{first}" if first == last else f"{first}-{last}"
        return f"{self.kind}{self.stage}.{times}" + ("", ", late", ", early")[self.shift]


@dataclass(frozen=True, repr=False)
class PerMicrobatch(HostInt):
    """An argument that differs between the microbatches that a node runs for, like a slice's start."""

    first: int
    values: tuple[Any, ...]

    @staticmethod
    def of(microbatches: range, values: Sequence[Any]) -> Any:
        return values[0] if len(set(values)) == 1 else PerMicrobatch(microbatches[0], tuple(values))

    def value(self, bindings: Bindings) -> Any:
        value = self.values[bindings[MICROBATCH] - self.first]
        return value.value(bindings) if isinstance(value, HostInt) else value

    def __repr__(self) -> str:
        return f"<{', '.join(map(repr, self.values[:3]))}{', ...' * (len(self.values) > 3)}>"
