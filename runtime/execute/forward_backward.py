"""A program cut in two, so that the user's loss can run between its forward and its backward.

Each half keeps the order that its instructions had. A communication belongs to the half of its phase, with
its start and its wait, and all ranks agree on that. So nothing is in flight at the cut, and no new cycle can
arise.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from shardfx.compiler.ir.graph import Port
from shardfx.compiler.ir.program import CallBlock, Instruction, Program, Start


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

    handles = {it.results[0] for it in program.code if isinstance(it, Start) and it.phase == "forward"}
    needed: set[int | None] = set(results.values())
    front, back = list[Instruction](), list[Instruction]()
    for it in reversed(program.code):
        if isinstance(it, CallBlock):
            is_forward = it.action.kind == "F" or not needed.isdisjoint(it.results)
        else:
            is_forward = (it.results if isinstance(it, Start) else it.operands)[0] in handles
        if is_forward:
            needed.update(it.operands)
        else:
            assert needed.isdisjoint(it.results), "forward waits for a communication of backward"
        (front if is_forward else back).append(it)
    assert needed.isdisjoint(seeds.values()), "forward reads the gradient of a result"

    second, saved = _with_frees(back, gradients.values())
    first, _ = _with_frees(front, {*saved, *results.values()})
    given = {port: number for port, number in inputs.items() if port not in seeds}
    return Half(first, given, results), Half(second, seeds, gradients), saved


def _with_frees(
    backwards: Sequence[Instruction], kept: Collection[int]
) -> tuple[tuple[Instruction, ...], frozenset[int]]:
    """The code in its order, freeing each value at its last use, and all the values that it needs."""
    needed, code = set(kept), []
    for it in backwards:
        code.append(replace(it, frees=tuple(set(it.operands) - needed)))
        needed.update(it.operands)
    return tuple(reversed(code)), frozenset(needed)
