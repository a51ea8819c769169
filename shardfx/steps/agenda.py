"""What each data shard is about to exchange with the others, and one order in which all can do that.

Data shards compile on their own in the per-rank view, so their programs may gather and reduce different
parameters: one shard's batch has no images, say. Their orders are then merged, and a shard *serves* each
collective that its own program lacks, by sending its part of the weights, or zeros for the gradients.

    shard 0:  vision.0  vision.1  text.0  text.1
    shard 1:  (serves)  (serves)  text.0  text.1
"""

from __future__ import annotations

import difflib
import functools
import hashlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.collectives import Kind
from shardfx.compiler.ir.mesh import Axes

_TOO_FEW_TOKENS = (
    "A data shard seems to have too few tokens for `overlap on`, which cuts them in two for each layer of "
    "experts. Give every shard at least two tokens, or remove that statement.\n"
)


class AgendaItem(NamedTuple):
    """A collective between data shards, in terms that are the same on all of them."""

    kind: Kind
    axes: Axes
    params: tuple[str, ...] = ()  # empty if it cannot be served, because it carries activations
    dtypes: tuple[str, ...] = ()  # in which each of `params` is sent
    unreduced: Axes = ()  # over which the gradients are still partial sums afterwards
    details: str = ""  # what else must be equal

    def __str__(self) -> str:
        return f"{self.kind} over {', '.join(self.axes)} of {self.details}"


class Agenda(NamedTuple):
    """One rank's part in one half of a call."""

    items: tuple[AgendaItem, ...]
    gradients: tuple[str, ...]  # the parameters that get one
    unsynced: tuple[str, ...] = ()  # those of them whose all-reduce `no_sync` leaves out
    buffers: tuple[str, ...] = ()  # that it writes
    syncs: bool = True
    reduces: bool = False  # whether this half computes gradients

    @property
    def digest(self) -> str:
        return _digest(self)

    @staticmethod
    def from_json(value: Any) -> Agenda:
        items, *rest = _tuples(value)
        return Agenda(tuple(AgendaItem(*item) for item in items), *rest)


@functools.lru_cache(maxsize=64)
def _digest(agenda: Agenda) -> str:
    return hashlib.blake2b(json.dumps(agenda).encode(), digest_size=8).hexdigest()


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


@dataclass(frozen=True)
class Agreement:
    """What this rank does in one half of a call, given the agendas of all."""

    gradients: tuple[str, ...]  # that any data shard has
    unsynced: tuple[str, ...]
    buffers: tuple[str, ...]
    syncs: bool
    reduces: bool
    is_merged: bool = False
    # What this rank serves before each of its own items, and at the last index after them all.
    served: Mapping[int, Sequence[AgendaItem]] = field(default_factory=dict)
    served_by_any: tuple[AgendaItem, ...] = ()
    # Under a pipeline: the parameters that are gathered, and the gradients that are reduced, on another
    # stage than the one that stores them.
    borrowed: tuple[str, ...] = ()
    returned: tuple[str, ...] = ()


def union(names: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(itertools.chain.from_iterable(names)))


# An order of items, each with the numbers of the sequences that have it.
Merged = list[tuple[AgendaItem, set[int]]]


def merge(sequences: Sequence[Sequence[AgendaItem]], overlap: bool = False) -> Merged:
    """Return a short order that contains each of `sequences`. All must have what cannot be served."""
    anchors = [[item for item in sequence if not item.params] for sequence in sequences]
    _require_equal(anchors, overlap)
    merged: Merged = []
    for parts, anchor in itertools.zip_longest(
        zip(*map(_between_anchors, sequences), strict=True), anchors[0]
    ):
        order: Merged = []
        for number, part in enumerate(parts):
            order = _interleave(order, part, number)
        merged += order + ([(anchor, set(range(len(sequences))))] if anchor else [])
    return merged


def take_turns(sequences: Sequence[Sequence[AgendaItem]]) -> Merged:
    """Return one sequence after the other. Interleaving could deadlock with a pipeline's transfers."""
    if len(sequences) > 1 and (
        item := next((item for sequence in sequences for item in sequence if not item.params), None)
    ):
        raise RunError(
            "The data shards of a pipeline take different paths or numbers of microbatches, so they must "
            f"take turns, but they need each other for the {item}. Give them the same kind of batch."
        )
    return [(item, {number}) for number, sequence in enumerate(sequences) for item in sequence]


def _between_anchors(sequence: Sequence[AgendaItem]) -> list[list[AgendaItem]]:
    parts: list[list[AgendaItem]] = [[]]
    for item in sequence:
        if item.params:
            parts[-1].append(item)
        else:
            parts.append([])
    return parts


def _interleave(order: Merged, sequence: Sequence[AgendaItem], number: int) -> Merged:
    matcher = difflib.SequenceMatcher(None, [item for item, _ in order], sequence, autojunk=False)
    merged: Merged = []
    for tag, start, stop, first, last in matcher.get_opcodes():
        if tag == "equal":
            merged += [(item, owners | {number}) for item, owners in order[start:stop]]
        else:
            merged += order[start:stop] + [(item, {number}) for item in sequence[first:last]]
    return merged


def _require_equal(anchors: Sequence[Sequence[AgendaItem]], overlap: bool) -> None:
    for items in itertools.zip_longest(*anchors):
        if len(set(items)) > 1:
            sides = "\n  ".join(dict.fromkeys(str(item or "nothing") for item in items))
            # A shard that cuts its tokens in two sends them twice as often.
            sends = {sum(item.kind == "all_to_all" for item in sequence) for sequence in anchors} - {0}
            raise RunError(
                (_TOO_FEW_TOKENS if overlap and len(sends) > 1 else "")
                + f"The data shards would run different collectives at the same time:\n  {sides}\n"
                "Every shard must make the model's own torch.distributed calls, with equal shapes, and must "
                "call every SyncBatchNorm and every layer of experts that is split over data shards."
            )
