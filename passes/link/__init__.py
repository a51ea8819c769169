"""Turn a rank's graph into blocks and the list of instructions that calls them, in the schedule's order.

Needs a graph that no pass will change again. This is the only place where work grows with the microbatches,
by a few instructions for each layer.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import fx

from shardfx.compiler.ir.graph import outputs, placeholders
from shardfx.compiler.ir.program import CallBlock, Instruction, Start, Wait
from shardfx.compiler.ir.schedule import SCHEDULED, Action, Order
from shardfx.passes.link.blocks import Cutter, Template

_Instance = tuple[Template, int, Action]  # with its microbatch, and the action during which it runs


class Linked(NamedTuple):
    blocks: tuple[fx.Graph, ...]
    code: tuple[Instruction, ...]
    results: tuple[int, ...]
    value_count: int
    values: dict[fx.Node, range]  # the numbers of each node that leaves its block, by microbatch


def link(graph: fx.Graph, order: Order) -> Linked:
    cutter = Cutter()
    templates = list(cutter.cut(graph))
    # A node has a value for each microbatch that it runs for.
    numbers = {node: (at, 0, 0) for at, node in enumerate(placeholders(graph))}
    count = len(numbers)
    for template in templates:
        times = template.section.microbatches
        for node in filter(None, template.results):
            numbers[node] = count - times[0], times[0], times[-1]
            count += len(times)

    def value(node: fx.Node, microbatch: int) -> int:
        base, first, last = numbers[node]
        # Only a forward's total is read by earlier microbatches, in their backward.
        assert microbatch >= first or first == last, f"{node} is read before it is made"
        return base + max(first, min(microbatch, last))

    last = max(entry.microbatch for entry in order)
    results = tuple(value(emit.all_input_nodes[0], last) for emit in outputs(graph))
    # Backwards, since what is freed and what is kept depend on what comes later.
    needed, code = set(results), list[Instruction]()
    for template, microbatch, action in reversed(_instances(templates, order)):
        operands = tuple([value(node, microbatch) for node in template.operands])
        produced = (node and value(node, microbatch) for node in template.results)
        kept = tuple([number if number in needed else None for number in produced])
        needed.difference_update(kept)
        frees = tuple(set(operands) - needed)
        needed.update(frees)
        if template.exchange is None:
            own = Action(template.section.kind, template.section.stage, microbatch)
            code.append(
                CallBlock(own, operands, kept, frees, template.block, template.integers, template.origins)
            )
        elif template.waits:
            code.append(Wait(action, operands, kept, frees, template.exchange))
        else:
            code.append(Start(action, operands, kept, frees, template.exchange, template.phase))
    assert max(needed, default=-1) < len(placeholders(graph)), "a value is read before it is made"
    values = {node: range(base + first, base + last + 1) for node, (base, first, last) in numbers.items()}
    return Linked(tuple(cutter.blocks), tuple(reversed(code)), results, count, values)


def _instances(templates: Sequence[Template], order: Order) -> list[_Instance]:
    """A shifted part joins its neighbour where that would have had the next bucket of its own."""
    ends: dict[int | None, Template] = {}  # by transfer: the start of its recv, or the wait for its send
    parts: dict[tuple[Action, int], list[Template]] = defaultdict(list)
    for template in templates:
        collective, when = template.exchange and template.exchange.collective, template.section
        if collective and collective.kind == ("send" if template.waits else "recv"):
            ends[collective.transfer] = template
        else:
            for microbatch in when.microbatches:
                parts[Action(when.kind, when.stage, microbatch), when.shift].append(template)

    def part(of: Action, shift: int, during: Action) -> list[_Instance]:
        return [(template, of.microbatch, during) for template in parts[of, shift]]

    instances: list[_Instance] = []
    late: list[_Instance] = []
    previous, early_at = next(entry for entry in order if isinstance(entry, Action)), 0
    for entry in order:
        if not isinstance(entry, Action):
            instances.append((ends[entry.transfer], entry.microbatch, previous))
            continue
        own, early = part(entry, 0, entry), part(entry, -1, previous)
        early_at += _needed_count(instances[early_at:], early)
        instances[early_at:early_at] = early
        early_at += len(early)
        if own or entry.kind not in SCHEDULED:
            late_at = next(_places(own, "gradient", waits=False), len(own)) if entry.kind in SCHEDULED else 0
            own[late_at:late_at], late = [(template, at, entry) for template, at, _ in late], []
            previous, early_at = (
                entry,
                len(instances) + max(_places(own, "weight", waits=True), default=-1) + 1,
            )
            instances += own
        late += part(entry, 1, entry)
    return instances


def _needed_count(passed: Sequence[_Instance], early: Sequence[_Instance]) -> int:
    """How many of `passed` must still run before `early`, because it reads what they make."""
    read = {node for template, _, _ in early for node in template.operands}
    makers = (at for at, (template, _, _) in enumerate(passed) if not read.isdisjoint(template.results))
    return max(makers, default=-1) + 1 if read else 0


def _places(instances: Sequence[_Instance], role: str, waits: bool) -> Iterator[int]:
    for at, (template, _, _) in enumerate(instances):
        if template.exchange and (template.exchange.collective.role, template.waits) == (role, waits):
            yield at
