"""The compiled steps of one model: find one that serves a call, or else trace and compile one."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from shardfx.compiler.capture import Call, Signature
from shardfx.compiler.errors import warn
from shardfx.compiler.guards.graph_hash import Site
from shardfx.compiler.guards.state_guard import StateGuard
from shardfx.compiler.ir.sizes import Bindings, at_hints, bound, varies
from shardfx.compiler.ir.trace import Mode
from shardfx.compiler.rules.check_custom import check_user_rules
from shardfx.frontend import Compiler
from shardfx.passes.prepare.prune_backward import likely_used
from shardfx.passes.request import CompileRequest
from shardfx.runtime.cluster.consistency import ConsistencyCheck, ExpectedValues, consistency_check
from shardfx.runtime.model.shards import Shards
from shardfx.runtime.transport.failures import summary
from shardfx.runtime.transport.pending import Group
from shardfx.shapes.guards import Dim, Lengths, ShapeGuards
from shardfx.shapes.history import History
from shardfx.steps.guards import CallState, GuardManager, Miss, expected_constants
from shardfx.steps.step import Executable, Step, warn_of_uploads

LIMIT_BYTES = 256 * 2**20
# A layer that is unfrozen once is no reason to warn. Nor are the few programs that a model needs for one row,
# for fewer rows than ranks, or on either side of a window.
_COMPILES_BEFORE_WARNING, _SHAPES_BEFORE_WARNING = 4, 16


class Choice(NamedTuple):
    step: Step
    sizes: Bindings


class StepCache:
    """`peers` are the ranks that run the same step: all of them, or in the per-rank view one data shard's."""

    def __init__(self, compiler: Compiler, shards: Shards, guards: GuardManager, peers: Group) -> None:
        self._compiler, self._shards, self._guards, self._peers = compiler, shards, guards, peers
        self._steps: dict[Signature, list[Step]] = {}
        self._histories: dict[Hashable, History] = {}
        self._clock = itertools.count(1)
        self.latest: dict[Mode, Step] = {}  # the newest compile last
        self.compiles: Counter[Mode] = Counter()
        self._lasting: Counter[Mode] = Counter()  # compiles for a reason that may well come again
        self._warned = False
        self._lifted = frozenset[Site]()  # the Python numbers that have been seen to change
        self._last_used = frozenset[int]()  # the results that a loss outside the trace last used

    @property
    def nbytes(self) -> int:
        return sum(step.nbytes for steps in self._steps.values() for step in steps)

    def clear(self) -> None:
        self._steps.clear()

    def valid(self, call_state: CallState, lengths: Lengths | None) -> dict[str, Step]:
        """Return the steps whose guards pass, oldest first, by a label that is equal on peers that agree."""
        passing = [step for step in self._fitting(call_state, lengths) if step.guard.find(call_state.state)]
        return self._labelled(passing, call_state)

    def choose(
        self, valid: Mapping[str, Step], proposals: Iterable[Iterable[str]], lengths: Lengths
    ) -> Choice | None:
        """Return the oldest step that all peers propose. Those for fixed sizes precede their successors."""
        for label in sorted(set(valid).intersection(*proposals)):
            if (sizes := valid[label].shape_guards.bind(lengths)) is not None:
                valid[label].last_use = next(self._clock)
                return Choice(valid[label], sizes)
        return None

    def find_or_compile(self, call_state: CallState, call: Call, lengths: Lengths) -> Choice:
        """Return a step for a call that missed the cache. All peers must call this together."""
        world = self._shards.world
        with self._check() as check:
            valid, miss = self.valid(call_state, lengths), Miss([], frozenset())
            if not valid:
                with world.compiling():
                    fitting = self._fitting(call_state, lengths)
                    adopted, miss = self._guards.adopt(fitting, call_state.state, lengths)
                valid = self._labelled(adopted, call_state)
            check.payload = list(valid)
        if choice := self.choose(valid, check.payloads, lengths):
            return choice
        with world.compiling():
            step = self._compile(call_state, call, lengths, miss)
        sizes = step.shape_guards.bind(lengths)
        assert sizes is not None
        return Choice(step, sizes)

    def executable_for(self, step: Step, used: frozenset[int], sizes: Bindings) -> Executable:
        """Return the program for a loss that uses the results `used`. All peers must call this together."""
        request, self._last_used = replace(step.request, used=used), used
        with self._check() as check:
            step.executables[used] = (
                step.executables.pop(used) if used in step.executables else self._executable(request)
            )
            step.shape_guards.close()
            check.payload = step.shape_guards.holds(sizes)
        if all(check.payloads):
            return step.executable
        with self._check():  # this backward has assumed something of the sizes that this call does not meet
            return self._executable(replace(request, sizes=sizes, batch=bound(request.batch, sizes)))

    def _check(self) -> contextlib.AbstractContextManager[ConsistencyCheck]:
        return consistency_check(self._peers, "compiling")

    def _fitting(self, call_state: CallState, lengths: Lengths | None) -> list[Step]:
        steps = self._steps.get(call_state.signature, [])
        return [step for step in steps if lengths is None or step.shape_guards.bind(lengths) is not None]

    def _labelled(self, steps: Iterable[Step], call_state: CallState) -> dict[str, Step]:
        return {f"{step.serial:06} {self._guards.bind(step.guard, call_state.state)}": step for step in steps}

    def _compile(self, call_state: CallState, call: Call, lengths: Lengths, miss: Miss) -> Step:
        history = self._histories.get((call.mode, *lengths)) or History(lengths)
        build = functools.partial(self._build, call_state, call, self._lifted | miss.moved)
        shape_guards, step, refused = history.shape_guards(lengths), None, dict[Dim, str]()
        if shape_guards.shared_symbols:
            with self._check() as check:
                try:
                    step = build(shape_guards)
                except Warning:  # the user has asked for these to be raised
                    raise
                except Exception as error:  # if symbols are not to blame, it comes again with fixed sizes
                    refused = dict.fromkeys(
                        shape_guards.shared_symbols, f"compiling it for any size failed. {summary(error)}"
                    )
                pinned = {dim: f"{place} needs its value." for dim, place in shape_guards.pinned().items()}
                check.payload = [
                    step is not None,
                    [[*dim, reason] for dim, reason in (pinned or refused).items()],
                ]
            refused = {
                Dim(name, number): reason for _, dims in check.payloads for name, number, reason in dims
            }
            step = step if all(done for done, _ in check.payloads) else None
        with self._check() as check:
            self._warn_if_repeated(call_state, lengths, history, miss.causes)
            step = step or build(ShapeGuards(lengths, {}))
            check_user_rules(step.trace.graph, self._shards.world.device)
            check.required += [expected_constants(step.trace), _expected_plan(step, call_state)]
        if self._shards.world.device.type != "cpu":
            warn_of_uploads(step.trace, step.executable.program)
        step.shape_guards.close()
        self._lifted |= miss.moved
        self._histories.setdefault((call.mode, *lengths), history).add(lengths, refused)
        self._add(step)
        return step

    def _build(
        self, call_state: CallState, call: Call, lifted: frozenset[Site], shape_guards: ShapeGuards
    ) -> Step:
        """Trace, make the guards, and compile."""
        request, guard = self._trace(call_state, call, lifted, shape_guards)
        used = likely_used(guard.trace, self._last_used)
        executable = self._executable(replace(request, trace=guard.trace, lifted=guard.lifted, used=used))
        return Step(call.mode, call_state.signature, guard, shape_guards, {used: executable})

    def _trace(
        self, call_state: CallState, call: Call, lifted: frozenset[Site], shape_guards: ShapeGuards
    ) -> tuple[CompileRequest, StateGuard]:
        self._shards.check_structure()
        # The step keeps this call for later traces, so it must hold none of the caller's memory.
        blanks = {
            name: torch.empty(
                at_hints(shape_guards.shapes.get(name, ())), dtype=tensor.dtype, device="meta"
            ).requires_grad_(tensor.requires_grad)
            for name, tensor in call.tensors.items()
        }
        varying = {name: sizes for name, sizes in shape_guards.shapes.items() if varies(sizes)}
        call = replace(call.with_tensors(blanks), varying=varying)
        began = time.perf_counter()
        request = self._compiler.trace(call, shape_guards.rows)
        seconds = time.perf_counter() - began
        retrace = functools.partial(self._compiler.retrace, replace(call, values={}), request.batch)
        return request, self._guards.guard(request.trace, call_state.state, retrace, lifted, seconds)

    def _executable(self, request: CompileRequest) -> Executable:
        world = self._shards.world
        with world.compiling():
            request, compiled = self._compiler.compile_rank(request, world.rank)
            return Executable(request, compiled.program, compiled.outputs, world)

    def _add(self, step: Step) -> None:
        """Keep a new step, and drop those that were used longest ago to make room for it."""
        self.compiles[step.mode] += 1
        step.serial, step.last_use = self.compiles.total(), next(self._clock)
        self.latest.pop(step.mode, None)
        self.latest[step.mode] = step
        self._steps.setdefault(step.signature, []).append(step)
        # A loop that takes turns to train and evaluate needs both, however large they are.
        spare = [old for steps in self._steps.values() for old in steps if old not in self.latest.values()]
        for old in sorted(spare, key=lambda old: old.last_use):
            if self.nbytes > LIMIT_BYTES:
                self._steps[old.signature].remove(old)
                if not self._steps[old.signature]:
                    del self._steps[old.signature]

    def _warn_if_repeated(
        self, call_state: CallState, lengths: Lengths, history: History, changes: list[str]
    ) -> None:
        """Before a compile, say once what keeps causing them. `changes` are those to Python state."""
        mode = call_state.mode
        if mode not in self.latest or self._warned:
            return
        before = self.latest[mode]
        causes = call_state.signature.changes(before.signature) + changes
        lasting, advice = bool(causes), "Keep values that change at every step in tensors."
        if not causes:
            advice = "Pad the inputs to a few sizes, as with `pad PATTERN VALUE multiple=64` in the spec."
            for dim in before.shape_guards.misses(lengths):
                causes.append(f"{dim} is {lengths[dim]}, after {before.shape_guards.lengths[dim]}")
                if not lasting and (refusal := history.refusal(dim)):
                    lasting, advice = True, f"Each size of it needs a program, because {refusal}\n{advice}"
        self._lasting[mode] += lasting
        count = self.compiles[mode] + 1
        if 1 + self._lasting[mode] >= _COMPILES_BEFORE_WARNING or count >= _SHAPES_BEFORE_WARNING:
            self._warned = True
            cause = "; ".join(causes[:5]) or "another rank needs it, or its program had been dropped"
            message = f"shardfx is compiling this model's call again ({count} times so far), now because"
            warn(f"{message} {cause}. {advice}")


def _expected_plan(step: Step, call_state: CallState) -> ExpectedValues:
    advice = (
        "They must run the same model and loss code, with the same versions of torch and shardfx. Pass each "
        "rank its own `dump` folder to compare their graphs."
    )
    values = {"the plan's fingerprint": step.executable.program.fingerprint[:16]}
    return ExpectedValues("compiled different plans", advice, values, call_state.state.describe())
