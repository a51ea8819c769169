"""A program cut in two, so that the user's loss can run between its forward and its backward."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from shardfx.compiler.ir.code import split_phases, with_frees
from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.program import Instruction, Program


@dataclass(frozen=True, eq=False)
class Half:
    code: tuple[Instruction, ...]
    # Each with its number among the program's values.
    inputs: Mapping[Port, int]
    outputs: Mapping[Port, int]


NOTHING = Half((), {}, {})


def undivided(program: Program) -> tuple[Half, Half, frozenset[int]]:
    """Like `partition_forward_backward`, for a program that needs no gradients from outside."""
    inputs = {port: number for number, port in enumerate(program.inputs)}
    return (
        Half(program.code, inputs, dict(zip(program.outputs, program.results, strict=True))),
        NOTHING,
        frozenset(),
    )


def partition_forward_backward(program: Program) -> tuple[Half, Half, frozenset[int]]:
    """The two halves, and the values that the first must keep for the second."""
    inputs = {port: number for number, port in enumerate(program.inputs)}
    outputs = dict(zip(program.outputs, program.results, strict=True))
    seeds = {port: number for port, number in inputs.items() if port.kind == "result_grad"}
    results = {port: number for port, number in outputs.items() if port.kind in ("result", "buffer")}
    gradients = {port: number for port, number in outputs.items() if port not in results}

    front, back = split_phases(program)
    second, saved = with_frees(back, gradients.values())
    first, _ = with_frees(front, {*saved, *results.values()})
    given = {port: number for port, number in inputs.items() if port not in seeds}
    return Half(first, given, results), Half(second, seeds, gradients), saved
