"""One call of a sharded model: agree on it, compile it unless it is cached, and run it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from shardfx.compiler.capture import Call, Signature, bind, signature
from shardfx.compiler.capture.call import Loss
from shardfx.compiler.capture.guards.guard import Guard
from shardfx.compiler.capture.subclasses import plain
from shardfx.compiler.errors import warn
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.printing import bytes_text
from shardfx.compiler.ir.program import HOST_KEY, Program
from shardfx.compiler.ir.sizes import Bindings
from shardfx.compiler.ir.trace import WITH_LOSS, Mode, Trace
from shardfx.compiler.ops.random import call_key
from shardfx.compiler.rules.check_custom import check_user_rules
from shardfx.frontend import Compiled, Compiler
from shardfx.guarding import Guarding, constant_facts
from shardfx.inputs import Inputs, require_values, whole_call, without_sizes
from shardfx.passes.request import Backend
from shardfx.planning import Plan
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.execute.cuda_graphs import CudaGraphRunner, Run
from shardfx.runtime.execute.executor import Executor
from shardfx.runtime.model.members import Member
from shardfx.runtime.model.misuse import refuse_backward
from shardfx.runtime.model.shards import Shards, write_buffer
from shardfx.shapes.attempt import attempt
from shardfx.shapes.domain import Domain, Lengths, lengths_of
from shardfx.shapes.programs import Entry, Programs

_BYTES_A_NODE = 12_000  # of Python objects, in all the graphs that a step keeps for each node of its trace
_WARNED_UPLOAD_BYTES = 4 * 2**20


@dataclass(eq=False)
class CompiledStep:
    """A compiled call on this rank."""

    guard: Guard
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
        own = (it for it in self.guard.variants[0].constants.values() if isinstance(it, torch.Tensor))
        constants = (*own, *self.program.constants.values())
        return sum(it.nbytes for it in constants) + _BYTES_A_NODE * len(self.trace.graph.nodes)


@dataclass(frozen=True)
class StepResult:
    result: Any
    gradients: dict[str, torch.Tensor | None]  # this rank's shards by parameter, or None on another stage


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
    latest: dict[Mode, CompiledStep] = field(default_factory=dict)  # the newest compile last
    programs: Programs[CompiledStep] = field(default_factory=Programs)

    def __post_init__(self) -> None:
        self.guarding = Guarding(self.shards, self.loss)

    def run(
        self,
        name: str,
        mode: Mode,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        parameters: Mapping[str, torch.Tensor] | None = None,
    ) -> StepResult:
        """Run the call `name`. Given other shards as `parameters`, it changes no buffer and no counter."""
        step, call, sizes = self.prepare(name, mode, args, kwargs, with_data=True)
        program = step.program
        with self.shards.world.guard(name), step.domain.guards.sealed():
            values = step.run([self.value(port, step, call, parameters) for port in program.inputs], sizes)
        untouched = step.trace.skips.untouched(call_key(self.seed, self.counter)) if step.trace.skips else ()
        results = {}
        gradients = dict.fromkeys(
            it.name for it in step.trace.outputs if it.kind == "grad" and it not in untouched
        )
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
        return StepResult(
            step.trace.rebuild([results[index] for index in range(len(results))], sizes), gradients
        )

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
                self.shards.check(roll)
                require_values(call)
            self.inputs.bring_whole_shapes(roll, call)
            call, rows = self.inputs.padded(call, shapes)
            found, lengths = signature(without_sizes(call)), lengths_of(call, rows)
            roll.facts.append(self.guarding.look(call, found))
            serving = self.guarding.admit(self.programs.serving(found, lengths), lengths)
            roll.ahead_of = ahead_of
            if with_data:
                self.inputs.bring_checksums(world, roll, call, wait=False)
            roll.note = list(serving)
        # Module attributes and guards may differ between ranks, so one can miss its cache alone.
        common = set(serving) if roll.unanimous else set(serving).intersection(*roll.notes)
        if common:
            entry, sizes = serving[min(common)]
        else:
            entry = self._compile(whole_call(call, rows), found, lengths)
            entry, sizes = self.programs.serving(found, lengths)[entry.serial]
        step = self.programs.use(entry)
        if with_data and not step.data_compared:
            with world.roll_call(name) as roll:
                self.inputs.bring_checksums(world, roll, call, wait=True)
            step.data_compared = True
        if with_data:
            self.guarding.begin(step.guard, name, mode)
        return step, call, sizes

    def _compile(self, call: Call, found: Signature, lengths: Lengths) -> Entry[CompiledStep]:
        world = self.shards.world

        def build(domain: Domain) -> tuple[Compiled, Program]:
            self.shards.check_structure()
            compiled = self.compiler.compile(
                call.mode, *call.arguments(), domain.rows, domain.shapes, guard=self.guarding.guard
            )
            return compiled, self.compiler.program(compiled, world.rank, self.backend)

        domain, built, refused = attempt(
            world, self.programs.history(call.mode, lengths).domain(lengths), build
        )
        with world.roll_call("compiling") as roll:
            self.programs.warn_if_repeated(call.mode, found, lengths, self.guarding.causes)
            compiled, program = built or build(domain)
            trace = compiled.trace
            check_user_rules(trace.graph, world.device)
            roll.facts += [constant_facts(trace), _plan_facts(program, self.guarding.state.describe())]
        self.guarding.compiled()
        if world.device.type != "cpu":
            _warn_of_uploads(trace, program)
        plan = Plan(compiled.partition)
        if call.mode in WITH_LOSS:  # only a plan needs the passes' graphs, and can make them again
            plan, program = Plan(compiled.partition.request), replace(program, graph=fx.Graph())
        with world.guard("preparing the compiled step"):
            world.prepare(program)
            executor = Executor(program, world)
        domain.close()
        assert compiled.guard
        guard, buffers = compiled.guard, self.guarding.buffers
        run: Run = executor
        if self.backend.replayed:
            run = CudaGraphRunner(executor, program.inputs, world, executor.channels_for)
        step = CompiledStep(guard, domain, trace, plan, program, executor, run, buffers)
        self.latest.pop(call.mode, None)
        self.latest[call.mode] = step
        entry = Entry(step, call.mode, found, domain, step.nbytes)
        self.programs.add(entry, refused)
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
        if port.kind == "given" and call.tensors[port.name].is_cpu:
            # A copy, since backward may read it after the caller has written the next batch there.
            return call.tensors[port.name].detach().clone(memory_format=torch.contiguous_format)
        if port.kind == "buffer":
            tensor: torch.Tensor = step.buffers[port.name].get()
        elif port.kind in ("input", "given"):
            tensor = _dense(call.tensors[port.name])
        elif port.kind == "constant":
            tensor = step.trace.constants[port.name]
        else:
            tensor = call_key(self.seed, self.counter)
        return self.shards.world.upload(plain(tensor))


def _warn_of_uploads(trace: Trace, program: Program) -> None:
    read = (trace.constants.get(port.name) for port in program.inputs if port.kind == "constant")
    on_host = [it for it in read if it is not None and it.is_cpu]
    if (total_bytes := sum(it.nbytes for it in on_host)) > _WARNED_UPLOAD_BYTES:
        largest = max(on_host, key=lambda it: it.nbytes)
        warn(
            f"The step reads {bytes_text(total_bytes)} of tensors in host memory that are no inputs, so each "
            f"call copies them to the GPU. The largest has the shape {list(largest.shape)}. Register them "
            "as buffers, or move them to this rank's GPU before the call."
        )


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous, unless it has its channels last, which convolutions keep and are faster in."""
    formats = (torch.channels_last, torch.channels_last_3d)
    return tensor if any(tensor.is_contiguous(memory_format=it) for it in formats) else tensor.contiguous()


def _plan_facts(program: Program, hints: Mapping[str, str]) -> Facts:
    advice = (
        "They must run the same model and loss code, with the same versions of torch and shardfx. Pass each "
        "rank its own `dump` folder to compare their graphs."
    )
    return Facts(
        "compiled different plans", advice, {"the plan's fingerprint": program.fingerprint[:16]}, hints
    )


def update_buffer(member: Member, values: torch.Tensor) -> None:
    buffer = member.get()
    if buffer.shape == values.shape and buffer.dtype == values.dtype:
        write_buffer(buffer, values)
    else:
        member.set(values)
