"""One call of a sharded model: agree on it, compile it unless it is cached, and run it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardfx.compiler.capture import Call, Signature, bind, signature
from shardfx.compiler.capture.call import Loss
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.program import HOST_KEY, Program
from shardfx.compiler.ir.sizes import Bindings
from shardfx.compiler.ir.trace import Mode, Trace
from shardfx.compiler.ops.random import call_key
from shardfx.frontend import Compiler
from shardfx.inputs import Inputs, require_values, whole_call, without_sizes
from shardfx.passes.request import Backend
from shardfx.planning import Plan
from shardfx.runtime.cluster.checksums import checksum, quick_checksum
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.execute.cuda_graphs import CudaGraphRunner, Run
from shardfx.runtime.execute.executor import Executor
from shardfx.runtime.model.members import Member, buffers_of
from shardfx.runtime.model.misuse import refuse_backward
from shardfx.runtime.model.shards import Shards, write_buffer
from shardfx.shapes.domain import Domain, Lengths, lengths_of
from shardfx.shapes.programs import Entry, Programs

_BYTES_A_NODE = 12_000  # of Python objects, in all the graphs that a step keeps for each node of its trace
_FLAGS = ("training", "requires_grad")


@dataclass(eq=False)
class CompiledStep:
    """A compiled call on this rank."""

    facts: Facts  # of the call, known before compiling
    domain: Domain
    trace: Trace
    plan: Plan
    program: Program
    executor: Executor
    run: Run
    buffers: Mapping[str, Member]
    data_compared: bool = False

    @property
    def nbytes(self) -> int:
        """About what the step keeps alive."""
        constants = (*self.trace.constants.values(), *self.program.constants.values())
        return sum(it.nbytes for it in constants) + _BYTES_A_NODE * len(self.trace.graph.nodes)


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
    programs: Programs[CompiledStep] = field(default_factory=Programs)

    def run(
        self,
        name: str,
        mode: Mode,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        parameters: Mapping[str, torch.Tensor] | None = None,
    ) -> StepResult:
        """Run the call `name`. Given other shards as `parameters`, it changes no buffer and no counter."""
        step, call, _ = self.prepare(name, mode, args, kwargs, with_data=True)
        program = step.program
        with self.shards.world.guard(name):
            values = step.run([self.value(port, step, call, parameters) for port in program.inputs])
        results, gradients = {}, {}
        untouched = step.trace.skips.untouched(call_key(self.seed, self.counter)) if step.trace.skips else ()
        for port, value in zip(program.outputs, values, strict=True):
            if port in untouched:
                continue
            if port.kind == "result":
                results[int(port.name)] = refuse_backward(value)
            elif port.kind == "grad":
                gradients[port.name] = value
            elif parameters is None:
                update_buffer(step.buffers[port.name], value)
        self.counter += parameters is None
        return StepResult(step.trace.rebuild([results[index] for index in range(len(results))]), gradients)

    def prepare(
        self, name: str, mode: Mode, args: Sequence[Any], kwargs: Mapping[str, Any], with_data: bool
    ) -> tuple[CompiledStep, Call, Bindings]:
        """The step for a call once all ranks agree on it, the padded call, and the sizes to run it with.

        An example has no data that needs to agree.
        """
        world, model = self.shards.world, self.shards.model
        ahead_of = self.latest[mode].executor.first_communication if mode in self.latest else ""
        shapes = None
        if self.inputs.local:
            with world.roll_call(name) as shapes:
                shapes.ahead_of = ahead_of
                self.inputs.bring_shapes(shapes, bind(model, self.loss, mode, args, kwargs))
        with world.roll_call(name) as roll:
            call = bind(model, self.loss, mode, args, kwargs)
            if with_data:
                self.shards.check()
                require_values(call)
            self.inputs.bring_whole_shapes(roll, call)
            call, rows = self.inputs.padded(call, shapes)
            found, lengths = signature(model, without_sizes(call), self.loss), lengths_of(call, rows)
            serving = self.programs.serving(found, lengths)
            facts = next((entry.step.facts for entry, _ in serving.values()), None) or _facts(found)
            roll.ahead_of = ahead_of
            roll.facts.append(facts)
            if with_data:
                self.inputs.bring_checksums(roll, call, quick_checksum)
            roll.note = list(serving)
        # Module attributes and guards may differ between ranks, so one can miss its cache alone.
        common = set(serving) if roll.unanimous else set(serving).intersection(*roll.notes)
        if common:
            entry, sizes = serving[min(common)]
        else:
            entry = self._compile(whole_call(call, rows), found, facts, lengths)
            entry, sizes = self.programs.serving(found, lengths)[entry.serial]
        step = self.programs.use(entry)
        if with_data and not step.data_compared:
            with world.roll_call(name) as roll:
                self.inputs.bring_checksums(roll, call, checksum)
            step.data_compared = True
        return step, call, sizes

    def _compile(self, call: Call, found: Signature, facts: Facts, lengths: Lengths) -> Entry[CompiledStep]:
        world, domain = self.shards.world, Domain(lengths, {})
        with world.roll_call("compiling") as roll:
            self.shards.check_structure()
            self.programs.warn_if_repeated(call.mode, found, lengths)
            compiled = self.compiler.compile(call.mode, *call.arguments(), rows=domain.rows or None)
            trace, program = compiled.trace, self.compiler.program(compiled, world.rank, self.backend)
            roll.facts += _plan_facts(trace, program, found)
        with world.guard("preparing the compiled step"):
            world.prepare(program)
            executor = Executor(program, world)
        domain.close()
        buffers = buffers_of(self.shards.model)
        run = CudaGraphRunner(executor, program.inputs, world) if self.backend.replayed else executor
        step = CompiledStep(facts, domain, trace, Plan(compiled.partition), program, executor, run, buffers)
        self.latest.pop(call.mode, None)
        self.latest[call.mode] = step
        entry = Entry(step, call.mode, found, domain, step.nbytes)
        self.programs.add(entry, {})
        return entry

    def value(
        self, port: Port, step: CompiledStep, call: Call, parameters: Mapping[str, torch.Tensor] | None
    ) -> torch.Tensor:
        """What `step` is given for `port`."""
        if port.kind == "param":
            return self.shards.local(port.name) if parameters is None else parameters[port.name]
        if port.kind == "constant" and port.name in step.program.constants:
            return step.program.constants[port.name]
        if port == HOST_KEY:
            return call_key(self.seed, self.counter)
        if port.kind == "buffer":
            tensor: torch.Tensor = step.buffers[port.name].get()
        elif port.kind == "input":
            tensor = _dense(call.tensors[port.name])
        elif port.kind == "constant":
            tensor = step.trace.constants[port.name]
        else:
            tensor = call_key(self.seed, self.counter)
        device = self.shards.world.device
        return tensor.detach().to(device, non_blocking=device.type == "cuda")


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, unless it has its channels last, which convolutions keep and are faster in."""
    formats = (torch.channels_last, torch.channels_last_3d)
    return tensor if any(tensor.is_contiguous(memory_format=it) for it in formats) else tensor.contiguous()


def _facts(found: Signature) -> Facts:
    advice = (
        "Every rank must pass the same arguments, apart from the rows of local_inputs, to a model in the "
        "same state."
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


def update_buffer(member: Member, values: torch.Tensor) -> None:
    buffer = member.get()
    if buffer.shape == values.shape and buffer.dtype == values.dtype:
        write_buffer(buffer, values)
    else:
        member.set(values)
