"""A candidate's time and memory by formula, so that only the most promising need a full plan."""

from __future__ import annotations

import math
from dataclasses import dataclass

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.op_cost import OPS_PER_EXCHANGE, collective_seconds, straddles
from shardfx.passes.search.plan_candidates import Candidate
from shardfx.passes.search.plan_profile import StepFigures

# The part of the weights' traffic that compute hides, if there is enough of it.
_HIDDEN = 0.9


@dataclass(frozen=True)
class Estimate:
    seconds: float
    peak_bytes: float


def estimate(plan: Candidate, model: StepFigures, hardware: Hardware) -> Estimate:
    rank = _BusiestRank(plan, model, hardware)
    return Estimate(rank.seconds(), rank.peak_bytes())


class _BusiestRank:
    def __init__(self, plan: Candidate, model: StepFigures, hardware: Hardware) -> None:
        self._plan, self._model, self._hardware = plan, model, hardware
        self._data = plan.rep * plan.dp * plan.cp * plan.ep
        self._shards = plan.dp * plan.cp * plan.ep if plan.stage else 1
        self._layers = max(model.layers, 1) / plan.pp
        # Of all tokens, those of this rank and those of one of its microbatches.
        rows = model.rows_of(plan.data_shards)
        self._fraction = rows / model.rows / plan.cp
        self._piece = math.ceil(rows / plan.microbatches) / model.rows / plan.cp
        self._narrowed = 1 - model.tensor_fraction * (1 - 1 / plan.tp)  # what is left of an op, on average
        self._tiled = model.logit_bytes > model.untiled_bytes * self._data * plan.microbatches
        dense_bytes, largest_bytes = model.dense_bytes(plan.tp)
        self._dense_bytes, self._expert_bytes = dense_bytes / plan.pp, model.expert_bytes / plan.tp / plan.pp
        # The weights that it computes with, and those that it stores. No stage has less than the largest.
        self._used_bytes = max(self._dense_bytes + self._expert_bytes / plan.ep, largest_bytes)
        sharded_bytes = max(self._dense_bytes + self._expert_bytes, largest_bytes) / self._shards
        self._stored_bytes = sharded_bytes if plan.stage else self._used_bytes

    def seconds(self) -> float:
        plan, compute, weights = self._plan, self._compute_seconds(), self._weight_seconds()
        # What moves once a step has only one microbatch to hide behind.
        hidden = _HIDDEN * min(weights, compute / (1 if plan.stage == 3 else plan.microbatches))
        busy = compute + self._activation_seconds() + weights * (1 + self._hardware.contention) - hidden
        busy = max(busy, self._host_seconds())
        shrunk = {"zero_bubble": 3, "zbv": 4, "interleaved": 2}.get(plan.schedule, 1)
        optimizer = self._memory_seconds(7 * self._stored_bytes * self._model.trainable_fraction)
        return busy * (1 + (plan.pp - 1) / plan.microbatches / shrunk) + optimizer

    def peak_bytes(self) -> float:
        plan, model = self._plan, self._model
        # Weight gradients that are put off keep their operands, recomputed or not.
        put_off = plan.pp > 1 and plan.schedule in ("zero_bubble", "zbv")
        in_flight = min(plan.microbatches, plan.pp) * (1.5 if plan.schedule == "interleaved" else 1)
        kept = model.kept_bytes["" if put_off else plan.recomputed] * in_flight / plan.pp
        passing = max(model.passing_bytes, 0 if self._tiled else 2 * model.logit_bytes)
        gathered = (0, model.cast_fraction + model.trainable_fraction, model.cast_fraction, 3 / self._layers)[
            plan.stage
        ]
        weights = self._stored_bytes * (1 + 3 * model.trainable_fraction) + gathered * self._used_bytes
        return weights + model.input_bytes + (kept + passing) * self._narrowed * self._piece

    def _compute_seconds(self) -> float:
        """Return the device's compute time for a step.

        Each microbatch launches every kernel, reads the weights, and reads and writes their gradients.
        """
        plan, model = self._plan, self._model
        launching = model.launches[plan.recomputed] * self._hardware.launch_us * 1e-6
        work = model.seconds[plan.recomputed] - launching
        again = self._memory_seconds(
            (plan.microbatches - 1) * self._used_bytes * (1 + 2 * model.trainable_fraction)
        )
        return (work * self._narrowed * self._fraction + plan.microbatches * launching) / plan.pp + again

    def _host_seconds(self) -> float:
        """Return the host's time to issue every op and collective, once for each microbatch."""
        plan = self._plan
        exchanges = self._layers * (
            8 * (plan.tp > 1) + 4 * (plan.ep > 1) + 4 * (plan.cp > 1) + 3 * (plan.stage == 3)
        )
        ops = self._model.launches[plan.recomputed] / plan.pp + OPS_PER_EXCHANGE * exchanges
        return plan.microbatches * ops * self._hardware.dispatch_us * 1e-6

    def _activation_seconds(self) -> float:
        plan, model = self._plan, self._model
        passes = 3 if plan.recomputed == "all" else 2
        own, calls = passes * self._fraction / plan.pp, passes * plan.microbatches * self._layers
        return (
            self._traffic(2 * model.summed_bytes * own, plan.tp, 1, 4 * calls)
            + self._traffic(2 * model.routed_bytes * own, plan.ep, plan.tp, 2 * calls, "all_to_all")
            + self._traffic(model.stream_bytes * own * plan.cp / 2, plan.cp, plan.tp * plan.ep, 2 * calls)
        )

    def _weight_seconds(self) -> float:
        plan, model, count = self._plan, self._model, self._plan.microbatches
        gathers, scatters = ((1, 1), (1, 1), (1, count), (2 * count, count))[plan.stage]
        times = gathers * (model.cast_fraction if plan.stage else 1) + scatters * model.trainable_fraction
        over = self._shards if plan.stage else self._data
        kind, calls = ("all_gather", gathers + scatters) if plan.stage else ("all_reduce", 1)
        calls_a_step, expert_bytes = calls * self._layers, self._expert_bytes / plan.ep
        replicated = 2 * self._used_bytes * model.trainable_fraction / self._shards
        replicas = plan.rep if plan.stage else 1
        return (
            self._traffic(times * self._dense_bytes, over, plan.tp, calls_a_step, kind)
            + self._traffic(times * expert_bytes, over // plan.ep, plan.tp * plan.ep, calls_a_step, kind)
            + self._traffic(replicated, replicas, plan.tp * self._shards, 1, "all_reduce")
        )

    def _traffic(
        self, total_bytes: float, size: int, stride: int, calls: float, kind: str = "all_gather"
    ) -> float:
        """Return the time of `calls` collectives, of `total_bytes` in all, among ranks `stride` apart."""
        if size < 2:
            return 0.0
        host, world_size = self._hardware.ranks_per_host, math.prod(self._plan.mesh)
        in_host = 1 if straddles(size * stride, world_size, host) else max(1, min(size, host // stride))
        sent_bytes = total_bytes / calls * (size - 1) / size
        return calls * collective_seconds(kind, sent_bytes, size, in_host, self._hardware, world_size)

    def _memory_seconds(self, moved_bytes: float) -> float:
        return moved_bytes / (self._hardware.memory_gb_per_s * 1e9)
