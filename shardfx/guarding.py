"""Keeps a model's compiled steps true to its Python state, on all ranks alike.

Before each call the guards read that state. Behind them, an audit traces the step again now and then.
"""

from __future__ import annotations

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import torch
from torch.distributed.tensor import DTensor

from shardfx.compiler.capture import Call, Signature
from shardfx.compiler.capture.call import Loss
from shardfx.compiler.capture.errors import refusal
from shardfx.compiler.capture.guards.facts import describe_change
from shardfx.compiler.capture.guards.guard import Guard, Retrace
from shardfx.compiler.capture.guards.python_state import State
from shardfx.compiler.capture.guards.skeleton import Site, Skeleton
from shardfx.compiler.errors import CompileError, RunError, warn
from shardfx.compiler.ir.sizes import Bindings
from shardfx.compiler.ir.trace import WITH_LOSS, Mode, Trace
from shardfx.compiler.torch_private import version
from shardfx.runtime.cluster.checksums import Fingerprint, checksum
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.model.members import Member, buffers_of
from shardfx.runtime.model.shards import Shards
from shardfx.shapes.domain import Lengths
from shardfx.shapes.programs import Entry

# Audits take this share of the time. They also come at calls 2, 4, 8 and so on, as far as a trace is so quick
# that nobody will notice: for each of the first audits and for all later ones, it may take so many seconds.
_AUDIT_SHARE, _FREE_SECONDS, _LATER_FREE_SECONDS = 0.0025, (2.0, 0.5), 0.1
_TRACES_BEFORE_WARNING = 16
_STALE = (
    "this computes something else than when it was traced, from a value that shardfx cannot watch. "
    "Steps since call {call} may have used the old value. Keep it in an attribute, a dict or a tensor that "
    "the code reaches by name, or pass it as an argument."
)


class _Guarded(Protocol):
    guard: Guard


Step = TypeVar("Step", bound=_Guarded)


@dataclass
class _Audits:
    """Of one mode. All ranks count the same calls."""

    calls: int = 0
    last: int = 1
    verified: int = 1
    due: int = 2
    count: int = 0
    since: float = field(default_factory=time.perf_counter)


class Guarding:
    """`look` at a call, `admit` the steps that are right for it or `guard` a new one, and `begin` one."""

    def __init__(self, shards: Shards, loss: Loss | None) -> None:
        self._shards, self._loss = shards, loss
        self.buffers: dict[str, Member] = {}  # those of the modules that the model has now
        self.causes: list[str] = []  # why no step was admitted
        self._states: dict[Hashable, State] = {}
        self._moving: set[Site] = set()
        self._moved: set[Site] = set()
        self._agreement: tuple[object, Signature, Facts] | None = None
        self._checksums: dict[tuple[int, int], tuple[torch.Tensor, str]] = {}
        self._audits: defaultdict[Mode, _Audits] = defaultdict(_Audits)
        self._warned = False

    def look(self, call: Call, found: Signature) -> Facts:
        """Read the state. Gives what all ranks must agree on."""
        inputs, loss = call.others, self._loss if call.mode in WITH_LOSS else None
        key = loss is None, *sorted(inputs)
        if before := self._states.pop(key, None):
            before.inputs.update(inputs)
        state = before.now() if before else State(self._shards.model, loss, inputs)
        if before is None or state.walk is not before.walk:
            self._shards.check_structure()
            self.buffers.clear()
            self.buffers.update(buffers_of(self._shards.model))
        self.state = self._states[key] = state
        if self._agreement is None or self._agreement[0] is not state.facts or self._agreement[1] != found:
            advice = (
                "Every rank must pass the same arguments, apart from the rows of local_inputs, to a model in "
                "the same state."
            )
            # Other attributes, like a module's `rank` or `device`, may differ as long as the plans do not.
            facts = Facts(
                "disagree on the inputs or on the model's state", advice, found.describe() | state.flags()
            )
            self._agreement = state.facts, found, facts
        return self._agreement[2]

    def admit(
        self, serving: Mapping[int, tuple[Entry[Step], Bindings]], lengths: Lengths
    ) -> dict[str, tuple[Entry[Step], Bindings]]:
        """Those that are right in this state, each under a text that is equal on ranks with equal values."""
        self.causes, self._moved = [], set()
        admitted = [it for it in serving.values() if it[0].step.guard.find(self.state)]
        if not admitted:
            admitted = self._adopt([entry for entry, _ in serving.values()], lengths)
        self._admitted = time.perf_counter()
        return {
            f"{entry.serial:09} {self._digest(entry.step.guard)}": (entry, sizes) for entry, sizes in admitted
        }

    def _adopt(self, entries: list[Entry[Step]], lengths: Lengths) -> list[tuple[Entry[Step], Bindings]]:
        """Trace in the new state, and look for a step that computes that."""
        state, traces = self.state, dict[int, tuple[Trace, Skeleton]]()
        for entry in sorted(entries, key=lambda it: (it.step.guard.distance(state), -it.serial)):
            guard = entry.step.guard
            facts, changed = guard.nearest(state).facts, guard.nearest(state).changes(state)
            causes = [describe_change(path, facts.get(path), state.facts.get(path)) for path in changed]
            self.causes = self.causes or causes
            # Steps for fixed sizes are of the very same call, but each of the others has symbols of its own.
            subject = entry.serial if entry.domain.leaders else 0
            if subject not in traces:
                try:
                    trace = guard.retrace(state.loss, state.inputs)
                except CompileError:
                    continue  # compiling will say why, unless other sizes were to blame
                traces[subject] = trace, Skeleton.of(trace)
            trace, skeleton = traces[subject]
            if skeleton.ops != guard.skeleton.ops:
                continue
            if moved := guard.moved(skeleton):
                self._moved = self._moved or moved
                continue
            guard.adopt(trace, skeleton, state)
            self._warn_if_always_traced(guard, causes)
            entry.domain.close()
            if (sizes := entry.domain.bind(lengths)) is not None:
                return [(entry, sizes)]
        return []

    def _warn_if_always_traced(self, guard: Guard, causes: list[str]) -> None:
        if guard.misses >= _TRACES_BEFORE_WARNING and not self._warned:
            self._warned = True
            cause = "; ".join(causes[:5]) or "Python reads the value of a tensor, or sets a global"
            warn(
                f"shardfx traces this model again at every call, now because {cause}. That is slow. "
                "Work out such a value outside the step, and pass it as an argument or keep it in a tensor."
            )

    def _digest(self, guard: Guard) -> str:
        guard.bind(self.state)
        known, self._checksums = self._checksums, {}
        for tensor in _plain(guard.trace).values():
            key = id(tensor), version(tensor)
            self._checksums[key] = known.get(key) or (
                tensor,
                str(Fingerprint(tensor)) if tensor.is_cpu else "",
            )
        texts = "".join(self._checksums[id(it), version(it)][1] for it in _plain(guard.trace).values())
        return hashlib.blake2b(texts.encode(), digest_size=8).hexdigest()

    def guard(self, trace: Trace, retrace: Retrace) -> Guard:
        """For a step that is being compiled. The numbers that have been seen to move become its inputs."""
        self._checksums.clear()
        guard = Guard(trace, self.state, retrace, self._moving | self._moved)
        guard.seconds = time.perf_counter() - self._admitted
        return guard

    def compiled(self) -> None:
        """Once all ranks have, so that they go on lifting the same numbers."""
        self._moving |= self._moved

    def begin(self, guard: Guard, name: str, mode: Mode) -> None:
        """Just before the step runs. Its Python code does not, so this makes the changes that it would."""
        audits = self._audits[mode]
        audits.calls += 1
        if audits.calls == 1:
            audits.since = time.perf_counter()
        if audits.calls >= audits.due:
            self._audit(guard, name, audits)
        guard.finish()

    def _audit(self, guard: Guard, name: str, audits: _Audits) -> None:
        start, last, audits.due = time.perf_counter(), audits.last, audits.calls + 1
        with self._shards.world.roll_call(name) as roll:
            # A call that was traced anyway needs none, and nor can a slow trace come in a quick one's turn.
            affordable = max(_free_seconds(audits.count - 1), _AUDIT_SHARE * (start - audits.since))
            if not guard.misses and (not audits.count or guard.seconds < 2 * affordable):
                if origin := guard.audit():
                    raise RunError(str(refusal(origin, _STALE.format(call=audits.verified))))
                guard.seconds, audits.verified = time.perf_counter() - start, audits.calls
            roll.facts.append(constant_facts(guard.trace))
            call_seconds = (start - audits.since) / (audits.calls - last)
            wait = math.ceil(guard.seconds / (_AUDIT_SHARE * call_seconds))
            roll.note = min(wait, audits.calls) if guard.seconds < _free_seconds(audits.count) else wait
        audits.count, audits.last, audits.since = audits.count + 1, audits.calls, time.perf_counter()
        audits.due = audits.calls + max(roll.notes)


def _free_seconds(audits_so_far: int) -> float:
    return _FREE_SECONDS[audits_so_far] if audits_so_far < len(_FREE_SECONDS) else _LATER_FREE_SECONDS


def _plain(trace: Trace) -> dict[str, torch.Tensor]:
    """Of a sharded constant, each rank has another part."""
    return {name: it for name, it in trace.constants.items() if not isinstance(it, DTensor)}


def constant_facts(trace: Trace) -> Facts:
    for tensor in trace.constants.values():
        # It is gathered by the ranks that use it, and those of its own stage might not be among them.
        if isinstance(tensor, DTensor) and tensor.device_mesh.size() < torch.distributed.get_world_size():
            raise CompileError(
                f"The model or the loss uses a tensor of shape {list(tensor.shape)} that only one stage of a "
                "pipeline holds, such as a copy of a parameter. Make the copy before shardfx.compile, or "
                "with full_tensor()."
            )
        if tensor.is_meta:
            raise CompileError(
                f"The model uses a tensor of shape {list(tensor.shape)} that is on the meta device, and "
                "nothing can fill it because it is not a parameter or a buffer. Register it as a buffer, or "
                "build the model under shardfx.empty_weights(), which leaves such tensors real."
            )
    return Facts(
        "traced different values of a tensor that is not a parameter, a buffer or an input",
        "Register it as a buffer, which starts from rank 0's values, or pass it as an input.",
        {f"constant {name} of shape {list(it.shape)}": checksum(it) for name, it in _plain(trace).items()},
    )
