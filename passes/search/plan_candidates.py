"""List the ways to split a step over some ranks, and estimate each by formula. Few need a full plan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.op_cost import ring_seconds, straddles
from shardfx.compiler.spec.values import Schedule
from shardfx.passes.search.plan_profile import Profile

Recomputed = Literal["", "matmuls", "all"]  # nothing; all but the matmuls' results; everything in a layer

_MOST_MICROBATCHES = 64
# The part of the weights' traffic that compute hides, if there is enough of it.
_HIDDEN = 0.9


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
    def sizes(self) -> dict[str, int]:
        return dict(zip(self._fields, self.mesh, strict=False))

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal where the formula for memory is wrong alike."""
        return self.pp > 1 and self.schedule, self.stage, self.recomputed


@dataclass(frozen=True)
class Estimate:
    seconds: float
    peak_bytes: float


def candidates(
    model: Profile, world_size: int, hardware: Hardware, fixed: Mapping[str, object]
) -> Iterator[Candidate]:
    """`fixed` has the fields that the user's statements settle."""

    def options(name: str, *values: object) -> list[object]:
        return [fixed[name]] if name in fixed else list(dict.fromkeys(values))

    def sizes(name: str, most: int, left: int) -> list[int]:
        chosen = options(name, *range(1, min(most, left) + 1))
        return [size for size in chosen if isinstance(size, int) and left % size == 0]

    host = hardware.ranks_per_host
    for tp in sizes("tp", host if model.tensor_share or model.split_bytes else 1, world_size):
        for ep in sizes("ep", model.experts or 1, world_size // tp):
            for cp in sizes("cp", model.tokens // 1024 or 1, world_size // tp // ep):
                for pp in sizes("pp", model.layers or 1, world_size // tp // ep // cp):
                    data = world_size // tp // ep // cp // pp
                    rows = math.ceil(model.rows / (data * ep))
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
                        found = Candidate(pp, data // dp, dp, cp, ep, tp, stage, count, schedule, recomputed)  # type: ignore[arg-type]
                        if data % dp == 0 and _is_sensible(found, model, fixed):
                            yield found


def _microbatch_counts(rows: int) -> list[int]:
    """Equal pieces, and powers of two where those leave a gap."""
    counts = range(1, min(rows, _MOST_MICROBATCHES) + 1)
    even = [count for count in counts if rows % count == 0]
    return even + [it for it in counts if it.bit_count() == 1 and not any(it <= own < 2 * it for own in even)]


def _is_sensible(it: Candidate, model: Profile, fixed: Mapping[str, object]) -> bool:
    if it.rep != fixed.get("rep", it.rep) or (
        it.rep > 1 and "rep" not in fixed and not (it.stage and it.dp > 1)
    ):
        return False
    if it.stage == 2 and it.microbatches == 1 and "stage" not in fixed:  # the same as stage 1
        return False
    return it.schedule != "interleaved" or 2 * it.pp <= model.layers


def estimate(it: Candidate, model: Profile, hardware: Hardware) -> Estimate:
    data, count = it.rep * it.dp * it.cp * it.ep, it.microbatches
    rows = math.ceil(model.rows * it.cp / data)  # of the busiest rank
    share, piece = (own / model.rows / it.cp for own in (rows, math.ceil(rows / count)))
    narrowed = 1 - model.tensor_share * (1 - 1 / it.tp)
    tiled = model.logit_bytes > model.untiled_bytes * data * count
    dense_bytes, largest_bytes = model.dense_bytes(it.tp)
    expert_bytes = model.expert_bytes / it.tp
    held = (dense_bytes + expert_bytes / it.ep) / it.pp
    launching = model.launches[it.recomputed] * hardware.launch_us * 1e-6
    work = model.seconds[it.recomputed] + tiled * model.head_seconds - launching
    # Each microbatch launches every kernel, reads the weights, and reads and writes their gradients.
    reading = (count - 1) * held * (1 + 2 * model.trainable_share) / (hardware.memory_gb_per_s * 1e9)
    compute = (work * narrowed * share + count * launching) / it.pp + reading

    def traffic(total_bytes: float, size: int, stride: int, rings: float) -> float:
        """`rings` gathers or scatters of `total_bytes` in all, over ranks that are `stride` apart."""
        host = hardware.ranks_per_host
        in_host = (
            1 if straddles(size * stride, data * it.pp * it.tp, host) else max(1, min(size, host // stride))
        )
        return ring_seconds(total_bytes * (size - 1) / size, rings * (size - 1), size, in_host, hardware)

    passes, layers, own = 3 if it.recomputed == "all" else 2, max(model.layers, 1) / it.pp, share / it.pp
    rings, stream = passes * count * layers, passes * model.stream_bytes * own
    exposed = traffic(2 * passes * model.summed_bytes * own, it.tp, 1, 4 * rings)
    exposed += traffic(2 * passes * model.routed_bytes * own, it.ep, it.tp, 2 * rings)
    exposed += traffic(stream * it.cp / 2, it.cp, it.tp * it.ep, 2 * rings)

    shards = it.dp * it.cp * it.ep if it.stage else 1
    gathers, scatters = {0: (1, 1), 1: (1, 1), 2: (1, count), 3: (2 * count, count)}[it.stage]
    times = gathers * (model.cast_share if it.stage else 1) + scatters * model.trainable_share
    moved, over, trips = times / it.pp, shards if it.stage else data, (gathers + scatters) * layers
    weights = traffic(moved * dense_bytes, over, it.tp, trips)
    weights += traffic(moved * expert_bytes / it.ep, over // it.ep, it.tp * it.ep, trips)
    weights += traffic(
        2 * held * model.trainable_share / shards, it.rep if it.stage else 1, it.tp * shards, 2
    )
    # What moves once a step has only one microbatch to hide behind.
    cover = compute / (1 if it.stage == 3 else count)
    exposed += max(weights - _HIDDEN * min(weights, cover), 0) + hardware.contention * weights

    bubble = (it.pp - 1) / count / {"zero_bubble": 3, "zbv": 4, "interleaved": 2}.get(it.schedule, 1)
    # No stage holds less than its largest weight, which may be an embedding.
    held = max(held, largest_bytes)
    stored = max((dense_bytes + expert_bytes) / it.pp, largest_bytes) / shards if it.stage else held
    # Weight gradients that are put off keep their operands, recomputed or not.
    put_off = it.pp > 1 and it.schedule in ("zero_bubble", "zbv")
    kept = model.kept_bytes["" if put_off else it.recomputed] * narrowed * piece / it.pp
    kept *= min(count, it.pp) * (1.5 if it.schedule == "interleaved" else 1)
    whole = {0: 0, 1: model.cast_share + model.trainable_share, 2: model.cast_share, 3: 3 / layers}[it.stage]
    passing = max(model.passing_bytes, 0 if tiled else 2 * model.logit_bytes) * narrowed * piece
    state = stored * (1 + 3 * model.trainable_share)
    optimizer = 7 * stored * model.trainable_share / (hardware.memory_gb_per_s * 1e9)
    peak_bytes = state + whole * held + model.input_bytes + kept + passing
    return Estimate((compute + exposed) * (1 + bubble) + optimizer, peak_bytes)
