"""One call on this rank, from its inputs to its results, and on to its gradients."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardfx.compiler.capture import Call
from shardfx.compiler.capture.subclasses import plain
from shardfx.compiler.errors import RunError
from shardfx.compiler.ir.graph import Port, outputs, tensor_type
from shardfx.compiler.ir.program import HOST_KEY, Program
from shardfx.compiler.ir.sizes import Bindings, bound
from shardfx.compiler.ops.random import key_tensor
from shardfx.compiler.torch_private import version
from shardfx.runtime.execute.forward_backward import NOTHING, Half
from shardfx.runtime.model.members import Member
from shardfx.runtime.model.shards import Shards, write_buffer
from shardfx.steps.agenda import Agreement
from shardfx.steps.data_shards import DataShards
from shardfx.steps.inputs import Padded
from shardfx.steps.step import Executable, Step

# This rank's shard of each gradient, which is None on another stage, and the gradients of inputs.
Gradients = dict[Port, Tensor | None]


@dataclass(eq=False)
class Run:
    name: str
    step: Step
    sizes: Bindings
    given: Call  # before padding
    padded: Padded
    key: int | None
    agreement: Agreement  # for the forward half
    syncs: bool  # false inside `no_sync`
    parameters: Mapping[str, Tensor] | None  # shards to use in place of the model's
    shards: Shards
    data_shards: DataShards
    buffers: Mapping[str, Member]
    addresses: tuple[int, ...]  # for CUDA graphs: each rank's number for where its parameters are

    def __post_init__(self) -> None:
        self.executable, self._untouched = self.step.executable, self.step.untouched(self.key)
        self._values: list[Any] | None = None  # what forward has left for backward
        self._kept: dict[Port, Tensor] = {}  # the inputs that a later call may have other values for
        self._versions: dict[Port, tuple[int, int]] = {}

    def forward(self) -> tuple[list[Tensor], Gradients]:
        """Run the forward half. Return the results and, if the loss is in the trace, the gradients."""
        executable = self.executable
        half = NOTHING if self.padded.is_empty else executable.forward
        if executable.backward.code:
            reads = (port for port in self.step.read_ports if port.kind in ("param", "input"))
            self._versions = {port: self._version(port) for port in reads}
        with self.shards.world.abort_on_error(self.name):
            values = self._inputs(executable.program, half)
            served = self._execute(executable, half, values, self.agreement, self.agreement.reduces)
            # The caller may write to what it is given.
            shared = executable.aliased(values, self.sizes) if executable.saved and half.code else ()
            produced = {
                port: values[at].clone() if at in shared else values[at] for port, at in half.outputs.items()
            }
        for number in set(half.outputs.values()) - executable.saved:
            values[number] = None
        self._values = values
        for port, value in produced.items():
            if port.kind == "buffer" and self.parameters is None and port not in self._untouched:
                _update_buffer(self.buffers[port.name], value)
        produced = self._zero_results() if self.padded.is_empty else produced
        results = {int(port.name): value for port, value in produced.items() if port.kind == "result"}
        self._result_types = {at: (results[at].shape, results[at].dtype) for at in self.step.differentiable}
        gradients = self._gradients(produced, served, self.agreement) if self.step.mode == "train" else {}
        return [results[at] for at in range(len(results))], gradients

    def rebuild(self, results: Sequence[Tensor]) -> Any:
        """Return what the model or the loss returns, around these tensors."""
        step, padded = self.step, self.padded
        if padded.sides and (step.request.like_ddp or padded.is_empty):
            results = step.unpadding.apply(results, self.given, padded.call, padded.sides, self.sizes)
        return step.trace.rebuild(results, self.sizes)

    def touched(self, parameters: Iterable[str]) -> tuple[str, ...]:
        """Return those of `parameters` that are not in a layer which this call skips."""
        return tuple(
            name for name in parameters if not self._untouched or Port("grad", name) not in self._untouched
        )

    def backward_half(self, executable: Executable) -> Half:
        if self.padded.is_empty:
            return NOTHING
        return executable.backward if executable is self.executable and self._values else executable.both

    def backward(
        self,
        executable: Executable | None,
        grads: Mapping[int, Tensor],
        agreement: Agreement,
        in_place: bool = False,
    ) -> Gradients:
        """Run the backward half of `executable`, or only serve the other data shards if there is none.

        `in_place` promises that the caller passes the gradients to `accumulate`.
        """
        half = self.backward_half(executable) if executable else NOTHING
        executable, values, self._values = executable or self.executable, self._values, None
        program, device = executable.program, self.shards.world.device
        with self.shards.world.abort_on_error("backward"):
            if half is not executable.backward or values is None:
                del values  # first, since forward runs again
                values = self._inputs(program, half)
            for port, number in half.inputs.items():
                if port.kind == "result_grad":
                    shape, dtype = self._result_types[at := int(port.name)]
                    # Another rank's loss may use a result that this one's does not.
                    grad = (
                        grads[at].contiguous()
                        if at in grads
                        else torch.zeros(shape, dtype=dtype, device=device)
                    )
                    # For a result of the global batch, each data shard's gradient is one row of the input.
                    values[number] = (
                        grad[None] if len(program.input_types[number].shape) > grad.dim() else grad
                    )
            served = self._execute(executable, half, values, agreement, in_place)
        return self._gradients(
            {port: values[number] for port, number in half.outputs.items()}, served, agreement
        )

    def check_unchanged(self) -> None:
        """Raise if a tensor that backward reads has been written since forward."""
        for port, before in self._versions.items():
            if self._version(port) != before:
                raise RunError(
                    f"{port.name} was changed in place between a forward call and its backward. Step the "
                    "optimizer after backward, and change a copy of an input."
                )

    def _execute(
        self, executable: Executable, half: Half, values: list[Any], agreement: Agreement, in_place: bool
    ) -> dict[str, Tensor]:
        """Run `half` on `values`. Return the gradients that other data shards have added to this rank's."""
        program = executable.program
        if (recorder := self.shards.world.recorder) is not None:
            recorder.executables[executable.executor] = executable
        with self.step.shape_guards.guards.sealed(), executable.running(half):
            if recorder is not None or not executable.request.replayed:
                return self.data_shards.run(
                    executable.executor, half, values, self.sizes, agreement, self._parameter, in_place
                )
            results = executable.cuda_graph(values[: len(program.inputs)], self.addresses, self.sizes)
        for number, value in zip(program.results, results, strict=True):
            values[number] = value
        return {}

    def _gradients(
        self, own: Mapping[Port, Tensor], served: Mapping[str, Tensor], agreement: Agreement
    ) -> Gradients:
        gradients: Gradients = {
            port: value
            for port, value in own.items()
            if port.kind == "input_grad" and port not in self._untouched
        }
        for name in agreement.gradients:
            value = own.get(port := Port("grad", name))
            if name in served:
                term = served[name].to(self.shards.device_of(name))
                value = term if value is None else value.add_(term)
            if value is None and self.shards.regions[name] is not None:
                value = torch.zeros_like(self.shards.local(name))
            gradients[port] = value
        return gradients

    def _inputs(self, program: Program, half: Half) -> list[Any]:
        needed = (port in half.inputs and port.kind != "result_grad" for port in program.inputs)
        pairs = zip(program.inputs, needed, strict=True)
        return program.values(
            [self._input(port, program, half) if is_needed else None for port, is_needed in pairs]
        )

    def _input(self, port: Port, program: Program, half: Half) -> Tensor:
        """Return this rank's tensor for one program input."""
        if port.kind == "param":
            shard = self._parameter(port.name)
            return shard.contiguous() if self.shards.storage[port.name].offloaded else shard
        if port.kind == "constant" and port.name in program.constants:
            return program.constants[port.name]
        if port.kind == "input":
            return self._upload(_dense(self.padded.call.tensors[port.name]))
        if port not in self._kept:
            value = self._changing_input(port)
            self._kept[port] = value.clone() if self.executable.saved and port in half.outputs else value
        return self._kept[port]

    def _parameter(self, name: str) -> Tensor:
        return self.shards.local(name) if self.parameters is None else self.parameters[name]

    def _changing_input(self, port: Port) -> Tensor:
        if port.kind == "key":
            return key_tensor(self.key) if port == HOST_KEY else self._upload(key_tensor(self.key))
        if port.kind == "given":
            tensor = self.padded.call.tensors[port.name]
            # A copy, since backward may read it after the caller has written the next batch there.
            if tensor.is_cpu:
                return tensor.detach().clone(memory_format=torch.contiguous_format)
            return self._upload(_dense(tensor))
        is_buffer = port.kind == "buffer"
        return self._upload(
            self.buffers[port.name].get() if is_buffer else self.step.trace.constants[port.name]
        )

    def _upload(self, tensor: Tensor) -> Tensor:
        return self.shards.world.upload(plain(tensor))

    def _zero_results(self) -> dict[Port, Tensor]:
        trace, device = self.step.trace, self.shards.world.device
        kinds = zip(trace.outputs, map(tensor_type, outputs(trace.graph)), strict=True)
        return {
            port: torch.zeros(bound(kind.shape, self.sizes), dtype=kind.dtype, device=device)
            for port, kind in kinds
            if port.kind == "result"
        }

    def _version(self, port: Port) -> tuple[int, int]:
        if port.kind == "input":
            return version(self.padded.call.tensors[port.name]), 0
        return version(self.shards.parameters[port.name]), version(self.shards.local(port.name))


def _dense(tensor: Tensor) -> Tensor:
    """Make `tensor` contiguous unless it is channels-last, which convolutions keep and are faster in."""
    formats = (torch.channels_last, torch.channels_last_3d)
    return (
        tensor
        if any(tensor.is_contiguous(memory_format=memory_format) for memory_format in formats)
        else tensor.contiguous()
    )


def _update_buffer(member: Member, values: Tensor) -> None:
    buffer = member.get()
    if buffer.shape == values.shape and buffer.dtype == values.dtype:
        write_buffer(buffer, values)
    else:
        member.set(values)
