"""Calls whose results have a backward, so that the loss can be any Python outside the trace.

A call is one node of torch's autograd graph. Its forward runs the first half of a program, and keeps the
values that the second half needs. A program is made for the results that the loss uses. Only backward shows
which they are, so forward assumes the same as last time. If that was wrong, or in a second backward, the
first half runs again.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.torch_private import (
    fate_of_gradient,
    has_hooks,
    hidden_from_dynamo,
    version,
    wrap_hooks,
)
from shardfx.runtime.model.gradients import as_gradient
from shardfx.runtime.model.tensor import not_averaged
from shardfx.steps.calls import Steps
from shardfx.steps.run import Run


def differentiable_call(steps: Steps, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the model's output for this rank's samples, with a backward if gradients are enabled."""
    run = steps.forward(
        "the forward call", "autograd" if torch.is_grad_enabled() else "forward", args, kwargs
    )
    leaves: dict[Port, Tensor] = {
        Port("grad", name): steps.shards.parameters[name] for name in run.agreement.gradients
    }
    guard_hooks(steps, leaves)
    leaves |= {
        Port("input_grad", name): run.padded.call.tensors[name] for name in run.step.written["input_grad"]
    }
    if not leaves:
        return run.rebuild(run.forward()[0])
    return run.rebuild(_Node.apply(steps, run, leaves, *leaves.values()))  # type: ignore[no-untyped-call]


def guard_hooks(steps: Steps, parameters: Mapping[Port, Tensor]) -> None:
    if steps.inputs.per_rank and steps.inputs.count > 1:
        for port, parameter in parameters.items():
            wrap_hooks(parameter, _ReadOnlyHook, port.name)


@dataclass(frozen=True)
class _ReadOnlyHook:
    """DDP runs a parameter's hook before it averages, so a hook that clips would give other numbers here."""

    hook: Callable[[Tensor], Tensor | None]
    parameter_name: str

    def __call__(self, gradient: Tensor) -> None:
        before, result = version(gradient), self.hook(gradient)
        if version(gradient) != before or not (result is None or result is gradient):
            raise RunError(
                f"A hook from {self.parameter_name}.register_hook changed the gradient. DDP would give it "
                "this rank's gradient, but here it gets the average over all ranks. To change the average, "
                "edit .grad after backward, or in a hook from register_post_accumulate_grad_hook."
            )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, steps: Steps, run: Run, leaves: Mapping[Port, Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.steps, ctx.run, ctx.leaves, ctx.number = steps, run, leaves, steps.audits["autograd"].calls
        results = tuple(result.detach() for result in run.forward()[0])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(result for at, result in enumerate(results) if at not in run.step.differentiable)
        )
        return results

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        given = {at: grad for at, grad in enumerate(grads) if grad is not None}
        returned = returned_parameters(ctx)
        gradients = ctx.steps.backward(ctx.run, ctx.number, given, returned, _is_watched(ctx))
        ctx.steps.shards.world.reads.expect_update(always=True)

        def gradient(port: Port, leaf: Tensor) -> Tensor | None:
            if port not in gradients:
                return None
            value = gradients[port]
            if port.kind == "grad" and returned is not None:
                return not_averaged(value) if port.name in returned else None
            return (
                as_gradient(ctx.steps.shards, port.name, value)
                if port.kind == "grad"
                else value.to(leaf.device)
            )

        return None, None, None, *map(gradient, ctx.leaves, ctx.leaves.values())


def _is_watched(ctx: Any) -> bool:
    """Whether autograd would do anything else with a parameter's gradient than add it to `.grad`."""
    return any(
        node is None or not leaf.requires_grad or has_hooks(leaf) or fate_of_gradient(node) != "accumulated"
        for (port, leaf), (node, _) in zip(ctx.leaves.items(), ctx.next_functions, strict=True)
        if port.kind == "grad"
    )


def returned_parameters(ctx: Any) -> list[str] | None:
    """In the per-rank view, return the parameters that `autograd.grad` asks for, if no `.grad` is written."""
    steps: Steps = ctx.steps
    if not steps.inputs.per_rank or steps.inputs.count == 1:
        return None
    names = []
    for port, (node, _) in zip(ctx.leaves, ctx.next_functions, strict=True):
        fate = fate_of_gradient(node) if node and port.kind == "grad" else "dropped"
        if fate == "accumulated":
            return None
        if fate == "returned":
            names.append(port.name)
    return names
