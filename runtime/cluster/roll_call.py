"""The roll call with which every call begins: are all ranks about to do the same thing?

Ranks that disagree would hang, or exchange wrong numbers without an error. So they compare a digest first,
over Gloo, in about log2(ranks) small messages that never involve a GPU. Only if the digests differ do they
exchange the facts behind them, to say what differs. Every rank then raises, and they are still in step
afterwards.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shardfx.compiler.errors import RunError
from shardfx.runtime.cluster.failures import named, summary
from shardfx.runtime.transport.pending import Group, PendingOps

_SLOT_BYTES = 256
_HEADER_BYTES = 8
_SHOWN = 5


@dataclass(frozen=True)
class Facts:
    """Named values that must be equal on all ranks."""

    complaint: str  # completes "The ranks ...", if they are not
    advice: str
    values: Mapping[str, str]
    hints: Mapping[str, str] = field(default_factory=dict)  # may differ, and are shown only if the values do
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        text = json.dumps(self.values, sort_keys=True)
        object.__setattr__(self, "digest", hashlib.blake2b(text.encode(), digest_size=16).digest())


@dataclass
class RollCall:
    """What this rank brings to a roll call, and afterwards what the others brought."""

    facts: list[Facts]  # the most telling first: only the first that differ are reported
    note: Any = None  # JSON-like data for the other ranks, which may differ
    ahead_of: str = ""  # the communication that is to follow, for an error
    notes: list[Any] = field(default_factory=list)  # every rank's note


@contextlib.contextmanager
def roll_call(group: Group, call: str, facts: Sequence[Facts] = ()) -> Iterator[RollCall]:
    """Around work that this rank does alone. Leaves normally only if all ranks got through it, and agree."""
    advice = "Every rank must make the same calls in the same order, so none may stand under `if rank == 0`."
    roll = RollCall([Facts("made different calls", advice, {"call": call}), *facts])
    try:
        yield roll
    except Exception as error:
        # The error at hand says more than one about a peer that is gone.
        with contextlib.suppress(RunError):
            _gather(group, f"the roll call of {call}", ["", None, [call, summary(error)]])
        raise
    activity = f"the roll call of {call}" + (f", ahead of {roll.ahead_of}" if roll.ahead_of else "")
    digest = hashlib.blake2b(b"".join(facts.digest for facts in roll.facts), digest_size=16).hexdigest()
    digests, notes, errors = zip(*_gather(group, activity, [digest, roll.note, None]), strict=True)
    if any(errors):
        failed_call, text = first = next(error for error in errors if error)
        failed = named(rank for rank, error in enumerate(errors) if error == first)
        raise RunError(
            f"{failed.capitalize()} failed in {failed_call}, so rank {group.member} stops too.\n{text}"
        )
    if len(set(digests)) > 1:
        everyone = _gather(group, activity, [facts.digest.hex() for facts in roll.facts])
        own = next(facts for at, facts in enumerate(roll.facts) if len({of[at] for of in everyone}) > 1)
        values = _gather(group, activity, {**own.hints, **own.values})
        require_equal(own.complaint, own.advice, dict(enumerate(values)))
    roll.notes = list(notes)


def require_equal(complaint: str, advice: str, by_rank: Mapping[int, Mapping[str, str]]) -> None:
    """Raise an error that lists the values which differ between the ranks, if any do."""
    lines = []
    for name in dict.fromkeys(name for values in by_rank.values() for name in values):
        holders: dict[str, list[int]] = {}
        for rank, values in by_rank.items():
            holders.setdefault(values.get(name, "absent"), []).append(rank)
        if len(holders) > 1:
            sides = [f"{value} on {named(ranks)}" for value, ranks in holders.items()]
            lines.append(f"  {name}: " + "; ".join(_first_few(sides)))
    if lines:
        raise RunError("\n".join([f"The ranks {complaint}:", *_first_few(lines, indent="  "), advice]))


def gather_bytes(group: Group, activity: str, payload: bytes) -> list[bytes]:
    """Every rank's payload. Short ones take one round, and a second carries the long ones."""
    with group.breaker.guard(activity):
        if len(group.ranks) == 1:
            return [payload]
        slots = _gather_slots(group, activity, len(payload).to_bytes(_HEADER_BYTES) + payload, _SLOT_BYTES)
        sizes = [int.from_bytes(slot[:_HEADER_BYTES]) for slot in slots]
        if max(sizes) + _HEADER_BYTES <= _SLOT_BYTES:
            slots = [slot[_HEADER_BYTES:] for slot in slots]
        else:
            slots = _gather_slots(group, activity, payload, max(sizes))
        return [slot[:size] for slot, size in zip(slots, sizes, strict=True)]


def _gather(group: Group, activity: str, value: Any) -> list[Any]:
    return [json.loads(text) for text in gather_bytes(group, activity, json.dumps(value).encode())]


def _gather_slots(group: Group, activity: str, own: bytes, slot_bytes: int) -> list[bytes]:
    """Bruck's all-gather: slot `i` is of the rank `i` places on, and each round doubles the known slots."""
    count, member = len(group.ranks), group.member
    memory = bytearray(own[:slot_bytes].ljust(slot_bytes * count, b"\0"))
    slots = torch.frombuffer(memory, dtype=torch.uint8).view(count, slot_bytes)
    known = 1
    while known < count:
        fresh = min(known, count - known)
        pending = PendingOps(group, activity)
        pending.receive(slots[known : known + fresh], (member + known) % count)
        pending.send(slots[:fresh], (member - known) % count)
        pending.land()
        known += fresh
    starts = ((rank - member) % count * slot_bytes for rank in range(count))
    return [bytes(memory[start : start + slot_bytes]) for start in starts]


def _first_few(items: list[str], indent: str = "") -> list[str]:
    return items if len(items) <= _SHOWN else [*items[:_SHOWN], f"{indent}and {len(items) - _SHOWN} more"]
