"""List the ways to split a step over some ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.spec.values import Schedule
from shardfx.passes.search.plan_profile import StepFigures

Recomputed = Literal["", "matmuls", "all"]  # nothing; all but the matmuls' results; everything in a layer

_MOST_MICROBATCHES = 64


class Candidate(NamedTuple):
    """The axes are in the mesh's order, so the later ones lie within a host."""

    pp: int
    rep: int  # data parallel, with weights not sharded over it
    dp: int
    cp: int
    ep: int
    tp: int
    stage: int  # of fsdp; 0 for none
    microbatches: int
    schedule: Schedule
    recomputed: Recomputed

    @property
    def mesh(self) -> tuple[int, ...]:
        return self[:6]

    @property
    def data_shards(self) -> int:
        return self.rep * self.dp * self.ep

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self._fields, self.mesh, strict=False))

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal where the formula for memory is wrong alike."""
        return self.pp > 1 and self.schedule, self.stage, self.recomputed


def candidates(
    model: StepFigures, world_size: int, hardware: Hardware, fixed: Mapping[str, object]
) -> Iterator[Candidate]:
    """Yield each sensible combination of mesh and options. `fixed` has the fields that the user has set."""

    def options(name: str, *values: object) -> list[object]:
        return [fixed[name]] if name in fixed else list(dict.fromkeys(values))

    def sizes(name: str, most: int, left: int) -> list[int]:
        chosen = options(name, *range(1, min(most, left) + 1))
        return [size for size in chosen if isinstance(size, int) and left % size == 0]

    host = hardware.ranks_per_host
    for tp in sizes("tp", host if model.tensor_fraction or model.split_bytes else 1, world_size):
        for ep in sizes("ep", model.experts or 1, world_size // tp):
            for cp in sizes("cp", model.tokens // 1024 or 1, world_size // tp // ep):
                for pp in sizes("pp", model.layers or 1, world_size // tp // ep // cp):
                    data = world_size // tp // ep // cp // pp
                    rows = model.rows_of(data * ep)
                    # Weights are sharded over all data ranks, or only over those of one host.
                    inside = math.gcd(data, max(1, host // (cp * ep * tp)))
                    for dp, stage, count, schedule, recomputed in itertools.product(
                        options("dp", data, inside),
                        options("stage", 0, 1, 2, 3) if data * cp * ep > 1 else [0],
                        options("microbatches", *_microbatch_counts(rows)),
                        options("schedule", "1f1b", "zero_bubble", "interleaved") if pp > 1 else ["1f1b"],
                        options("recomputed", "", "matmuls", "all") if model.layers else [""],
                    ):
                        assert isinstance(dp, int)
                        plan = Candidate(pp, data // dp, dp, cp, ep, tp, stage, count, schedule, recomputed)  # type: ignore[arg-type]
                        if data % dp == 0 and _is_sensible(plan, model, fixed):
                            yield plan


def _microbatch_counts(rows: int) -> list[int]:
    """Return the counts to try: the divisors of `rows`, and powers of two where the divisors leave a gap."""
    counts = range(1, min(rows, _MOST_MICROBATCHES) + 1)
    even = [count for count in counts if rows % count == 0]
    return even + [
        count
        for count in counts
        if count.bit_count() == 1 and not any(count <= own < 2 * count for own in even)
    ]


def _is_sensible(it: Candidate, model: StepFigures, fixed: Mapping[str, object]) -> bool:
    if it.rep != fixed.get("rep", it.rep) or (
        it.rep > 1 and "rep" not in fixed and not (it.stage and it.dp > 1)
    ):
        return False
    if it.stage == 2 and it.microbatches == 1 and "stage" not in fixed:  # the same as stage 1
        return False
    return it.schedule != "interleaved" or 2 * it.pp <= model.layers
