"""Choose the modules at which a pipeline's stages begin, to make the slowest as fast as it can be."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

from torch import fx

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.ir.graph import body, info, result_types
from shardfx.compiler.ir.queries import is_view

# A cut inside a layer sends more, so it must shorten the slowest stage by this much to be worth it.
_FINE_GAIN = 0.9


def balanced_cuts(graph: fx.Graph, stages: int, hardware: Hardware) -> tuple[str, ...] | None:
    """The modules that begin each stage but the first, or None if the model has too few."""
    work: dict[int, int] = {}
    # What a rank computes in the time that it moves one byte. It gives embeddings and norms a cost.
    flops_per_byte = round(hardware.fp32_tflops * 1e3 / hardware.memory_gb_per_s)
    for node in body(graph):
        position = info(node).origin.position
        work[position] = work.get(position, 0) + _time(node, flops_per_byte)
    positions = sorted(work)
    totals = [0, *itertools.accumulate(work[position] for position in positions)]

    best: tuple[float, tuple[str, ...]] | None = None
    for entries in _entries(graph):
        # Where several modules begin with no work between them, the last one is as good as the first.
        names = {totals[bisect.bisect_left(positions, position)]: name for position, name in entries}
        marks = sorted({0, *names, totals[-1]})
        if len(marks) > stages:
            chosen = partition([high - low for low, high in itertools.pairwise(marks)], stages)
            edges = [0, *(marks[index] for index in chosen), totals[-1]]
            slowest = max(high - low for low, high in itertools.pairwise(edges))
            if best is None or slowest < best[0] * _FINE_GAIN:
                best = slowest, tuple(names[edge] for edge in edges[1:-1])
    return best and best[1]


def _time(node: fx.Node, flops_per_byte: int) -> int:
    if is_view(node) or not hasattr(node.target, "_schema"):
        return 0
    return flops(node) + flops_per_byte * sum(kind.nbytes for kind in result_types(node) if kind)


def _entries(graph: fx.Graph) -> tuple[list[tuple[int, str]], list[tuple[int, str]]]:
    """Return two lists of where modules are first entered: one without those inside layers, one with all."""
    coarse, fine, seen, layers = [], [], set[str](), set[str]()
    for node in body(graph):
        origin, layer = info(node).origin, info(node).layer
        fresh = [module for module in origin.modules if module not in seen]
        if origin.phase == "forward" and fresh:
            seen.update(fresh)
            fine.append((origin.position, fresh[0]))
            if not layer or layer not in layers:
                coarse.append(fine[-1])
                layers.add(layer)
    return coarse, fine


def partition(costs: Sequence[int], parts: int) -> list[int]:
    """Split `costs` into consecutive parts, and return where each part but the first begins.

    The largest part is as small as possible, and the others are nearly even.
    """
    totals = [0, *itertools.accumulate(costs)]

    def earliest_starts(limit: int) -> list[int]:
        """For each part, the first item from which it and the later parts can hold all that is left."""
        starts = [len(costs)]
        for _ in range(parts):
            starts.append(bisect.bisect_left(totals, totals[starts[-1]] - limit))
        return starts[:0:-1]

    # Not `bisect` over a range, whose length must fit in 63 bits. A large model's FLOPs do not.
    low, limit = 0, totals[-1]
    while low < limit:
        middle = (low + limit) // 2
        low, limit = (low, middle) if earliest_starts(middle)[0] == 0 else (middle + 1, limit)
    cuts = [0]
    for part, earliest in list(enumerate(earliest_starts(limit)))[1:]:
        base, left = totals[cuts[-1]], parts - part
        latest = min(bisect.bisect_right(totals, base + limit) - 1, len(costs) - left)
        even = base + (totals[-1] - base) / (left + 1)
        options = range(max(earliest, cuts[-1] + 1), latest + 1)
        cuts.append(min(options, key=lambda cut: abs(totals[cut] - even)))
    return cuts[1:]
