"""A compiled call: what it was traced from, when it may be reused, and the programs that run it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from shardfx.compiler.capture import Signature
from shardfx.compiler.errors import warn
from shardfx.compiler.guards.state_guard import StateGuard
from shardfx.compiler.ir.graph import Port, info, placeholders
from shardfx.compiler.ir.printing import bytes_text
from shardfx.compiler.ir.program import Program, Start
from shardfx.compiler.ir.sizes import Bindings
from shardfx.compiler.ir.trace import Mode, Trace
from shardfx.compiler.ops.random import key_tensor
from shardfx.passes.prepare.prune_backward import differentiable
from shardfx.passes.request import CompileRequest
from shardfx.plans import Plan
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.channel import describe
from shardfx.runtime.execute.cuda_graphs import CudaGraphRunner
from shardfx.runtime.execute.executor import Executor
from shardfx.runtime.execute.forward_backward import Half, partition_forward_backward, undivided
from shardfx.shapes.guards import ShapeGuards
from shardfx.shapes.unpadding import Unpadding

_BYTES_A_NODE = 12_000  # of Python objects, in all the graphs that a step keeps for each node of its trace
_WARNED_UPLOAD_BYTES = 4 * 2**20


class Executable:
    """One rank's program, in the halves that a loss outside the trace runs between.

    Where the loss is in the trace, or there is none, `forward` is the entire program.
    """

    def __init__(
        self, request: CompileRequest, program: Program, outputs: Sequence[Port], world: World
    ) -> None:
        """`outputs` are those of all stages."""
        self.request, self.program, self._world = request, program, world
        self.plan = Plan(request)  # which makes the passes' graphs again if it is asked
        self.gradients = tuple(port.name for port in outputs if port.kind == "grad")
        self.forward, self.backward, self.saved = (
            partition_forward_backward(program) if self.request.used else undivided(program)
        )
        self._aliased: list[int] | None = None

    @property
    def is_connected(self) -> bool:
        """Whether the process groups exist that the program needs. All ranks make them together."""
        return self._world.has_groups(self.program.groups, self.program.links)

    @functools.cached_property
    def executor(self) -> Executor:
        with self._world.compiling():
            return Executor(self.program, self._world)

    @functools.cached_property
    def first_communication(self) -> str:
        """A description of the program's first collective, for the error if the other ranks never come."""
        exchanges = (
            instruction.exchange for instruction in self.program.code if isinstance(instruction, Start)
        )
        return next((describe(exchange) for exchange in exchanges if not exchange.is_copy), "")

    @functools.cached_property
    def cuda_graph(self) -> CudaGraphRunner:
        return CudaGraphRunner(self.executor, self.program.inputs, self._world, self.executor.channels_for)

    @contextlib.contextmanager
    def running(self, half: Half) -> Iterator[None]:
        """Wrap the run of `half`: explain memory errors and an exceeded budget, and finish the copies."""
        awaits_backward = False
        try:
            yield
            # Not after an error, which frees tensors that copies are still using.
            awaits_backward = half is self.forward and bool(self.backward.code)
        except torch.OutOfMemoryError as error:
            error.add_note(
                f"The step's plan needs {bytes_text(self.plan.needed_bytes())} a rank with AdamW's state. It "
                "assumes the batch size that it was compiled for, and no gradients from earlier calls.\n"
                + self.plan._advice(self.request.hardware)
            )
            raise
        finally:
            if not awaits_backward:
                self._world.host_link.end_step()
        budget_bytes, device = self.request.budget_bytes, self._world.device
        if budget_bytes and device.type == "cuda" and not self._world.has_exceeded_budget:
            self._world.has_exceeded_budget = torch.cuda.memory_reserved(device) > budget_bytes
            if self._world.has_exceeded_budget:
                warn(
                    f"This rank has reserved {bytes_text(torch.cuda.memory_reserved(device))}, which is more "
                    f"than the spec's memory of {bytes_text(budget_bytes)}. Pass the largest batch as "
                    "`example`, accumulate gradients with `microbatches`, and subtract from that size what "
                    "the rest of the script keeps on the GPU."
                )

    @functools.cached_property
    def both(self) -> Half:
        """Backward after forward once more, for when forward's values are gone or are another program's."""
        forward, backward = self.forward, self.backward
        return Half(forward.code + backward.code, {**forward.inputs, **backward.inputs}, backward.outputs)

    def aliased(self, values: Sequence[torch.Tensor], sizes: Bindings) -> list[int]:
        """Return the outputs of forward that share memory with a value which backward will read."""
        if self._aliased is None or (sizes and self.saved):
            saved = (values[number] for number in self.saved)
            memory = {
                value.untyped_storage().data_ptr() for value in saved if isinstance(value, torch.Tensor)
            }
            outputs = self.forward.outputs.values()
            self._aliased = [at for at in outputs if values[at].untyped_storage().data_ptr() in memory]
        return self._aliased


@dataclass(eq=False)
class Step:
    """Serves the calls with its signature whose state passes `guard` and whose sizes fit `shape_guards`."""

    mode: Mode
    signature: Signature
    guard: StateGuard
    shape_guards: ShapeGuards
    # By the results that the loss takes gradients of. The last is what the next call is expected to need.
    executables: dict[frozenset[int], Executable]
    serial: int = 0  # equal on the ranks of a data shard, which compile together
    last_use: int = 0
    unpadding: Unpadding = field(init=False)

    def __post_init__(self) -> None:
        self.unpadding = Unpadding(self.request, self.executable.program.rank)

    @property
    def executable(self) -> Executable:
        return next(reversed(self.executables.values()))

    @property
    def request(self) -> CompileRequest:
        return self.executable.request

    @property
    def trace(self) -> Trace:
        return self.guard.trace

    @functools.cached_property
    def read_ports(self) -> list[Port]:
        return [port for node in placeholders(self.trace.graph) if node.users and (port := info(node).port)]

    @functools.cached_property
    def is_random(self) -> bool:
        return bool(self.trace.skips) or any(port.kind == "key" for port in self.read_ports)

    def untouched(self, key: int | None) -> Collection[Port]:
        """Return the outputs that a call lacks, because its key skips their layers."""
        return self.trace.skips.untouched(key_tensor(key)) if self.trace.skips else ()

    @functools.cached_property
    def differentiable(self) -> frozenset[int]:
        """The results that a loss outside the trace can take gradients of."""
        return frozenset(differentiable(self.trace))

    @functools.cached_property
    def written(self) -> dict[str, tuple[str, ...]]:
        """The names of the trace's outputs by their kind, such as the buffers that it changes."""
        kinds = ("grad", "input_grad", "buffer")
        return {kind: tuple(port.name for port in self.trace.outputs if port.kind == kind) for kind in kinds}

    @functools.cached_property
    def nbytes(self) -> int:
        """An estimate of the memory that the step keeps alive."""
        traced = (
            value for value in self.guard.variants[0].constants.values() if isinstance(value, torch.Tensor)
        )
        constants = (*traced, *self.executable.program.constants.values())
        return sum(tensor.nbytes for tensor in constants) + _BYTES_A_NODE * len(self.trace.graph.nodes)


def warn_of_uploads(trace: Trace, program: Program) -> None:
    read = (trace.constants.get(port.name) for port in program.inputs if port.kind == "constant")
    on_host = [tensor for tensor in read if tensor is not None and tensor.is_cpu]
    if (total_bytes := sum(tensor.nbytes for tensor in on_host)) > _WARNED_UPLOAD_BYTES:
        largest = max(on_host, key=lambda tensor: tensor.nbytes)
        warn(
            f"The step reads {bytes_text(total_bytes)} of tensors in host memory that are not inputs, so "
            f"each call copies them to the GPU. The largest has the shape {list(largest.shape)}. Register "
            "them as buffers, or move them to this rank's GPU before the call."
        )
