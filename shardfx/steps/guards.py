"""Read the Python state at each call, and decide which compiled steps are right in it."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardfx.compiler.capture import Call, Signature, signature
from shardfx.compiler.capture.call import Loss
from shardfx.compiler.errors import CompileError, warn
from shardfx.compiler.guards.graph_hash import GraphHash, Site
from shardfx.compiler.guards.state_guard import Retrace, StateGuard
from shardfx.compiler.ir.checksums import Fingerprint, checksum
from shardfx.compiler.ir.trace import WITH_LOSS, Mode, Trace
from shardfx.compiler.state.python_state import State
from shardfx.compiler.state.summaries import describe_change
from shardfx.compiler.torch_private import version
from shardfx.runtime.cluster.consistency import ExpectedValues
from shardfx.runtime.model.members import Member, buffers_of
from shardfx.runtime.model.shards import Shards
from shardfx.shapes.guards import Lengths
from shardfx.steps.inputs import without_sizes
from shardfx.steps.step import Step

_TRACES_BEFORE_WARNING = 16


class CallState(NamedTuple):
    """All that decides a call's trace, apart from the sizes of its inputs."""

    mode: Mode
    signature: Signature
    state: State
    expected: ExpectedValues  # what peers must agree on


class Miss(NamedTuple):
    """Why no compiled step is right in a state."""

    causes: list[str]
    moved: frozenset[Site]  # the numbers that would make a step right if they were its inputs


class GuardManager:
    def __init__(self, shards: Shards, loss: Loss | None, peers: Sequence[int]) -> None:
        self._shards, self._loss, self._peers = shards, loss, peers
        self.buffers: dict[str, Member] = {}  # those of the modules that the model has now
        self._call_states: dict[Hashable, CallState] = {}
        self._checksums: dict[tuple[int, int], tuple[torch.Tensor, str]] = {}
        self._warned = False

    def call_state(self, call: Call) -> CallState:
        inputs, loss = call.others, self._loss if call.mode in WITH_LOSS else None
        key, call_signature = (loss is None, *sorted(inputs)), signature(without_sizes(call))
        if before := self._call_states.pop(key, None):
            before.state.inputs.update(inputs)
        state = before.state.now() if before else State(self._shards.model, loss, inputs)
        if before is None or state.walk is not before.state.walk:
            self._shards.check_structure()
            self.buffers = buffers_of(self._shards.model)
        if before and before.state.summaries is state.summaries and before.signature == call_signature:
            expected = before.expected
        else:
            advice = (
                "Ranks that compute on the same batch must pass the same arguments to a model in the same "
                "state. For each data shard to pass arguments of its own, compile with per_rank=True."
            )
            # Other attributes, like a module's `rank` or `device`, may differ as long as the plans do not.
            values = call_signature.describe() | state.flags()
            expected = ExpectedValues(
                "disagree on the inputs or on the model's state", advice, values, among=self._peers
            )
        self._call_states[key] = CallState(call.mode, call_signature, state, expected)
        return self._call_states[key]

    def guard(
        self, trace: Trace, state: State, retrace: Retrace, lifted: Collection[Site], seconds: float
    ) -> StateGuard:
        """Return the guard of a new step, whose trace took `seconds`."""
        self._checksums.clear()
        guard = StateGuard(trace, state, retrace, lifted)
        guard.seconds = seconds
        return guard

    def adopt(self, steps: Sequence[Step], state: State, lengths: Lengths) -> tuple[list[Step], Miss]:
        """Trace in a new state, and return the step that computes the same graph, if there is one."""
        traces, miss = dict[int, tuple[Trace, GraphHash]](), Miss([], frozenset())
        for step in sorted(steps, key=lambda step: (step.guard.distance(state), -step.serial)):
            guard = step.guard
            summaries, changed = guard.nearest(state).summaries, guard.nearest(state).changes(state)
            causes = [
                describe_change(path, summaries.get(path), state.summaries.get(path)) for path in changed
            ]
            miss = miss._replace(causes=miss.causes or causes)
            # Steps for fixed sizes are of the very same call, but each of the others has symbols of its own.
            symbols = step.serial if step.shape_guards.shared_symbols else 0
            if symbols not in traces:
                try:
                    trace = guard.retrace(state.loss, state.inputs)
                except CompileError:
                    continue  # compiling will say why, unless other sizes were to blame
                traces[symbols] = trace, GraphHash.of(trace)
            trace, graph_hash = traces[symbols]
            if graph_hash.ops != guard.graph_hash.ops:
                continue
            if moved := guard.moved(graph_hash):
                miss = miss._replace(moved=miss.moved or frozenset(moved))
                continue
            guard.adopt(trace, graph_hash, state)
            self._warn_if_always_traced(guard, causes)
            step.shape_guards.close()
            if step.shape_guards.bind(lengths) is not None:
                return [step], miss
        return [], miss

    def bind(self, guard: StateGuard, state: State) -> str:
        """Give a step this call's constants, and return a digest of their values."""
        guard.bind(state)
        known, self._checksums = self._checksums, {}
        digest = hashlib.blake2b(digest_size=8)
        for tensor in _plain(guard.trace).values() if len(self._peers) > 1 else ():
            key = id(tensor), version(tensor)
            self._checksums[key] = known.get(key) or (
                tensor,
                str(Fingerprint(tensor)) if tensor.is_cpu else "",
            )
            digest.update(self._checksums[key][1].encode())
        return digest.hexdigest()

    def read_device_constants(self) -> None:
        """Have the next digest cover the constants that are on a GPU too. The host waits for them."""
        for key, (tensor, text) in self._checksums.items():
            self._checksums[key] = tensor, text or checksum(tensor)

    def _warn_if_always_traced(self, guard: StateGuard, causes: list[str]) -> None:
        if guard.misses >= _TRACES_BEFORE_WARNING and not self._warned:
            self._warned = True
            cause = "; ".join(causes[:5]) or "Python reads the value of a tensor, or sets a global"
            warn(
                f"shardfx traces this model again at every call, now because {cause}. That is slow. "
                "Work out such a value outside the step, and pass it as an argument or keep it in a tensor."
            )


def _plain(trace: Trace) -> dict[str, torch.Tensor]:
    """Return the trace's constants that are not sharded. A sharded one differs from rank to rank."""
    return {name: tensor for name, tensor in trace.constants.items() if not isinstance(tensor, DTensor)}


def expected_constants(trace: Trace) -> ExpectedValues:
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
    return ExpectedValues(
        "traced different values of a tensor that is not a parameter, a buffer or an input",
        "Register it as a buffer, which starts from rank 0's values, or pass it as an input.",
        {
            f"constant {name} of shape {list(tensor.shape)}": checksum(tensor)
            for name, tensor in _plain(trace).items()
        },
    )
