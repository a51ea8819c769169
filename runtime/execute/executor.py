"""Runs a rank's program: a loop over its instructions."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from shardfx.compiler.errors import ShardfxError
from shardfx.compiler.ir.collectives import Exchange
from shardfx.compiler.ir.graph import body, phase
from shardfx.compiler.ir.mesh import MICROBATCH
from shardfx.compiler.ir.program import CallBlock, Instruction, Program, Start, Wait, module_of
from shardfx.compiler.ir.schedule import SCHEDULED, Action
from shardfx.compiler.ir.sizes import NO_SIZES, Bindings, bound, varies
from shardfx.compiler.torch_private import below_autograd, profiling
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.channel import Channel, CopyChannel, describe
from shardfx.runtime.execute.codegen import BlockFunction
from shardfx.runtime.execute.recorder import Recorder

_SHAPES_WITH_CHANNELS = 16


class Executor:
    """The world must have prepared the program's groups."""

    def __init__(self, program: Program, world: World) -> None:
        self._program, self._world = program, world
        self._device_type = world.device.type
        self._functions = [BlockFunction(block) for block in program.blocks]
        # All microbatches of a run share their exchanges.
        exchanges = {id(start.exchange): start.exchange for start in program.code if isinstance(start, Start)}
        self.channels_for = _channel_maker(exchanges, program, world)
        # Of the call that is running.
        self._channels: Mapping[int, Channel] = {}
        self._sizes = NO_SIZES

    def __call__(self, inputs: Sequence[torch.Tensor], sizes: Bindings = NO_SIZES) -> list[torch.Tensor]:
        program = self._program
        values = program.values(inputs)
        self.run(program.code, values, sizes)
        return [values[number] for number in program.results]

    def run(
        self,
        code: Sequence[Instruction],
        values: list[Any],
        sizes: Bindings = NO_SIZES,
        substitutes: Mapping[int, Any] | None = None,
        buckets: Mapping[Any, Any] | None = None,
    ) -> None:
        """Run a stretch of the program's code, on the values that the code before it has left.

        `substitutes` stand in for some channels, by the id of their exchange. `buckets` has the buckets
        that gradients are added to, by their parameters.
        """
        channels = self.channels_for(sizes)
        self._channels = {**channels, **substitutes} if substitutes else channels
        self._sizes = {**sizes, **buckets} if buckets else sizes
        # Any casts that autocast makes are in the blocks already.
        with torch.no_grad(), torch.autocast(self._device_type, enabled=False), below_autograd():
            if self._world.recorder is not None:
                self._run_recorded(code, values, self._world.recorder)
            elif profiling():
                self._run_profiled(code, values)
            else:
                for instruction in code:
                    self._execute(instruction, values)

    def _execute(self, instruction: Instruction, values: list[Any]) -> None:
        operands = [values[number] for number in instruction.operands]
        for number in instruction.frees:
            values[number] = None
        if isinstance(instruction, CallBlock):
            results = self._call(instruction, operands)
        elif isinstance(instruction, Start):
            results = [self._channels[id(instruction.exchange)].start(*operands)]
        else:
            assert isinstance(instruction, Wait)
            results = self._channels[id(instruction.exchange)].wait(operands.pop())
        for kept, result in zip(instruction.results, results, strict=True):
            if kept is not None:
                values[kept] = result

    def _call(self, call: CallBlock, operands: list[Any]) -> list[Any]:
        function, bindings = self._functions[call.block], {**self._sizes, MICROBATCH: call.action.microbatch}
        try:
            return function.run(operands, *[integer.value(bindings) for integer in call.integers])
        except ShardfxError:
            raise
        except Exception as error:
            if (index := function.culprit(error)) is not None:
                node = body(self._program.blocks[call.block])[index]
                error.add_note(f"The op is {call.origins[index]}, in the {phase(node)} pass.")
            raise

    def _run_recorded(self, code: Sequence[Instruction], values: list[Any], recorder: Recorder) -> None:
        if self not in recorder.functions:
            with self._world.compiling():
                recorder.functions[self] = [BlockFunction(block, recorder) for block in self._program.blocks]
        for port, value in zip(self._program.inputs, values, strict=False):
            recorder.track(value, module_of([port.name]) if port.kind in ("param", "buffer") else "")
        recorder.end_span("script", "")
        functions, self._functions = self._functions, recorder.functions[self]
        try:
            for instruction in code:
                if isinstance(instruction, CallBlock):
                    recorder.origins = instruction.origins
                    self._execute(instruction, values)
                    recorder.op_counts.update((self, origin.phase) for origin in instruction.origins)
                    continue
                assert isinstance(instruction, Start | Wait)
                self._execute(instruction, values)
                exchange, results = instruction.exchange, filter(None, instruction.results)
                recorder.track([values[number] for number in results], module_of(exchange.collective.params))
                recorder.end_span("start" if isinstance(instruction, Start) else "wait", describe(exchange))
        finally:
            self._functions = functions

    def _run_profiled(self, code: Sequence[Instruction], values: list[Any]) -> None:
        for action, instructions in itertools.groupby(code, lambda instruction: instruction.action):
            with torch.profiler.record_function(_label(action)):
                for instruction in instructions:
                    if isinstance(instruction, CallBlock):
                        self._execute(instruction, values)
                        continue
                    assert isinstance(instruction, Start | Wait)
                    verb, channel = (
                        type(instruction).__name__.lower(),
                        self._channels[id(instruction.exchange)],
                    )
                    with torch.profiler.record_function(f"shardfx {verb} {channel.activity}"):
                        self._execute(instruction, values)


def _channel_maker(
    exchanges: Mapping[int, Exchange], program: Program, world: World
) -> Callable[[Bindings], Mapping[int, Channel]]:
    """A function that gives each exchange's channel for a call's sizes, and keeps those of the last few."""

    def channel(exchange: Exchange) -> Any:
        if exchange.is_copy:
            return CopyChannel(world, exchange)
        return Channel(world, exchange, world.group_for(program.mesh, exchange))

    fixed = {
        key: channel(exchange) for key, exchange in exchanges.items() if not varies(exchange.tensor_specs)
    }
    varying = {key: exchange for key, exchange in exchanges.items() if key not in fixed}

    @functools.lru_cache(_SHAPES_WITH_CHANNELS)
    def channels(*sizes: tuple[str, int]) -> Mapping[int, Channel]:
        # Every layer has the same tensor specs.
        tensor_specs = functools.cache(functools.partial(bound, bindings=dict(sizes)))
        return fixed | {
            key: channel(replace(exchange, tensor_specs=tensor_specs(exchange.tensor_specs)))
            for key, exchange in varying.items()
        }

    return lambda sizes: channels(*sizes.items()) if varying else fixed


def _label(action: Action) -> str:
    place = f" stage {action.stage} microbatch {action.microbatch}" if action.kind in SCHEDULED else ""
    return f"shardfx {action}{place}"
