"""Find the few ranks of a stage that stand for all of them, without building a program for each."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from shardfx.compiler.ir.graph import TensorType, info, section
from shardfx.compiler.ir.layout import Split
from shardfx.compiler.ir.mesh import HALF, MICROBATCH, Mesh
from shardfx.compiler.ir.program import Program

_TOLERANCE = 0.02
_MOST_A_STAGE = 3


@dataclass(frozen=True)
class Representative:
    rank: int
    count: int  # of the ranks that it stands for, itself among them


def representatives(program: Program) -> list[Representative]:
    """Return the ranks of the stage whose first rank runs `program`, in classes by how much they hold.

    Ranks differ only by uneven shards. A class is led by its heaviest rank, and holds those within 2% of it,
    or more where that would make many classes.
    """
    mesh, first = program.mesh, program.mesh.coordinates(program.rank)
    ranks = mesh.world_size // (mesh.size(program.pipeline_axis) if program.pipeline_axis else 1)
    uneven, total_bytes = _uneven_bytes(program)
    axes = mesh.ordered(axis for split in uneven for axis in split.axes)

    def weight(at: dict[str, int]) -> float:
        return total_bytes + sum(
            size * (split.shard_size(mesh, at) / split.shard_size(mesh, first) - 1)
            for split, size in uneven.items()
        )

    weights = {mesh.rank(at): weight(at) for at in mesh.members(axes, first)}
    heaviest, lightest = max(weights.values()), min(weights.values())
    width = max(_TOLERANCE * heaviest, (heaviest - lightest) / _MOST_A_STAGE)
    counts, leader = Counter[int](), None
    for rank in sorted(weights, key=lambda rank: -weights[rank]):
        if leader is None or weights[leader] - weights[rank] > width:
            leader = rank
        counts[leader] += ranks // len(weights)
    return [Representative(rank, count) for rank, count in sorted(counts.items())]


def _uneven_bytes(program: Program) -> tuple[Counter[Split], int]:
    """Return the bytes of the program's values under each uneven split, and those of all its values."""
    mesh, at = program.mesh, program.mesh.coordinates(program.rank)
    uneven, total_bytes = Counter[Split](), 0
    for node in program.graph.nodes:
        if node.op != "output" and isinstance(kind := info(node).type, TensorType):
            size = kind.nbytes * len(section(node).microbatches)
            total_bytes += size
            for _, split in info(node).layout.splits:
                is_even = split.size == len(split.shard_sizes) and 0 not in split.shard_sizes
                if not is_even and HALF not in split.axes:
                    uneven[split] += size
    merged = Counter[Split]()
    for split, size in uneven.items():
        if (split := _over_all_microbatches(split, mesh)).shard_size(mesh, at):
            merged[split] += size
    return merged, total_bytes


def _over_all_microbatches(split: Split, mesh: Mesh) -> Split:
    if MICROBATCH not in split.axes:
        return split
    place = split.axes.index(MICROBATCH)
    axes, minor = split.axes[:place] + split.axes[place + 1 :], mesh.size(*split.axes[place + 1 :])
    run = len(split.shard_sizes) // mesh.size(*split.axes[:place])
    starts = [
        (major + at, major + run) for major in range(0, len(split.shard_sizes), run) for at in range(minor)
    ]
    return Split(
        axes, tuple(sum(split.shard_sizes[start:stop:minor]) for start, stop in starts), split.stride
    )
