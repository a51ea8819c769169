"""Operations on a program's list of instructions."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from shardfx.compiler.ir.program import CallBlock, Instruction, Program, Start

Code = tuple[Instruction, ...]


def split_phases(program: Program) -> tuple[Code, Code]:
    """Return the instructions that run before a loss outside the graph, and those that run after it.

    Each half keeps its order. A communication belongs to the half of its phase, with its start and its wait,
    and all ranks agree on that. So nothing is in flight at the cut, and no new cycle can arise.
    """
    handles = {
        instruction.results[0]
        for instruction in program.code
        if isinstance(instruction, Start) and instruction.phase == "forward"
    }
    outputs = zip(program.outputs, program.results, strict=True)
    needed: set[int | None] = {number for port, number in outputs if port.kind in ("result", "buffer")}
    front, back = list[Instruction](), list[Instruction]()
    for instruction in reversed(program.code):
        if isinstance(instruction, CallBlock):
            is_forward = instruction.action.kind == "F" or not needed.isdisjoint(instruction.results)
        else:
            is_forward = (instruction.results if isinstance(instruction, Start) else instruction.operands)[
                0
            ] in handles
        if is_forward:
            needed.update(instruction.operands)
        else:
            assert needed.isdisjoint(instruction.results), "forward waits for a communication of backward"
        (front if is_forward else back).append(instruction)
    seeds = (number for number, port in enumerate(program.inputs) if port.kind == "result_grad")
    assert needed.isdisjoint(seeds), "forward reads the gradient of a result"
    return tuple(reversed(front)), tuple(reversed(back))


def with_frees(code: Sequence[Instruction], kept: Iterable[int]) -> tuple[Code, frozenset[int]]:
    """Return the code, freeing each value but those `kept` at its last use, and all values that it needs."""
    needed, backwards = set(kept), []
    for instruction in reversed(code):
        backwards.append(replace(instruction, frees=tuple(set(instruction.operands) - needed)))
        needed.update(instruction.operands)
    return tuple(reversed(backwards)), frozenset(needed)


def offloaded_among(program: Program, kind: str) -> Collection[int]:
    """Return the numbers of the inputs (`param`) or the outputs (`grad`) that are in host memory."""
    ports = (
        zip(program.results, program.outputs, strict=True) if kind == "grad" else enumerate(program.inputs)
    )
    names = {name for name, stored in program.storage.items() if stored.offloaded}
    return {number for number, port in ports if port.kind == kind and port.name in names}
