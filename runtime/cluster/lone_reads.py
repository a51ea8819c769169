"""Lets one rank read sharded tensors while the other ranks do something else.

A read begins with a consistency check, like any call. If all ranks make the same read, they gather together.
Otherwise the others send their shards to one reader over Gloo, and then repeat their own check.

| The other rank is                       | It joins the reader's check from   |
|-----------------------------------------|------------------------------------|
| At its next call of shardfx             | That call's own check              |
| About to update its weights             | `before_update`                    |
| Blocked in a collective of the script's | The thread of `lone_calls.py`      |
| In `destroy_process_group`, or exiting  | `leave`, until all ranks have come |

The reader says which values it wants, so a rank that has since changed its shard cannot send wrong ones.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import sys
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch

from shardfx.compiler.errors import RunError
from shardfx.runtime.cluster.consistency import Message, Pace, exchange_messages, gather_values, is_agreed
from shardfx.runtime.cluster.deferred import Deferred
from shardfx.runtime.transport.base import as_bytes
from shardfx.runtime.transport.failures import named
from shardfx.runtime.transport.pending import Group, PendingOps

_KEEP_SECONDS = 2.0
_GPU_SECONDS = 2.0
_CATCH_UP_SECONDS = 10.0
# Another thread may begin a round while the script's thread sends other messages on the same group.
_ROUND_TAG = 1
_POLL_SECONDS = 0.001
_UPDATE_TERM = 2**64

Absence = Literal["blocked", "update", "destroy", "exit"]


class Source(Protocol):
    """Tensors that other ranks may ask for."""

    def find(self, description: Any) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]] | None:
        """Return this rank's shard and the function that turns it into the described one, if it has it."""


class Wanted(NamedTuple):
    """One tensor that a reader asks for."""

    name: str
    holders: Sequence[int]  # the ranks that have the parts which the reader lacks
    choices: Sequence[tuple[int, Any]]  # ways to get the values: a source's number, and a description


class Read(ABC):
    """A call that only reads sharded tensors, so that one rank may make it alone."""

    is_alone = False  # set by the check. The read is then complete, and the caller must not communicate
    needs_values = True  # without them, the read only finds out whether it could be served

    @abstractmethod
    def digest(self) -> int:
        """Return a number that is equal on ranks that read the same tensors."""

    @abstractmethod
    def wanted(self) -> list[Wanted]:
        """Return what the other ranks must send. Only a lone reader calls this."""

    @abstractmethod
    def collect(self, index: int, pending: PendingOps) -> None:
        """Assemble a wanted tensor, by receiving each holder's part through `pending`."""


class LoneReads:
    """Carries the messages of this process's consistency checks, and serves the reads that they reveal."""

    def __init__(self, pace: Pace, deferred: Deferred) -> None:
        self._pace, self._deferred = pace, deferred
        self.control: Group | None = None  # set once there is a model that a rank may read alone
        self.has_shards = False  # whether such a read may need values from the other ranks
        self.rounds = 0  # begun by this rank. All ranks take part in each
        self.needs_peers = False  # whether blocked ranks must join the round under way
        self.last_served = 0.0
        self.cache: dict[Any, Any] = {}  # for a lone reader, until all ranks next make a call together
        self._sources: weakref.WeakValueDictionary[int, Source] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._kept: list[tuple[float, object]] = []
        self._lock = threading.Lock()
        self._script_has_come = threading.Event()  # set while its thread waits for the lock
        self._has_served = False  # since the script's thread last looked at `deferred`
        self._gpu_deadline: float | None = None
        self._update_is_due = False

    def add_source(self, source: Source) -> int:
        """Return the number by which ranks ask for `source`. All ranks must add theirs in one order."""
        self._sources[number := next(self._numbers)] = source
        return number

    def keep_after(self, owner: object, tensors: object) -> weakref.finalize[Any, Any]:
        """Keep `tensors` briefly once `owner` is freed, in case this rank is on its way to the exit."""
        finalizer = weakref.finalize(owner, self._keep, tensors)
        finalizer.atexit = False
        return finalizer

    def _keep(self, tensors: object) -> None:
        if self.control is not None:
            self._kept.append((time.monotonic(), tensors))

    def close(self) -> None:
        """Serve no more reads, and free the tensors that were kept for them."""
        self.control, self._kept = None, []
        self.cache.clear()

    def release_kept(self) -> None:
        if self._kept and not self._lock.locked():
            self._kept = [entry for entry in self._kept if time.monotonic() < entry[0] + _KEEP_SECONDS]

    def exchange(
        self, group: Group, activity: str, own: Message, call: str = "", read: Read | None = None
    ) -> tuple[list[Message], bool]:
        """Like `exchange_messages`, but first complete any lone reads, whether of this rank or another."""
        if read is not None and not own.error:
            own = own._replace(read=(call, read.digest()))
        self._script_has_come.set()
        with self._lock:
            self._script_has_come.clear()
            return self._exchange(group, activity, own, read)

    def read_in_background(self, group: Group, call: str, read: Read) -> None:
        """Make a lone read from a thread other than the script's."""
        own = _absent("blocked")._replace(read=(f"{call} in a thread of rank {group.member}", 0))
        with self._lock:
            try:
                self._exchange(group, call, own, read)
            except RunError:
                if group.breaker.tripped:
                    raise
                # The other ranks may have finished an optimizer step that this one is still in.
                self._script_has_come.wait(_CATCH_UP_SECONDS)
                self._exchange(group, call, own, read)

    def join_while_blocked(self, number: int) -> None:
        """Take part in the round `number` from another thread, since the script's thread cannot."""
        if self._lock.acquire(blocking=False):
            try:
                if self.control is not None and number == self.rounds + 1:
                    self._exchange(self.control, "serving another rank's read", _absent("blocked"), None)
            finally:
                self._lock.release()

    def expect_update(self, always: bool) -> None:
        """Make the next `before_update` wait for readers, if `always` or if any rank has ever read alone."""
        self._update_is_due |= self.has_shards and (always or self.last_served > 0)

    def before_update(self) -> None:
        """Serve the ranks that still read the weights which this one is about to change.

        A reader cannot be refused instead, because `torch.save` empties its file before it reads anything.
        """
        if self._update_is_due and (group := self.control) and not torch.compiler.is_compiling():
            self._update_is_due = False
            # These terms cancel out if all ranks are here, so that no messages need to be gathered.
            term = _UPDATE_TERM * (1 if group.member else 1 - len(group.ranks))
            self.exchange(group, "the update of the weights", _absent("update")._replace(required=term))

    def leave(self, how: Absence) -> None:
        """Serve reads until the other ranks leave too, or until they make a call that needs this rank."""
        has_crashed = hasattr(sys, "last_value") and not sys.flags.interactive and not hasattr(sys, "ps1")
        if self.control is not None and not has_crashed:
            # A peer that has gone needs nothing more.
            with contextlib.suppress(RunError):
                self.exchange(self.control, "the end of its script", _absent(how))

    def _exchange(
        self, group: Group, activity: str, own: Message, read: Read | None
    ) -> tuple[list[Message], bool]:
        group = dataclasses.replace(group, tag=_ROUND_TAG)
        while True:
            if self._has_served and not own.absence:
                self._deferred.restart()  # since not every rank has looked at its queue in the last round
                own, self._has_served = own._replace(is_waiting=not self._deferred.is_ready()), False
            self.rounds += 1
            self.needs_peers = bool(own.read) or own.absence not in (None, "blocked")
            try:
                messages, is_anyone_waiting = exchange_messages(group, activity, own, self._pace)
            finally:
                self.needs_peers = False
            reader, absences = _choose_reader(messages), {message.absence for message in messages} - {None}
            if reader is None and not absences:
                self.cache.clear()
                self._kept, self._gpu_deadline = [], None
                return messages, is_anyone_waiting
            if reader is not None:
                is_reader = reader == group.member
                with group.breaker.abort_on_error(activity):
                    missing = self._serve(group, activity, reader, read if is_reader else None)
                self.last_served = time.monotonic()
                has_failed = any(message.error for message in messages)
                if missing and (has_failed or (not is_agreed(messages) and _have_one_call(messages))):
                    return messages, is_anyone_waiting  # the check will say how the ranks differ
                if missing and "update" in absences:
                    # The reader may have updated its weights already. It asks again once these ranks have.
                    self._has_served = True
                    if own.absence in ("update", "blocked") and not own.read:
                        return [], False
                    continue
            self._has_served = True
            if reader == group.member:
                assert read is not None
                read.is_alone = True
                if missing:
                    raise _unserved(reader, *missing)
                return [], False
            is_done = own.absence == "blocked" or (reader is None and _may_leave(own, messages))
            if own.absence and is_done and not own.read:
                return [], False

    def _serve(
        self, group: Group, activity: str, reader: int, read: Read | None
    ) -> tuple[str, list[int]] | None:
        """Send the reader what it wants, or return a missing tensor's name and the ranks that lack it."""
        request = read and (read.needs_values, read.wanted())
        needs_values, entries = gather_values(group, activity, request)[reader]
        wanted = [Wanted(*entry) for entry in entries]
        held = {index: tensor for index, tensor in enumerate(wanted) if group.member in tensor.holders}
        first_lacking = next((index for index, tensor in held.items() if not self._find(tensor)), None)
        lacking = gather_values(group, activity, first_lacking)
        if indices := [index for index in lacking if index is not None]:
            index = min(indices)
            return wanted[index].name, [rank for rank, first in enumerate(lacking) if first == index]
        if not needs_values:
            return None
        for index, tensor in enumerate(wanted):
            if read is not None:
                read.collect(index, PendingOps(group, activity))
            elif index in held:
                pending = PendingOps(group, f"sending {tensor.name} to rank {reader}")
                pending.send(as_bytes(self._host_copy(tensor, group.member)), reader)
                pending.wait()
        return None

    def _find(self, tensor: Wanted) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]] | None:
        for number, description in tensor.choices:
            if (source := self._sources.get(number)) and (located := source.find(description)):
                return located
        return None

    def _host_copy(self, tensor: Wanted, rank: int) -> torch.Tensor:
        if located := self._find(tensor):
            shard, derive = located
            copy = self._from_gpu(shard) if shard.is_cuda else shard.clone()
            # On GPUs the script's thread can get past a collective that has not finished.
            if self._find(tensor):
                return derive(copy).contiguous()
        raise RunError(f"Rank {rank} changed {tensor.name} while another rank was reading it.")

    def _from_gpu(self, shard: torch.Tensor) -> torch.Tensor:
        """Copy on another stream, because this one may be stuck in a collective that waits for the reader.

        No event marks the end of the work before that collective. The reader's GPU has finished the same
        work, so this one gets a fixed time to do so.
        """
        self._gpu_deadline = self._gpu_deadline or time.monotonic() + _GPU_SECONDS
        stream = torch.cuda.current_stream(shard.device)
        while not stream.query() and time.monotonic() < self._gpu_deadline:
            time.sleep(_POLL_SECONDS)
        with torch.cuda.stream(torch.cuda.Stream(shard.device)):
            return shard.cpu()


def _absent(how: Absence) -> Message:
    # The terms of ranks that agree cancel out. This one cancels nothing, so the ranks gather their messages.
    return Message(required=1, expected=0, is_waiting=False, payload=None, absence=how)


def _choose_reader(messages: Sequence[Message]) -> int | None:
    """Return the rank to serve in this round, unless nobody reads or all ranks read together.

    The rarest read goes first: the others may be a call that its rank is about to join.
    """
    reads = {rank: json.dumps(message.read) for rank, message in enumerate(messages) if message.read}
    counts = Counter(reads.values())
    if not reads or is_agreed(messages) or max(counts.values()) == len(messages):
        return None
    return min(reads, key=lambda rank: counts[reads[rank]])


def _have_one_call(messages: Sequence[Message]) -> bool:
    return len({message.read[0] if message.read else None for message in messages}) == 1


def _may_leave(own: Message, messages: Sequence[Message]) -> bool:
    """Whether this rank may stop serving reads.

    A rank that exits waits for those that only destroy their process group, since they may save next.
    Either kind waits for a rank that is about to update its weights, for the same reason.
    """
    absences = {message.absence for message in messages}
    if "update" in absences:
        return own.absence == "update"
    return own.absence == "destroy" or absences != {"destroy", "exit"}


def _unserved(reader: int, name: str, ranks: Sequence[int]) -> RunError:
    return RunError(
        f"Only rank {reader} reads the sharded tensor {name}, and {named(ranks)} cannot send the rest of its "
        "values. Either they went on and changed or freed their shards, or they never computed this tensor. "
        "Read weights after optimizer.step(), or put a barrier after the read, or read on every rank."
    )
