"""Runs a rank's program: a loop over its instructions."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from shardfx.compiler.errors import ShardfxError
from shardfx.compiler.ir.graph import body, phase
from shardfx.compiler.ir.mesh import MICROBATCH
from shardfx.compiler.ir.program import Call, Instruction, Program, Start
from shardfx.compiler.ir.schedule import SCHEDULED, Action
from shardfx.compiler.torch_private import below_autograd, profiling
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.codegen import BlockFunction
from shardfx.runtime.transport.channel import Channel


class Executor:
    """The world must have prepared the program's groups."""

    def __init__(self, program: Program, world: World) -> None:
        self._program = program
        self._device_type = world.device.type
        self._functions = [BlockFunction(block) for block in program.blocks]
        # All microbatches of a run share their exchanges.
        exchanges = {id(it.exchange): it.exchange for it in program.code if isinstance(it, Start)}
        self._channels = {
            key: Channel(world, exchange, world.group_for(program.mesh, exchange))
            for key, exchange in exchanges.items()
        }
        self.first_communication = next((channel.activity for channel in self._channels.values()), "")

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        program = self._program
        values = program.values(inputs)
        self.run(program.code, values)
        return [values[number] for number in program.results]

    def run(self, code: Sequence[Instruction], values: list[Any]) -> None:
        """Run a stretch of the program's code, on the values that the code before it has left."""
        # Any casts that autocast makes are in the blocks already.
        with torch.no_grad(), torch.autocast(self._device_type, enabled=False), below_autograd():
            if profiling():
                self._run_profiled(code, values)
            else:
                for instruction in code:
                    self._execute(instruction, values)

    def _execute(self, instruction: Instruction, values: list[Any]) -> None:
        operands = [values[number] for number in instruction.operands]
        for number in instruction.frees:
            values[number] = None
        if isinstance(instruction, Call):
            results = self._call(instruction, operands)
        elif isinstance(instruction, Start):
            results = [self._channels[id(instruction.exchange)].start(*operands)]
        else:
            results = self._channels[id(instruction.exchange)].wait(operands.pop())
        for kept, result in zip(instruction.results, results, strict=True):
            if kept is not None:
                values[kept] = result

    def _call(self, call: Call, operands: list[Any]) -> list[Any]:
        function, bindings = self._functions[call.block], {MICROBATCH: call.action.microbatch}
        try:
            return function.run(operands, *[integer.value(bindings) for integer in call.integers])
        except ShardfxError:
            raise
        except Exception as error:
            if (index := function.culprit(error)) is not None:
                node = body(self._program.blocks[call.block])[index]
                error.add_note(f"The op is {call.origins[index]}, in the {phase(node)} pass.")
            raise

    def _run_profiled(self, code: Sequence[Instruction], values: list[Any]) -> None:
        for action, instructions in itertools.groupby(code, lambda it: it.action):
            with torch.profiler.record_function(_label(action)):
                for it in instructions:
                    if isinstance(it, Call):
                        self._execute(it, values)
                        continue
                    verb, channel = (
                        "start" if isinstance(it, Start) else "wait",
                        self._channels[id(it.exchange)],
                    )
                    with torch.profiler.record_function(f"shardfx {verb} {channel.activity}"):
                        self._execute(it, values)


def _label(action: Action) -> str:
    place = f" stage {action.stage} microbatch {action.microbatch}" if action.kind in SCHEDULED else ""
    return f"shardfx {action}{place}"
