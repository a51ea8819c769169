"""A compiled module inside eager code. Each of its calls is one node of torch's autograd graph."""

from __future__ import annotations

import copy
import functools
import weakref
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from shardfx.compiler.capture import Call
from shardfx.compiler.capture.subclasses import plain
from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.errors import RunError
from shardfx.compiler.guards.graph_hash import Site
from shardfx.compiler.ir.checksums import Fingerprint
from shardfx.compiler.ir.graph import Port, body, info, outputs, phase, tensor_type
from shardfx.compiler.ir.sizes import at_hints
from shardfx.compiler.ir.trace import Mode
from shardfx.compiler.ops.kernels import carries_context
from shardfx.compiler.ops.random import draw_key
from shardfx.compiler.torch_private import (
    backward_retains_graph,
    fate_of_gradient,
    hidden_from_dynamo,
    release_saved_tensors,
    storage_id,
)
from shardfx.eager.parts import PartCompiler
from shardfx.eager.weights import CallContext, Weights, in_memory_order
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.forward_backward import Half
from shardfx.runtime.model.shards import Shards
from shardfx.shapes.guards import ShapeGuards, lengths_of
from shardfx.steps.agenda import Agreement
from shardfx.steps.audits import Audits
from shardfx.steps.cache import Choice, StepCache
from shardfx.steps.calls import Steps
from shardfx.steps.guards import CallState, GuardManager
from shardfx.steps.inputs import Padded, without_sizes
from shardfx.steps.run import Gradients, Run
from shardfx.steps.step import Executable, Step

# A module that needs so many programs, or traces in a row, is faster without them.
_MOST_COMPILES, _MOST_TRACES = 16, 8
_TWINS_TRIED = 3
_ALONE = Agreement((), (), (), syncs=True, reduces=False)
_TOKEN = Port("grad", "")  # the call's token, which stands for a stack's weights in the autograd graph


@dataclass
class _PartShards:
    """What the cache and a run need of `Shards`, for one module."""

    compiler: PartCompiler
    world: World
    weights: Mapping[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.model, self.storage = self.compiler.model, self.compiler.storage

    def local(self, name: str) -> Tensor:
        return self.weights[name]

    def check_structure(self) -> None:
        """The call of the whole model has done that."""


class _TwinCache(StepCache):
    """Takes the programs of another module whose trace is equal, and shares its conditions on sizes."""

    twins: deque[Step]

    def _build(
        self, call_state: CallState, call: Call, lifted: frozenset[Site], shape_guards: ShapeGuards
    ) -> Step:
        lengths, own = shape_guards.lengths, self._steps.get(call_state.signature, ())
        candidates = [
            twin
            for twin in self.twins
            if twin.signature == call_state.signature
            and twin.shape_guards.shared_symbols == shape_guards.shared_symbols
            and twin.shape_guards.bind(lengths) is not None
            and not any(step.executables is twin.executables for step in own)
        ]
        for twin in candidates[-_TWINS_TRIED:]:
            _, guard = self._trace(call_state, call, lifted, twin.shape_guards)
            twin.shape_guards.close()
            if (
                (guard.graph_hash.ops, guard.lifted) == (twin.guard.graph_hash.ops, twin.guard.lifted)
                and not twin.guard.moved(guard.graph_hash)
                and twin.shape_guards.bind(lengths) is not None
            ):
                return Step(call.mode, call_state.signature, guard, twin.shape_guards, twin.executables)
        self.twins.append(step := super()._build(call_state, call, lifted, shape_guards))
        return step

    def _warn_if_repeated(self, *args: Any) -> None:
        """Such a module goes over to running eagerly."""


class CompiledModule:
    """A module whose program takes gathered weights, and returns this data shard's own gradients."""

    def __init__(self, steps: Steps, weights: Weights, compiler: PartCompiler, twins: deque[Step]) -> None:
        self.compiler, self._steps, self._weights, self._world = compiler, steps, weights, steps.shards.world
        self.rounds, shards = weights.rounds, cast(Shards, _PartShards(compiler, self._world))
        self._guards = GuardManager(shards, None, steps.peers.ranks)
        self._guards._warned = True
        self.cache = _TwinCache(compiler, shards, self._guards, steps.peers)
        self.cache.twins = twins
        self._audits: defaultdict[Mode, Audits] = defaultdict(Audits)
        # The results that the last backward used. They take effect with the next call of the model, because
        # activation checkpointing must find the program of forward when it calls this module again.
        self._used: weakref.WeakKeyDictionary[Step, frozenset[int]] = weakref.WeakKeyDictionary()
        self._used_next: dict[Step, frozenset[int]] = {}
        self.is_unsteady = False

    def begin_step(self) -> None:
        self._used |= self._used_next
        self._used_next.clear()

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        call, parameters = self.compiler.bind("forward", args, kwargs), self._steps.shards.parameters
        tensors = (*map(parameters.__getitem__, self.compiler.first_names.values()), *call.tensors.values())
        is_differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return replace(call, mode="autograd") if is_differentiable else call

    def choose(self, call: Call) -> Choice:
        """Return the step for `call`, and compile it if need be."""
        if len(self._steps.peers.ranks) > 1:
            # GPU kernels may round differently on each rank.
            tensors = call.tensors.items()
            values = {name: str(Fingerprint(tensor.detach())) for name, tensor in tensors if tensor.is_cpu}
            shapes = {f"the shape of {name}": str(list(tensor.shape)) for name, tensor in tensors}
            self.rounds.join_peers(f"the call of {self.compiler.name}", shapes | values)
        call_state, lengths, cache = self._guards.call_state(call), lengths_of(call, {}), self.cache
        is_alone = len(self._steps.peers.ranks) == 1  # and so need not agree on a cached step
        choice = cache.choose(cache.valid(call_state, lengths), (), lengths) if is_alone else None
        choice = choice or cache.find_or_compile(call_state, call, lengths)
        audits, guard = self._audits[call.mode], choice.step.guard
        wait = 0
        if audits.is_due:
            with self._world.compiling():
                wait = audits.run(guard)
        audits.count_call(wait)
        self.is_unsteady = self.cache.compiles[call.mode] >= _MOST_COMPILES or guard.misses >= _MOST_TRACES
        return choice

    def can_run(self, choice: Choice) -> bool:
        return True

    def run(self, call: Call, choice: Choice) -> Any:
        step = choice.step
        tensors = self.weight_inputs(step) | {
            Port("input", name): tensor for name, tensor in call.tensors.items()
        }
        step.guard.finish()
        run = _ModuleRun(
            name=f"the call of {self.compiler.name}",
            step=step,
            sizes=choice.sizes,
            given=(blank := without_sizes(call)),
            padded=Padded(blank, {}, {}),
            key=draw_key(self._world.device) if step.is_random else None,
            agreement=_ALONE,
            syncs=True,
            parameters=None,
            shards=cast(Shards, _PartShards(self.compiler, self._world)),
            data_shards=self._steps.data_shards,
            buffers=self._guards.buffers,
            addresses=(),
        )
        run.module, run.call = self, self._weights.call
        run.returned = _returned_arguments(weakref.ref(step))
        own = step.differentiable.difference(run.returned)
        used = self._used.setdefault(step, (step.request.used & own) or own or step.request.used)
        run.executable = step.executables.get(used) or self.cache.executable_for(step, used, choice.sizes)
        if step.differentiable:
            self._weights.writes.compiled.update(self.compiler.first_names.values())
            results = list(_Node.apply(run, list(tensors), *tensors.values()))  # type: ignore[no-untyped-call]
        else:
            results = run.results(tensors)
        # The caller may write to such a result, and then read the argument.
        for at, name in run.returned.items():
            results[at] = call.tensors[name]
        return run.rebuild(results)

    def executable_for(self, run: Run, used: frozenset[int]) -> Executable:
        if used == run.executable.request.used:
            return run.executable
        self._used_next[run.step] = used
        return self.cache.executable_for(run.step, used, run.sizes)

    def weight_inputs(self, step: Step) -> dict[Port, Tensor]:
        """Return the tensors through which autograd sends the gradients of the weights."""
        first_names, ports = self.compiler.first_names, step.read_ports
        return {
            port: self._weights.weight(first_names[port.name], full=False)
            for port in ports
            if port.kind == "param"
        }

    def program_weights(self, call: CallContext, tensors: Mapping[Port, Tensor]) -> Mapping[str, Tensor]:
        return {port.name: plain(tensor) for port, tensor in tensors.items() if port.kind == "param"}

    def agree(self, run: _ModuleRun, half: Half, gradients: tuple[str, ...] | None) -> Agreement:
        """Wait for the other data shards if `half` needs them. `gradients` is None in forward."""
        if items := self._steps.data_shards.agenda(half, run.sizes, True, (), reduces=False).items:
            self.rounds.meet(f"the {', '.join(map(str, items))} in {self.compiler.name}")
        return _ALONE


class CompiledStack(CompiledModule):
    """A module whose program takes the stored shards. Their gradients go straight to the rounds."""

    def can_run(self, choice: Choice) -> bool:
        """Whether a data shard that does not call the stack can take part in all its collectives."""
        executable, agenda = choice.step.executable, self._steps.data_shards.agenda
        halves = (executable.forward, executable.backward)
        return all(
            item.params
            for half in halves
            for item in agenda(half, choice.sizes, True, (), reduces=False).items
        )

    def weight_inputs(self, step: Step) -> dict[Port, Tensor]:
        token = self._weights.call.token
        return {_TOKEN: token} if token is not None and step.written["grad"] else {}

    def program_weights(self, call: CallContext, tensors: Mapping[Port, Tensor]) -> Mapping[str, Tensor]:
        return call.stored

    def agree(self, run: _ModuleRun, half: Half, gradients: tuple[str, ...] | None) -> Agreement:
        syncs, reduces = gradients is None or run.call.syncs, bool(gradients) and self.rounds.accumulates
        agenda = self._steps.data_shards.agenda(half, run.sizes, syncs, gradients or (), reduces=reduces)
        if gradients is None and not agenda.items:
            return _ALONE
        work = "the call" if gradients is None else "the backward" if gradients else "the inputs' gradients"
        place = f"{work} of {self.compiler.name}{'' if syncs else ' under no_sync'}"
        return self.rounds.agree(place, self.compiler.name, agenda)


def forward_flops(step: Step) -> int:
    return sum(flops(node) for node in body(step.trace.graph) if phase(node) == "forward")


@functools.lru_cache(maxsize=1024)
def _traced_strides(step: weakref.ref[Step]) -> list[Any]:
    return [at_hints(tensor_type(node).stride) for node in outputs(cast(Step, step()).trace.graph)]


@functools.lru_cache(maxsize=1024)
def _returned_arguments(step: weakref.ref[Step]) -> dict[int, str]:
    trace = cast(Step, step()).trace
    sources = zip(trace.outputs, (info(node).port for node in outputs(trace.graph)), strict=True)
    return {
        int(port.name): source.name
        for port, source in sources
        if port.kind == "result" and source and source.kind == "input"
    }


class _ModuleRun(Run):
    """Holds no activations or weights between forward and backward. Autograd does, so its hooks see them."""

    module: CompiledModule
    call: CallContext
    returned: Mapping[int, str]  # the results that are arguments, which the caller gets back themselves

    def agree(
        self, executable: Executable, half: Half, gradients: tuple[str, ...] | None = None
    ) -> Agreement:
        if not executable.is_connected:
            self.module.rounds.connect(executable.program)
        return self.module.agree(self, half, gradients)

    def results(self, tensors: Mapping[Port, Tensor]) -> list[Tensor]:
        self.give(tensors)
        self.agreement = self.agree(self.executable, self.executable.forward)
        results = self.forward()[0]
        self.give({})
        # The caller may take any view that it could take of the eager module's result.
        return [
            (in_memory_order(result, stride) if stride and all(stride) else result).detach()
            for result, stride in zip(results, _traced_strides(weakref.ref(self.step)), strict=False)
        ]

    def give(self, tensors: Mapping[Port, Tensor]) -> None:
        """Set the weights and the inputs."""
        inputs = {port.name: tensor for port, tensor in tensors.items() if port.kind == "input"}
        self.padded = Padded(self.given.with_tensors(inputs), {}, {})
        cast(_PartShards, self.shards).weights = self.module.program_weights(self.call, tensors)

    def _version(self, port: Port) -> tuple[int, int]:
        return 0, 0

    def _gradients(
        self, own: Mapping[Port, Tensor], served: Mapping[str, Tensor], agreement: Agreement
    ) -> Gradients:
        for terms in (served, {port.name: term for port, term in own.items() if port.kind == "grad"}):
            self.module.rounds.add_reduced(agreement, terms)
        return dict(own)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _ModuleRun, ports: list[Port], *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(ports, tensors, strict=True))
        results, values = run.results(given), run._values or []
        saved = {at: values[at] for at in sorted(run.executable.saved) if isinstance(values[at], Tensor)}
        # Forward runs again if the loss uses other results than expected. Otherwise an input is saved only
        # for autograd to notice a write to it.
        memory = set(map(storage_id, saved.values()))
        may_repeat = len(run.step.differentiable.difference(run.returned)) > 1
        kept = {
            port: tensor
            for port, tensor in given.items()
            if may_repeat or (port.kind == "input" and storage_id(tensor) in memory)
        }
        ctx.save_for_backward(*saved.values(), *kept.values())
        run._values = None
        ctx.others = [
            None if at in saved or at not in run.executable.saved else value
            for at, value in enumerate(values)
        ]
        ctx.run, ctx.numbers, ctx.kept = run, list(saved), list(kept)
        ctx.inputs = [(port, tensor.device, tensor.dtype) for port, tensor in given.items()]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(result for at, result in enumerate(results) if at not in run.step.differentiable)
        )
        return tuple(results)

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        run, count = ctx.run, len(ctx.numbers)
        given = {at: grad for at, grad in enumerate(grads) if grad is not None}
        if not given:
            return (None,) * (2 + len(ctx.inputs))
        if torch.is_grad_enabled():
            raise RunError(
                f"The backward of the compiled module {run.module.compiler.name} cannot be differentiated, "
                "as create_graph=True asks. Add `eager **` to the spec."
            )
        run.call.resume(run.call)
        tensors = [tensor.detach() for tensor in ctx.saved_tensors]
        release_saved_tensors(ctx)
        run.give(dict(zip(ctx.kept, tensors[count:], strict=True)))
        # The program overwrites what it has finished with.
        saved = tensors[:count]
        if backward_retains_graph():
            saved = copy.deepcopy(saved, {id(tensor): tensor for tensor in filter(carries_context, saved)})
        run._values = list(ctx.others)
        for number, tensor in zip(ctx.numbers, saved, strict=True):
            run._values[number] = tensor
        del tensors, saved
        run.module.rounds.join_peers(f"the backward of {run.module.compiler.name}", {})
        executable = run.module.executable_for(run, frozenset(given))
        trained = run.touched(executable.gradients)
        # `autograd.grad` may ask only for the inputs' gradients.
        is_wanted = ctx.inputs[0][0] == _TOKEN and fate_of_gradient(ctx.next_functions[0][0]) != "dropped"
        agreement = run.agree(executable, run.backward_half(executable), trained if is_wanted else ())
        gradients = run.backward(executable, given, agreement)
        run.give({})

        def gradient(port: Port, device: torch.device, dtype: torch.dtype) -> Tensor | None:
            if port.kind == "input":
                port = Port("input_grad", port.name)
                is_made = port in gradients and port not in run._untouched
                return gradients[port].to(device) if is_made else None
            if port.name not in trained:
                return None
            value = gradients.get(Port("grad", port.name))
            return torch.empty(0, dtype=dtype, device=device) if value is None else value  # on another stage

        return None, None, *(gradient(*entry) for entry in ctx.inputs)
