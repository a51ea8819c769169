"""The consistency check with which every call begins: are all ranks about to do the same thing?

Ranks that disagree would hang, or exchange wrong numbers without an error. So they add up one number, which
is zero only if they agree, in log2(ranks) messages of 64 bytes over Gloo. Only otherwise do they gather every
rank's values. If required values differ, all ranks raise, and their collectives still match afterwards. While
the ranks keep having different payloads, they gather at once, so that a check still takes one round.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardfx.compiler.errors import RunError, first_few
from shardfx.runtime.cluster.deferred import Deferred
from shardfx.runtime.transport.failures import SAME_CALLS, named, summary
from shardfx.runtime.transport.pending import Group, PendingOps

_SLOT_BYTES = 256
_HEADER_BYTES = 8
_SUM_BYTES = 32
_SHOWN = 5
_GATHERING_CHECKS, _LARGEST_SLOT_BYTES = 8, 16384
# The sum holds the digests modulo this in its low bits, and above `_UNREADY` a count of ranks.
_MODULUS, _UNREADY = 2**128, 2**192


@dataclass(frozen=True)
class ExpectedValues:
    """Named values that must be equal on all ranks, or on those of `among`."""

    message: str  # completes "The ranks ...", if they are not
    advice: str
    values: Mapping[str, str]
    hints: Mapping[str, str] = field(default_factory=dict)  # may differ, and are shown only if the values do
    among: Sequence[int] = ()  # this rank's part of a partition of the ranks
    # Called on all ranks in place of the error, where the values are a summary. It raises if need be.
    investigate: Callable[[], None] | None = None
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", _digest(json.dumps([self.among[:1], self.values], sort_keys=True)))


@dataclass
class ConsistencyCheck:
    """This rank's values for a consistency check. After the check it also holds all ranks' payloads."""

    required: list[ExpectedValues]  # the most telling first: only the first that differ are reported
    payload: Any = None  # JSON-like data for the other ranks, which may differ
    # Values that are expected to be equal among some ranks, or among all. If they are, payloads are not
    # gathered. By default the payload itself is expected to be equal on all.
    expected: list[tuple[Any, Sequence[int]]] | None = None
    ahead_of: str = ""  # the communication that is to follow, for an error
    payloads: list[Any] = field(default_factory=list)  # every rank's payload
    unanimous: bool = False  # whether all was as expected, so that a caller need not go through them
    afterwards: list[Callable[[], None]] = field(default_factory=list)  # called once all ranks have agreed

    def require(self, message: str, advice: str, values: Mapping[str, str], **options: Any) -> None:
        """Fail the check unless `values` are equal on the ranks. The arguments are `ExpectedValues`'."""
        self.required.append(ExpectedValues(message, advice, values, **options))


@dataclass
class Pace:
    """How the next checks on a group begin. It changes alike on all its ranks."""

    gathering: int = 0  # how many more gather at once, with no sum first
    slot_bytes: int = _SLOT_BYTES


class Message(NamedTuple):
    required: int  # this rank's term of the sum that is zero if the required values are equal
    expected: int  # the same for expected values
    is_waiting: bool
    payload: Any
    error: list[str] | None = None
    read: tuple[str, int] | None = None  # the call and a digest, if this rank may make the call alone
    absence: str | None = None  # why this rank makes no call, and is here only to serve reads


Exchange = Callable[[Group, str, Message], tuple[list[Message], bool]]


@contextlib.contextmanager
def consistency_check(
    group: Group,
    call: str,
    required: Sequence[ExpectedValues] = (),
    deferred: Deferred | None = None,
    exchange: Exchange | None = None,
    is_alone: Callable[[], bool] = lambda: False,
) -> Iterator[ConsistencyCheck]:
    """Enclose work that each rank does alone. Raise on all ranks if it fails on one, or if they disagree."""
    check = ConsistencyCheck([ExpectedValues("made different calls", SAME_CALLS, {"call": call}), *required])
    exchange = exchange or functools.partial(exchange_messages, pace=Pace())
    activity, rank = f"the consistency check of {call}", group.ranks[group.member]
    try:
        yield check
    except Exception as error:
        # The error at hand says more than one about a peer that is gone.
        with contextlib.suppress(RunError):
            failure = Message(int.from_bytes(_digest("failed")), 0, False, None, [call, summary(error)])
            exchange(group, activity, failure)
        raise
    activity += f", ahead of {check.ahead_of}" if check.ahead_of else ""
    expected = [(check.payload, ())] if check.expected is None else check.expected
    own = Message(
        sum(_term(values.digest, values.among or group.ranks, rank) for values in check.required) % _MODULUS,
        sum(
            _term(_digest(json.dumps([at, among[:1], value])), among or group.ranks, rank)
            for at, (value, among) in enumerate(expected)
        )
        % _MODULUS,
        deferred is not None and not deferred.is_ready(),
        check.payload,
    )
    messages, is_anyone_waiting = exchange(group, activity, own)
    if is_alone():
        return
    if messages:
        _raise_if_failed(group, messages)
        if not is_agreed(messages):
            _raise_if_different(group, activity, check)
        check.payloads = [message.payload for message in messages]
        check.unanimous = not sum(message.expected for message in messages) % _MODULUS
    else:
        check.payloads, check.unanimous = [json.loads(json.dumps(check.payload))] * len(group.ranks), True
    if deferred is not None and not is_anyone_waiting:
        deferred.run_batch()
    for action in check.afterwards:
        action()


def exchange_messages(group: Group, activity: str, own: Message, pace: Pace) -> tuple[list[Message], bool]:
    """Return every rank's message, or none if all agree, and whether any rank is waiting for its GPU."""
    if not pace.gathering:
        term = (own.required + own.expected) % _MODULUS + own.is_waiting * _UNREADY
        waiting_ranks, total = divmod(_sum(group, activity, term), _UNREADY)
        if not total % _MODULUS:
            return [], bool(waiting_ranks)
    texts = gather_bytes(group, activity, json.dumps(own, separators=(",", ":")).encode(), pace.slot_bytes)
    parsed = {text: Message(*json.loads(text)) for text in set(texts)}
    messages = [parsed[text] for text in texts]
    differ = sum(message.expected for message in messages) % _MODULUS
    pace.gathering = _GATHERING_CHECKS if differ else max(0, pace.gathering - 1)
    needed_bytes = _HEADER_BYTES + max(map(len, parsed))
    if pace.slot_bytes < needed_bytes <= _LARGEST_SLOT_BYTES:
        pace.slot_bytes = 1 << needed_bytes.bit_length()
    elif not pace.gathering:
        pace.slot_bytes = _SLOT_BYTES
    return messages, any(message.is_waiting for message in messages)


def is_agreed(messages: Sequence[Message]) -> bool:
    """Return whether the ranks' required values are equal."""
    return not sum(message.required for message in messages) % _MODULUS


def _raise_if_failed(group: Group, messages: Sequence[Message]) -> None:
    if first := next((message.error for message in messages if message.error), None):
        failed = named(
            rank for rank, message in zip(group.ranks, messages, strict=True) if message.error == first
        )
        rank, (call, text) = group.ranks[group.member], first
        raise RunError(f"{failed.capitalize()} failed in {call}, so rank {rank} stops too.\n{text}")


def _raise_if_different(group: Group, activity: str, check: ConsistencyCheck) -> None:
    digests = gather_values(
        group, activity, [[values.among[:1], values.digest.hex()] for values in check.required]
    )
    for differing, by_rank in zip(check.required, zip(*digests, strict=False), strict=True):
        if (members := _disagreeing(by_rank)) and differing.investigate:
            differing.investigate()
        elif members:
            reports = gather_values(
                group, activity, [differing.message, {**differing.hints, **differing.values}]
            )
            require_equal(
                reports[members[0]][0], differing.advice, {group.ranks[at]: reports[at][1] for at in members}
            )


def _digest(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()


def _term(digest: bytes, among: Sequence[int], rank: int) -> int:
    """Return this rank's term of a sum that is zero if all ranks of `among` have the same digest."""
    return int.from_bytes(digest) * (1 - len(among) if rank == among[0] else 1)


def _disagreeing(digests: Sequence[tuple[list[int], str]]) -> list[int]:
    """Return the first group of ranks whose digests differ. Each digest comes with its group's first rank."""
    parts: dict[tuple[int, ...], list[int]] = {}
    for rank, (first, _) in enumerate(digests):
        parts.setdefault(tuple(first), []).append(rank)
    return next((ranks for ranks in parts.values() if len({digests[rank][1] for rank in ranks}) > 1), [])


def require_equal(message: str, advice: str, by_rank: Mapping[int, Mapping[str, str]]) -> None:
    """Raise an error that lists the values which differ between the ranks, if any do."""
    lines = []
    for name in dict.fromkeys(name for values in by_rank.values() for name in values):
        holders: dict[str, list[int]] = {}
        for rank, values in by_rank.items():
            holders.setdefault(values.get(name, "absent"), []).append(rank)
        if len(holders) > 1:
            sides = [f"{value} on {named(ranks)}" for value, ranks in holders.items()]
            lines.append(f"{name}: " + "; ".join(first_few(sides, _SHOWN)))
    if lines:
        raise RunError("\n  ".join([f"The ranks {message}:", *first_few(lines, _SHOWN)]) + f"\n{advice}")


def gather_bytes(group: Group, activity: str, payload: bytes, slot_bytes: int = _SLOT_BYTES) -> list[bytes]:
    """Every rank's payload. Short ones take one round, and a second carries the long ones."""
    with group.breaker.abort_on_error(activity):
        if len(group.ranks) == 1:
            return [payload]
        slots = _gather_slots(group, activity, len(payload).to_bytes(_HEADER_BYTES) + payload, slot_bytes)
        sizes = [int.from_bytes(slot[:_HEADER_BYTES]) for slot in slots]
        if max(sizes) + _HEADER_BYTES <= slot_bytes:
            slots = [slot[_HEADER_BYTES:] for slot in slots]
        else:
            slots = _gather_slots(group, activity, payload, max(sizes))
        return [slot[:size] for slot, size in zip(slots, sizes, strict=True)]


def gather_values(group: Group, activity: str, value: Any) -> list[Any]:
    texts = gather_bytes(group, activity, json.dumps(value).encode())
    parsed = {text: json.loads(text) for text in set(texts)}
    return [parsed[text] for text in texts]


def _sum(group: Group, activity: str, term: int) -> int:
    """The sum of every rank's term, for any number of ranks.

    `window` is the sum over the `span` ranks from this one on, and `rest` over `count % span` of them.
    """
    count, span, window, rest = len(group.ranks), 1, term, 0
    with group.breaker.abort_on_error(activity):
        while span < count:
            own = b"".join(part.to_bytes(_SUM_BYTES, signed=True) for part in (window, rest))
            theirs = bytearray(len(own))
            _shift(group, activity, memoryview(bytearray(own)), memoryview(theirs), span)
            if count & span:
                rest = window + int.from_bytes(theirs[_SUM_BYTES:], signed=True)
            window += int.from_bytes(theirs[:_SUM_BYTES], signed=True)
            span *= 2
    return window if span == count else rest


def _gather_slots(group: Group, activity: str, own: bytes, slot_bytes: int) -> list[bytes]:
    """Bruck's all-gather: slot `i` is of the rank `i` places on, and each round doubles the known slots."""
    count, member = len(group.ranks), group.member
    memory = bytearray(own[:slot_bytes].ljust(slot_bytes * count, b"\0"))
    slots, known = memoryview(memory), 1
    while known < count:
        fresh = min(known, count - known)
        _shift(
            group,
            activity,
            slots[: fresh * slot_bytes],
            slots[known * slot_bytes :][: fresh * slot_bytes],
            known,
        )
        known += fresh
    starts = ((rank - member) % count * slot_bytes for rank in range(count))
    return [bytes(memory[start : start + slot_bytes]) for start in starts]


def _shift(group: Group, activity: str, outgoing: memoryview, incoming: memoryview, places: int) -> None:
    """Send to the rank `places` before this one, and receive from the rank `places` after it."""
    count, pending = len(group.ranks), PendingOps(group, activity)
    pending.receive(torch.frombuffer(incoming, dtype=torch.uint8), (group.member + places) % count)
    pending.send(torch.frombuffer(outgoing, dtype=torch.uint8), (group.member - places) % count)
    pending.wait()
