"""How many bytes of tensors are alive as one rank runs its program."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from shardfx.compiler.cost.block_memory import BlockMemory, Buffer, Profiler, Tally, Value
from shardfx.compiler.cost.staging import Staging, native_staging, pairwise_staging
from shardfx.compiler.ir.code import offloaded_among
from shardfx.compiler.ir.collectives import Exchange
from shardfx.compiler.ir.graph import TensorType
from shardfx.compiler.ir.mesh import MICROBATCH
from shardfx.compiler.ir.program import CallBlock, Instruction, Program, Start, Wait

# What torch's CUDA allocator needs beyond a step's tensors, if it starts with one large segment. Gaps take a
# fraction, and may each be just too small for the largest tensor. Workspaces and small tensors add the rest.
_FRAGMENTATION, _FIXED_BYTES = 0.05, 256 * 2**20
# AdamW reads a parameter, its gradient and two moments, and writes three of them.
ADAMW_PASSES = 7


def reserved_for(tensor_bytes: int, largest_bytes: int, device_type: str) -> int:
    """Return what the allocator must reserve to hold `tensor_bytes`."""
    if device_type != "cuda":
        return tensor_bytes
    return int(tensor_bytes * (1 + _FRAGMENTATION)) + largest_bytes + _FIXED_BYTES


def tensor_limit(reserved_bytes: int, largest_bytes: int, device_type: str) -> float:
    """The inverse of `reserved_for`."""
    if device_type != "cuda":
        return reserved_bytes
    return (reserved_bytes - largest_bytes - _FIXED_BYTES) / (1 + _FRAGMENTATION)


@dataclass(frozen=True)
class Memory:
    """On the device, unless a name says otherwise."""

    parameter_bytes: int
    gradient_bytes: int
    activation_bytes: int  # the most that is alive at once of what forward made, apart from gathered weights
    peak_bytes: int  # with parameters, gradients, inputs and buffers, but no optimizer state
    host_gradient_bytes: int = 0
    host_peak_bytes: int = 0  # of offloaded parameters, gradients and activations
    largest_bytes: int = field(default=0, compare=False)  # see `MemoryWalk`
    by_instruction: tuple[int, ...] = field(default=(), compare=False, repr=False)  # the peak during each

    @property
    def adamw_bytes(self) -> int:
        """Two moments for each gradient."""
        return 2 * self.gradient_bytes

    @property
    def host_bytes(self) -> int:
        """The most host memory that offloading takes, with AdamW's state."""
        return self.host_peak_bytes + 2 * self.host_gradient_bytes


def memory(program: Program, pairwise: bool, fused: bool = False) -> Memory:
    """Estimate the memory that a program uses, by following its instructions.

    `pairwise` is for collectives made of sends and receives, as on Gloo, which need more buffers.
    """
    walk = MemoryWalk(program, pairwise, fused)
    peaks = [walk.tally.peak]
    for instruction in program.code:
        walk.tally.peak = walk.tally.live
        walk.step(instruction)
        peaks.append(walk.tally.peak)
    parameters = (number for number, port in enumerate(program.inputs) if port.kind == "param")
    on_device = set(parameters).difference(offloaded_among(program, "param"))
    outputs = zip(program.outputs, program.results, strict=True)
    gradients = [walk.held[number][0] for port, number in outputs if port.kind == "grad"]
    return Memory(
        parameter_bytes=sum(program.input_types[number].nbytes for number in on_device),
        gradient_bytes=sum(kind.nbytes for kind, buffer in gradients if not buffer.on_host),
        activation_bytes=walk.tally.peak_activations,
        peak_bytes=max(peaks),
        host_gradient_bytes=sum(kind.nbytes for kind, buffer in gradients if buffer.on_host),
        host_peak_bytes=walk.host_bytes,
        largest_bytes=walk.largest_bytes,
        by_instruction=tuple(peaks[1:]),
    )


class MemoryWalk:
    """Follows a program's instructions, and counts the buffers that they make and free."""

    def __init__(self, program: Program, pairwise: bool, fused: bool) -> None:
        self._program, self._pairwise, self._fused = program, pairwise, fused
        self.tally = Tally()
        # Pinned buffers are reused only for tensors of about their size, and are never given back.
        self._on_host, self._most_on_host = Counter[int](), Counter[int]()
        # One value for each number. A handle keeps alive its exchange's results, then operands and staging.
        self.held: dict[int, Sequence[Value]] = {}
        self._holders = Counter[Buffer]()
        self._profiler = Profiler(fused)
        self._profiles: dict[object, BlockMemory] = {}
        self._stagings: dict[int, Staging] = {}
        offloaded = offloaded_among(program, "param")
        for number, kind in enumerate(program.input_types):
            self.held[number] = [Value(kind, Buffer(kind.nbytes, False, on_host=number in offloaded))]
            # Twice, because the caller keeps what it passed in.
            self._hold([*self.held[number]] * 2)

    @property
    def host_bytes(self) -> int:
        return sum(nbytes * count for nbytes, count in self._most_on_host.items())

    @property
    def largest_bytes(self) -> int:
        """The largest tensor that the step makes. It counts twice if a fused block has two such at once.

        Inductor holds an embedding's float32 gradient twice, and both can miss the allocator's gaps.
        """
        profiles = self._profiles.values()
        blocks = [[change for tally, _ in block.stretches for change in tally.changes] for block in profiles]
        freed = [change for change in self.tally.changes if change[1] < 0]  # which leaves out the inputs
        largest = max((buffer.nbytes for buffer, _ in itertools.chain(freed, *blocks)), default=0)
        signs = ([sign for buffer, sign in changes if buffer.nbytes == largest] for changes in blocks)
        return largest * (1 + (self._fused and any(2 in itertools.accumulate(block) for block in signs)))

    def step(self, instruction: Instruction) -> None:
        operands = [value for number in instruction.operands for value in self.held[number]]
        dying = {number: self.held.pop(number) for number in instruction.frees}
        if isinstance(instruction, CallBlock):
            results = self._call(instruction, operands, dying)
        elif isinstance(instruction, Start):
            results = [self._hold(self._start(instruction, operands))]
            self._follow(Tally(peak=self._staging(instruction.exchange).packing_bytes))
        else:
            assert isinstance(instruction, Wait)
            results = self._wait(instruction, operands)
        for number, values in zip(instruction.results, results, strict=True):
            if number is None:
                self._release(values)
            else:
                self.held[number] = values
        for values in dying.values():
            self._release(values)

    def _call(
        self, call: CallBlock, operands: list[Value], dying: dict[int, Sequence[Value]]
    ) -> list[Sequence[Value]]:
        kinds = [value.type for value in operands]
        key = call.block, tuple([kind.stride for kind in kinds])
        if key not in self._profiles:
            integers = [integer.value({MICROBATCH: call.action.microbatch}) for integer in call.integers]
            self._profiles[key] = self._profiler.profile(self._program.blocks[call.block], kinds, integers)
        profile = self._profiles[key]
        for change, released in profile.stretches:
            self._follow(change)
            if released is not None:
                self._release(dying.pop(call.operands[released], ()))
        # The stretches have counted these already.
        new_buffers = {home: self._outliving(home) for _, home in profile.results if isinstance(home, Buffer)}
        results = [
            Value(kind, new_buffers[home] if isinstance(home, Buffer) else operands[home].buffer)
            for kind, home in profile.results
        ]
        self._holders.update(value.buffer for value in results)
        return [[value] for value in results]

    def _start(self, start: Start, operands: list[Value]) -> list[Value]:
        exchange, collective = start.exchange, start.exchange.collective
        if collective.kind == "send":
            return operands
        if exchange.is_copy:
            is_activation, on_host = collective.role == "activation", collective.kind == "download"
            copies = {source: Buffer(source.nbytes, is_activation, on_host=on_host) for _, source in operands}
            return [*(Value(kind, copies[source]) for kind, source in operands), *operands]
        in_place = collective.kind == "all_reduce" and not (self._pairwise and exchange.can_swap)
        staging = self._staging(exchange)
        is_activation = start.phase == "forward" and collective.role == "activation"
        results = []
        for index, tensor_spec in enumerate(exchange.tensor_specs):
            result_type = TensorType(tensor_spec.shape, tensor_spec.dtype)
            if index in staging.late:
                results.append(Value(result_type, Buffer(0, is_activation)))
            elif in_place and tensor_spec.donated:
                results.append(Value(result_type, operands[index].buffer))
            else:
                results.append(_fresh(result_type, is_activation))
        needed = [operand for index, operand in enumerate(operands) if index not in staging.copied]
        return [*results, *needed, _fresh(TensorType((staging.nbytes,), torch.uint8), False)]

    def _wait(self, wait: Wait, held: list[Value]) -> list[Sequence[Value]]:
        staging = self._staging(wait.exchange)
        results = [
            self._hold([_fresh(value.type, value.buffer.is_activation) if index in staging.late else value])
            for index, value in enumerate(held[: len(wait.results)])
        ]
        self._follow(Tally(peak=staging.unpacking_bytes))
        return results

    def _staging(self, exchange: Exchange) -> Staging:
        if exchange.is_copy:
            return Staging(0)
        if id(exchange) not in self._stagings:
            self._stagings[id(exchange)] = (pairwise_staging if self._pairwise else native_staging)(exchange)
        return self._stagings[id(exchange)]

    def _count(self, buffer: Buffer, sign: int) -> None:
        if buffer.on_host:
            size = buffer.nbytes
            self._on_host[size] += sign
            self._most_on_host[size] = max(self._most_on_host[size], self._on_host[size])
        else:
            self.tally.count(buffer, sign)

    def _follow(self, change: Tally) -> None:
        self.tally.follow(change)

    def _outliving(self, buffer: Buffer) -> Buffer:
        """Return this call's own copy of a buffer that its block leaves alive."""
        return Buffer(buffer.nbytes, buffer.is_activation, buffer.call)

    def _hold(self, values: Sequence[Value]) -> Sequence[Value]:
        for _, buffer in values:
            if buffer not in self._holders:
                self._count(buffer, +1)
            self._holders[buffer] += 1
        return values

    def _release(self, values: Sequence[Value]) -> None:
        for _, buffer in values:
            self._holders[buffer] -= 1
            if not self._holders[buffer]:
                self._holders.pop(buffer)
                self._count(buffer, -1)


def _fresh(kind: TensorType, is_activation: bool) -> Value:
    return Value(kind, Buffer(kind.nbytes, is_activation))
