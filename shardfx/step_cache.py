"""One call of a sharded model: agree on it, compile it unless it is cached, and run it."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardfx.compiler.capture import Call, Signature, bind, signature
from shardfx.compiler.capture.call import Loss
from shardfx.compiler.errors import CompileError, ShardfxWarning
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.program import HOST_KEY, Program
from shardfx.compiler.ir.trace import Mode, Trace
from shardfx.compiler.ops.random import call_key
from shardfx.frontend import Compiler
from shardfx.inputs import Inputs, Rows, require_values, whole_call
from shardfx.passes.request import Backend
from shardfx.planning import Plan
from shardfx.runtime.cluster.checksums import checksum, quick_checksum
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.execute.cuda_graphs import CudaGraphRunner, Run
from shardfx.runtime.execute.executor import Executor
from shardfx.runtime.model.members import Member, buffers_of
from shardfx.runtime.model.misuse import refuse_backward
from shardfx.runtime.model.shards import Shards, write_buffer

_CACHED_STEPS = 128
# A short last batch, or a layer that is unfrozen once, is no reason to warn.
_COMPILES_BEFORE_WARNING = 4
_FLAGS = ("training", "requires_grad")


@dataclass
class CompiledStep:
    """A compiled call on this rank."""

    signature: Signature
    facts: Facts  # of the call, known before compiling
    digest: str  # of the plan and its constants
    rows: Rows
    trace: Trace
    plan: Plan
    program: Program
    executor: Executor
    run: Run
    buffers: Mapping[str, Member]
    data_compared: bool = False


@dataclass(frozen=True)
class StepResult:
    result: Any
    gradients: dict[str, torch.Tensor]  # this rank's shards, by parameter


@dataclass
class StepCache:
    """The compiled calls of one model, and the state of its random ops."""

    compiler: Compiler
    shards: Shards
    inputs: Inputs
    loss: Loss | None
    seed: int
    backend: Backend
    counter: int = 0
    latest: dict[Mode, CompiledStep] = field(
        default_factory=dict
    )  # the latest compile of each mode, the newest last
    _cache: dict[Hashable, CompiledStep] = field(default_factory=dict)  # the least recently used first
    _compiles: Counter[Mode] = field(default_factory=Counter)

    def run(
        self,
        name: str,
        mode: Mode,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        parameters: Mapping[str, torch.Tensor] | None = None,
    ) -> StepResult:
        """Run the call `name`. Given other shards as `parameters`, it changes no buffer and no counter."""
        step, call = self.prepare(name, mode, args, kwargs, with_data=True)
        program = step.program
        with self.shards.world.guard(name):
            values = step.run([self._value(port, step, call, parameters) for port in program.inputs])
        results, gradients = {}, {}
        for port, value in zip(program.outputs, values, strict=True):
            if port.kind == "result":
                results[int(port.name)] = refuse_backward(value)
            elif port.kind == "grad":
                gradients[port.name] = value
            elif parameters is None:
                _update(step.buffers[port.name], value)
        self.counter += parameters is None
        return StepResult(step.trace.rebuild([results[index] for index in range(len(results))]), gradients)

    def prepare(
        self, name: str, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any], with_data: bool
    ) -> tuple[CompiledStep, Call]:
        """The step for a call, once all ranks agree on it. An example has no data that needs to agree."""
        world, model = self.shards.world, self.shards.model
        ahead_of = self.latest[mode].executor.first_communication if mode in self.latest else ""
        rows: Rows = {}
        if self.inputs.local:
            with world.roll_call(name) as roll:
                call = bind(model, self.loss, mode, args, kwargs)
                roll.ahead_of = ahead_of
                self.inputs.bring_shapes(roll, call)
            rows = self.inputs.rows(roll, call)
        with world.roll_call(name) as roll:
            call = bind(model, self.loss, mode, args, kwargs)
            if with_data:
                self.shards.check()
                require_values(call)
            whole = whole_call(call, rows)
            found = signature(model, whole, self.loss)
            key = (found, tuple(rows.items()))
            step = self._cache.pop(key, None)
            if step is not None:
                self._cache[key] = step
            facts = step.facts if step else _facts(found)
            roll.ahead_of = ahead_of
            roll.facts.append(facts)
            if with_data:
                self.inputs.bring_checksums(roll, call, quick_checksum)
            roll.note = [step and step.digest, step and step.data_compared]
        digests, compared = zip(*(roll.notes[:1] if roll.unanimous else roll.notes), strict=True)
        # Module attributes may differ between ranks, so one can miss its cache alone or find another plan.
        if step is None or len(set(digests)) > 1:
            step = self._cache[key] = self._compile(whole, found, facts, rows)
            if len(self._cache) > _CACHED_STEPS:
                del self._cache[next(iter(self._cache))]
        if with_data and not all(compared):
            with world.roll_call(name) as roll:
                self.inputs.bring_checksums(roll, call, checksum)
            step.data_compared = True
        return step, call

    def _compile(self, call: Call, found: Signature, facts: Facts, rows: Rows) -> CompiledStep:
        world = self.shards.world
        with world.roll_call("compiling") as roll:
            self.shards.check_structure()
            self._warn_if_repeated(call.mode, found, rows)
            compiled = self.compiler.compile(call.mode, *call.arguments(), rows=rows or None)
            trace, program = compiled.trace, self.compiler.program(compiled, world.rank, self.backend)
            plan_facts = _plan_facts(trace, program, found)
            roll.facts += plan_facts
        with world.guard("preparing the compiled step"):
            world.prepare(program)
            executor = Executor(program, world)
        buffers = buffers_of(self.shards.model)
        run = CudaGraphRunner(executor, program.inputs) if self.backend.replayed else executor
        plan, digest = Plan(compiled.partition), "".join(each.digest.hex() for each in plan_facts)
        step = CompiledStep(found, facts, digest, rows, trace, plan, program, executor, run, buffers)
        self.latest.pop(call.mode, None)
        self.latest[call.mode] = step
        self._compiles[call.mode] += 1
        return step

    def _warn_if_repeated(self, mode: Mode, found: Signature, rows: Rows) -> None:
        count = self._compiles[mode] + 1
        if count < _COMPILES_BEFORE_WARNING or count.bit_count() > 1:
            return
        before = self.latest[mode]
        changes = found.changes(before.signature) or [
            f"the ranks' rows of {name} changed from {before.rows.get(name)} to {counts}"
            for name, counts in rows.items()
            if before.rows.get(name) != counts
        ]
        warnings.warn(
            f"shardfx is compiling this model's call for the {count}th time, now because "
            f"{'; '.join(changes[:5]) or 'another rank needs it'}. Pad inputs to a few shapes, and keep "
            "values that change at every step in tensors.",
            ShardfxWarning,
            stacklevel=2,
        )

    def _value(
        self, port: Port, step: CompiledStep, call: Call, parameters: Mapping[str, torch.Tensor] | None
    ) -> torch.Tensor:
        if port.kind == "param":
            return self.shards.local(port.name) if parameters is None else parameters[port.name]
        if port.kind == "constant" and port.name in step.program.constants:
            return step.program.constants[port.name]
        if port == HOST_KEY:
            return call_key(self.seed, self.counter)
        if port.kind == "buffer":
            tensor: torch.Tensor = step.buffers[port.name].get()
        elif port.kind == "input":
            tensor = call.tensors[port.name].contiguous()
        elif port.kind == "constant":
            tensor = step.trace.constants[port.name]
        else:
            tensor = call_key(self.seed, self.counter)
        device = self.shards.world.device
        return tensor.detach().to(device, non_blocking=device.type == "cuda")


def _facts(found: Signature) -> Facts:
    advice = (
        "Every rank must pass inputs of the same shapes and the same other arguments, to a model in the same "
        "state. For each rank to pass its own rows, compile with local_inputs=True."
    )
    # Other attributes, like a module's `rank` or `device`, may differ for as long as the plans do not.
    flags = {name: text for name, text in found.describe().items() if name.rpartition(".")[2] in _FLAGS}
    values = replace(found, modules=()).describe() | flags
    return Facts("disagree on the inputs or on the model's state", advice, values)


def _plan_facts(trace: Trace, program: Program, found: Signature) -> list[Facts]:
    for tensor in trace.constants.values():
        if tensor.is_meta:
            raise CompileError(
                f"The model uses a tensor of shape {list(tensor.shape)} that is on the meta device, and "
                "nothing can fill it because it is not a parameter or a buffer. Register it as a buffer, or "
                "build the model under shardfx.empty_weights(), which leaves such tensors real."
            )
    constants = {
        f"constant {name} of shape {list(tensor.shape)}": checksum(tensor)
        for name, tensor in trace.constants.items()
    }
    return [
        Facts(
            "traced different values of a tensor that is not a parameter, a buffer or an input",
            "Register it as a buffer, which starts from rank 0's values, or pass it as an input.",
            constants,
        ),
        Facts(
            "compiled different plans",
            "They must run the same model and loss code, with the same versions of torch and shardfx. Pass "
            "each rank its own `dump` folder to compare their graphs.",
            {"the plan's fingerprint": program.fingerprint[:16]},
            hints=found.describe(),
        ),
    ]


def _update(member: Member, values: torch.Tensor) -> None:
    buffer = member.get()
    if buffer.shape == values.shape and buffer.dtype == values.dtype:
        write_buffer(buffer, values)
    else:
        member.set(values)
