"""Calls whose results have a backward, so that the loss can be any Python outside the trace.

A call is one node of torch's autograd graph. Its forward runs the first half of a program, and keeps the
values that the second half needs. A program is made for the results that the loss uses. Only backward shows
which they are, so forward goes by the time before. If that was wrong, or in a second backward, the first half
runs again.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.capture import Call, bind
from shardfx.compiler.capture.result_grads import differentiable, with_sizes
from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.graph import Port, info, placeholders
from shardfx.compiler.ir.program import Program
from shardfx.compiler.ir.sizes import Bindings, bound
from shardfx.compiler.ir.trace import Mode, Trace
from shardfx.compiler.ops.random import call_key
from shardfx.compiler.torch_private import version
from shardfx.passes.request import CompileRequest
from shardfx.planning import Plan
from shardfx.runtime.cluster.roll_call import Facts
from shardfx.runtime.execute.executor import Executor
from shardfx.runtime.execute.halves import halves
from shardfx.runtime.model.gradients import as_gradient
from shardfx.runtime.model.retired import mark_missing_gradients
from shardfx.shapes.unpadding import Unpadding
from shardfx.step_cache import CompiledStep, StepCache, update_buffer


class _Variant:
    """A step's program for one choice of used results."""

    def __init__(self, plan: Plan, program: Program, executor: Executor) -> None:
        self.plan, self.program, self.executor = plan, program, executor
        source = plan._source
        self.request = source if isinstance(source, CompileRequest) else source.request
        self.used = frozenset(differentiable(self.request.trace))
        self.gradients = frozenset(self.request.trace.outputs)
        self.first, self.second, self.saved = halves(program)
        self._aliased: list[int] | None = None

    def aliased(self, values: list[Any], sizes: Bindings) -> list[int]:
        """The outputs of the first half that lie in memory which the second will read."""
        if self._aliased is None or sizes:
            saved = (values[number] for number in self.saved)
            memory = {it.untyped_storage().data_ptr() for it in saved if isinstance(it, Tensor)}
            outputs = self.first.outputs.values()
            self._aliased = [it for it in outputs if values[it].untyped_storage().data_ptr() in memory]
        return self._aliased


class _Variants:
    """All of a step's programs, and what they have in common."""

    def __init__(self, step: CompiledStep, rank: int) -> None:
        self.latest = _Variant(step.plan, step.program, step.executor)
        self.by_used = {self.latest.used: self.latest}
        self.unpadding = Unpadding(self.latest.request, rank)
        self.differentiable = frozenset(differentiable(step.trace))
        self.gradients = [port for port in step.trace.outputs if port.kind in ("grad", "input_grad")]
        ports = (info(node).port for node in placeholders(step.trace.graph) if node.users)
        self.reads = [port for port in ports if port and port.kind in ("param", "input")]


class Autograd:
    def __init__(self, steps: StepCache) -> None:
        self.steps, self.calls = steps, 0
        self._variants: weakref.WeakKeyDictionary[CompiledStep, _Variants] = weakref.WeakKeyDictionary()

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """What the model returns, with this rank's rows and without the padding that `pad` added."""
        steps = self.steps
        mode: Mode = "autograd" if torch.is_grad_enabled() else "forward"
        step, call, sizes = steps.prepare("the forward call", mode, args, kwargs, with_data=True)
        if step not in self._variants:
            self._variants[step] = _Variants(step, steps.shards.world.rank)
        variants, self.calls = self._variants[step], self.calls + 1
        run = _Run(self, step, variants, call, sizes)
        results = _Node.apply(run, *run.leaves.values()) if run.leaves else run.forward()  # type: ignore[no-untyped-call]
        if padded := steps.inputs.padding.of(call):
            given = bind(steps.shards.model, None, mode, args, kwargs)
            results = variants.unpadding.apply(results, given, call, padded, sizes)
        return step.trace.rebuild(results, sizes)

    def variant(self, step: CompiledStep, used: frozenset[int], sizes: Bindings) -> _Variant:
        """The program for a loss that has used other results than were expected. All ranks must ask."""
        variants, world = self._variants[step], self.steps.shards.world
        request = variants.latest.request
        if used not in variants.by_used:
            variants.by_used[used] = self._compile(step.trace, request, used)
            step.domain.close()
        variants.latest = variants.by_used[used]
        step.plan, self.steps.compiler.last_used = variants.latest.plan, used
        with world.roll_call("backward") as roll:
            roll.note = step.domain.holds(sizes)
        if all(roll.notes):
            return variants.latest
        # This backward has assumed something of the sizes that the call in hand does not meet.
        return self._compile(
            with_sizes(step.trace, sizes), replace(request, batch=bound(request.batch, sizes)), used
        )

    def _compile(self, trace: Trace, request: CompileRequest, used: frozenset[int]) -> _Variant:
        steps, world = self.steps, self.steps.shards.world
        with world.roll_call("compiling"):
            compiled = steps.compiler.recompile(trace, request, used)
            program = steps.compiler.program(compiled, world.rank, steps.backend)
        with world.guard("preparing the compiled step"):
            world.prepare(program)
            return _Variant(Plan(compiled.partition.request), program, Executor(program, world))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: _Run, *leaves: Tensor) -> tuple[Tensor, ...]:
        ctx.run, results = run, run.forward()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(it for at, it in enumerate(results) if at not in run.differentiable))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.run.backward({at: it for at, it in enumerate(grads) if it is not None})


class _Run:
    """One call, from its forward to its backward."""

    def __init__(
        self, owner: Autograd, step: CompiledStep, variants: _Variants, call: Call, sizes: Bindings
    ) -> None:
        self._owner, self._step, self._call, self._sizes = owner, step, call, sizes
        self._steps, self._number, self._variant = owner.steps, owner.calls, variants.latest
        self.differentiable = variants.differentiable
        # What may get a gradient, under that gradient's port.
        self.leaves = {port: self._tensor(port) for port in variants.gradients}
        self._versions = {port: self._version(port) for port in variants.reads if self.leaves}
        skips, key = step.trace.skips, call_key(self._steps.seed, self._steps.counter)
        self._untouched = skips.untouched(key) if skips else ()
        self._given: dict[Port, Tensor] = {}
        self._values: list[Any] | None = None

    def forward(self) -> tuple[Tensor, ...]:
        steps, variant = self._steps, self._variant
        with steps.shards.world.guard("the forward call"):
            self._values, made = self._first_half(variant)
        results = {int(port.name): it.detach() for port, it in made.items() if port.kind == "result"}
        for port, value in made.items():
            if port.kind == "buffer" and port not in self._untouched:
                update_buffer(self._step.buffers[port.name], value)
        steps.counter += 1
        self._types = {at: (results[at].shape, results[at].dtype) for at in self.differentiable}
        return tuple(results[at] for at in range(len(results)))

    def _first_half(self, variant: _Variant) -> tuple[list[Any], dict[Port, Tensor]]:
        """The values for the second half, and the results and buffers."""
        half, step = variant.first, replace(self._step, program=variant.program)
        inputs = []
        for port in variant.program.inputs:
            value = self._given.get(port)
            if value is None and port in half.inputs:
                value = self._steps.value(port, step, self._call, None)
                # Later calls may have other values for these, and this one's backward must not.
                if port.kind not in ("param", "input") and port.name not in variant.program.constants:
                    value = self._given[port] = value.clone() if port in half.outputs else value
            inputs.append(value)
        values = variant.program.values(inputs)
        variant.executor.run(half.code, values, self._sizes)
        # The caller may write to what it is given.
        copied = variant.aliased(values, self._sizes)
        made = {port: values[at].clone() if at in copied else values[at] for port, at in half.outputs.items()}
        for number in set(half.outputs.values()) - variant.saved:
            values[number] = None
        return values, made

    def backward(self, grads: Mapping[int, Tensor]) -> list[Tensor | None]:
        shards, used = self._steps.shards, self._agree(grads)
        if not used:
            return [None] * len(self.leaves)
        values, self._values = self._values if used == self._variant.used else None, None
        if used != self._variant.used:
            self._variant = self._owner.variant(self._step, used, self._sizes)
        variant, device = self._variant, shards.world.device
        with shards.world.guard("backward"):
            values = values or self._first_half(variant)[0]
            for port, number in variant.second.inputs.items():
                at = int(port.name)
                shape, dtype = self._types[at]
                # Another rank's loss may use a result that this one's does not.
                grad = (
                    grads[at].contiguous() if at in grads else torch.zeros(shape, dtype=dtype, device=device)
                )
                # If the result has no rows, each data shard's gradient is one row of what the program takes.
                values[number] = (
                    grad[None] if len(variant.program.input_types[number].shape) > grad.dim() else grad
                )
            variant.executor.run(variant.second.code, values, self._sizes)
        found = {port: values[number] for port, number in variant.second.outputs.items()}
        del values
        mark_missing_gradients()
        return [
            None
            if port not in variant.gradients or port in self._untouched
            else as_gradient(shards, port.name, found.get(port))
            if port.kind == "grad"
            else found[port].to(leaf.device)
            for port, leaf in self.leaves.items()
        ]

    def _agree(self, grads: Mapping[int, Tensor]) -> frozenset[int]:
        """The results that any rank's loss has used."""
        world, inputs = self._steps.shards.world, self._steps.inputs
        with world.roll_call("backward") as roll:
            if torch.is_grad_enabled():
                raise RunError(
                    "A sharded model's backward cannot be differentiated, as create_graph=True asks. Put "
                    "the penalty in shardfx.compile(..., loss=function), and call forward_backward."
                )
            for port, before in self._versions.items():
                if self._version(port) != before:
                    raise RunError(
                        f"{port.name} was changed in place between a forward call and its backward. Step the "
                        "optimizer after backward, and change a copy of an input."
                    )
            advice = "Every rank's loss must use the same forward calls, if only as `0 * output.sum()`."
            roll.facts.append(
                Facts("ran backward through different calls", advice, {"call": f"number {self._number}"})
            )
            peers = inputs.sharers if inputs.local else list(range(world.size))
            if len(peers) > 1:
                # GPU kernels may round differently on each rank.
                named = {f"the gradient of result {at}": it for at, it in grads.items() if it.is_cpu}
                advice = "Give them the same labels and, if the loss draws random numbers, the same seed."
                complaint = "that have the same rows computed different losses"
                world.compare_values(roll, complaint, advice, peers, named)
            roll.note = sorted(grads)
        return frozenset(roll.note if roll.unanimous else (at for note in roll.notes for at in note))

    def _tensor(self, port: Port) -> Tensor:
        is_parameter = port.kind in ("param", "grad")
        return (self._steps.shards.parameters if is_parameter else self._call.tensors)[port.name]

    def _version(self, port: Port) -> tuple[int, int]:
        tensor = self._tensor(port)
        return version(tensor), version(self._steps.shards.local(port.name)) if port.kind == "param" else 0
