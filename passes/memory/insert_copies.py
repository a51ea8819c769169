"""Keep offloaded values in host memory between their uses.

This rewrites a linked program, because only its order says how long a value is idle under a schedule. One
rule serves parameters, activations and sums of gradients: a value leaves the device after a use, and comes
back before the next one, if the compute in between hides both copies. Each copy gets one layer's forward to
hide behind. A parameter starts in host memory and is never copied back, and a gradient ends there.

    F0 F1 F2 B2 B1 B0   =>   F0 down(x0) F1 wait F2 B2 up(x0) B1 wait B0
"""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from shardfx.compiler.cost import op_cost
from shardfx.compiler.ir.code import offloaded_among, with_frees
from shardfx.compiler.ir.collectives import Collective, Exchange, Kind, Role, TensorSpec
from shardfx.compiler.ir.graph import Phase, TensorType, body, info, phase, section, tensor_type
from shardfx.compiler.ir.program import CallBlock, Instruction, Program, Start, Wait
from shardfx.compiler.ir.sizes import at_hints


class _Copy(NamedTuple):
    """A copy of values that share memory. It starts and ends just before the instructions at these places."""

    kind: Kind
    role: Role
    start: int
    wait: int
    numbers: tuple[int, ...]


def insert_copies(program: Program, values: Mapping[fx.Node, range], cut: int | None) -> Program:
    """Return `program` with the copies that move offloaded values to the host and back.

    `values` has each node's value numbers, by microbatch. No copy may be in flight at the instruction `cut`.
    """
    gradients = offloaded_among(program, "grad")
    marked = {node: numbers for node, numbers in values.items() if info(node).offloaded}
    if not (marked or gradients):
        return program
    timeline, copies = Timeline(program, cut), list[_Copy]()
    nodes = {number: node for node, numbers in values.items() for number in numbers}
    for numbers in _sharing_memory(marked):
        node = nodes[numbers[0]]
        role: Role = (
            "weight" if node.op == "placeholder" else "activation" if phase(node) == "forward" else "gradient"
        )
        if set(program.results).intersection(numbers) <= set(gradients):
            copies += timeline.between_uses(numbers, role)
    copies += (
        timeline.download((number,), "gradient", timeline.uses[number][-1][1] + 1)
        for number in sorted(gradients)
    )
    return _rewrite(program, timeline, _merged(copies, timeline), nodes)


def _sharing_memory(marked: Mapping[fx.Node, range]) -> Iterator[tuple[int, ...]]:
    by_mark = defaultdict(list)
    for node, numbers in marked.items():
        by_mark[info(node).offloaded].append(numbers)
    for aliases in by_mark.values():
        if len(set(map(len, aliases))) == 1:  # each microbatch has memory of its own
            yield from zip(*aliases, strict=True)
        else:
            yield tuple(itertools.chain(*aliases))


class Timeline:
    """Where a program uses each value, and how much it has computed by then."""

    def __init__(self, program: Program, cut: int | None) -> None:
        self._code, self._cut = program.code, cut
        flops = op_cost.by_block(program, op_cost.flops)
        instruction_flops = (flops[call.block] if isinstance(call, CallBlock) else 0 for call in program.code)
        self.work = list(itertools.accumulate(instruction_flops, initial=0))  # before each place
        self._window = _layer_flops(program.graph)
        waits = {wait.operands[0]: place for place, wait in enumerate(program.code) if isinstance(wait, Wait)}
        # Each use's first and last place. Making a value is a use, and a collective's lasts until its wait.
        self.uses: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        for place, instruction in enumerate(program.code):
            end = waits.get(instruction.results[0] or -1, place) if isinstance(instruction, Start) else place
            for number in (*instruction.operands, *instruction.results):
                if number is not None:
                    self.uses[number].append((place, end))

    def before(self, place: int) -> int:
        """Return the last place that leaves a copy enough compute before `place`."""
        return max(0, bisect.bisect(self.work, self.work[place] - self._window) - 1)

    def after(self, place: int) -> int:
        """Return the first place that leaves a copy enough compute after `place`."""
        return min(len(self._code), bisect.bisect_left(self.work, self.work[place] + self._window))

    def between_uses(self, numbers: Sequence[int], role: Role) -> Iterator[_Copy]:
        uses = sorted(use for number in numbers for use in self.uses[number])
        if role == "weight" and uses:
            yield self._upload(tuple(numbers), role, uses[0][0])
        idle_from = 0
        for (_, end), (place, _) in itertools.pairwise(uses):
            idle_from = max(idle_from, end + 1)
            if self.work[place] <= self.work[idle_from]:
                continue
            spans = ((number, self.uses[number]) for number in numbers if self.uses[number])
            live = tuple(number for number, own in spans if own[0][0] < place <= own[-1][0])
            leaving = [] if role == "weight" else [self.download(live, role, idle_from)]
            returning = self._upload(live, role, place)
            if live and self.work[returning.start] > self.work[leaving[0].wait if leaving else idle_from]:
                yield from (*leaving, returning)

    def download(self, numbers: tuple[int, ...], role: Role, start: int) -> _Copy:
        end = self._cut if self._cut is not None and start <= self._cut else len(self._code)
        return _Copy("download", role, start, min(end, self.after(start)), numbers)

    def _upload(self, numbers: tuple[int, ...], role: Role, use: int) -> _Copy:
        first = self._cut if self._cut is not None and use >= self._cut else 0
        return _Copy("upload", role, max(first, self.before(use)), use, numbers)

    def phase_of(self, copy: _Copy) -> Phase:
        """Return the phase of the use that a download follows, or that an upload comes before."""
        place = copy.start - 1 if copy.kind == "download" else copy.wait
        if self._cut is not None:
            return "forward" if place < self._cut else "backward"
        return "forward" if self._code[place].action.kind in ("weights", "F") else "backward"


def _layer_flops(graph: fx.Graph) -> int:
    """Return the FLOPs of a typical layer's forward, for one microbatch."""
    layers = Counter[Hashable]()
    for node in body(graph):
        if phase(node) == "forward":
            layers[info(node).layer, section(node).microbatches] += op_cost.flops(node)
    return statistics.median_low((+layers).values() or [1])


def _merged(copies: Sequence[_Copy], timeline: Timeline) -> list[_Copy]:
    """Join the copies that are awaited together, and have no compute between their starts."""
    merged: dict[Hashable, _Copy] = {}
    for copy in copies:
        key = copy.kind, copy.role, timeline.phase_of(copy), timeline.work[copy.start], copy.wait
        other = merged.get(key, copy._replace(numbers=()))
        merged[key] = copy._replace(start=max(other.start, copy.start), numbers=other.numbers + copy.numbers)
    return list(merged.values())


def _rewrite(
    program: Program, timeline: Timeline, copies: Sequence[_Copy], nodes: Mapping[int, fx.Node]
) -> Program:
    events: defaultdict[int, list[tuple[bool, bool, int, int]]] = defaultdict(list)
    for index, copy in enumerate(copies):
        for waits, place in enumerate((copy.start, copy.wait)):
            events[place].append((copy.kind == "upload", bool(waits), copy.wait, index))

    names = {number: port.name for number, port in enumerate(program.inputs)}
    names |= {number: port.name for number, port in zip(program.results, program.outputs, strict=True)}
    fresh, code, started = itertools.count(program.value_count), list[Instruction](), dict[int, Start]()
    # For each original number, that of its latest copy in either memory.
    on_device, on_host = dict[int, int](), {number: number for number in offloaded_among(program, "param")}
    for place in range(len(program.code) + 1):
        action = program.code[min(place, len(program.code) - 1)].action
        for uploads, waits, _, index in sorted(events[place]):
            copy = copies[index]
            source, target = (on_host, on_device) if uploads else (on_device, on_host)
            if waits:
                target.update({number: next(fresh) for number in copy.numbers})
                results, start = tuple(target[number] for number in copy.numbers), started.pop(index)
                code.append(Wait(action, start.results, results, (), start.exchange))  # type: ignore[arg-type]
            else:
                operands = tuple(source.get(number, number) for number in copy.numbers)
                exchange, when = _exchange(copy, program.rank, nodes, names), timeline.phase_of(copy)
                started[index] = Start(action, operands, (next(fresh),), (), exchange, when)
                code.append(started[index])
        if place < len(program.code):
            operands = tuple(on_device.get(number, number) for number in program.code[place].operands)
            code.append(replace(program.code[place], operands=operands))
    gradients = offloaded_among(program, "grad")
    results = tuple(on_host[number] if number in gradients else number for number in program.results)
    return replace(program, code=with_frees(code, results)[0], results=results, value_count=next(fresh))


def _exchange(copy: _Copy, rank: int, nodes: Mapping[int, fx.Node], names: Mapping[int, str]) -> Exchange:
    largest: dict[Hashable, TensorType] = {}  # of the values that share memory
    for number in copy.numbers:
        kind, mark = at_hints(tensor_type(nodes[number])), info(nodes[number]).offloaded or number
        largest[mark] = max(largest.get(mark, kind), kind, key=lambda alias: alias.nbytes)
    params = tuple(names[number] for number in copy.numbers if number in names)
    tensor_specs = tuple(TensorSpec(kind.shape, kind.dtype) for kind in largest.values())
    cause = params[0] if copy.role == "weight" else str(info(nodes[copy.numbers[0]]).origin)
    collective = Collective(copy.kind, (), role=copy.role, params=params)
    return Exchange(collective, rank, (rank,), tensor_specs, cause)
