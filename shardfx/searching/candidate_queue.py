"""Which candidate to plan next. Each plan corrects the estimates of the candidates that are like it."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping

from shardfx.compiler.cost.hardware import Hardware
from shardfx.passes.search.plan_candidates import Candidate
from shardfx.passes.search.plan_estimates import Estimate
from shardfx.plans import Plan

# The formula for memory is hardly ever too high by more than this factor.
_DOUBT = 1.3
# With so many plans that fit, others can be spent on candidates that may not.
_ENOUGH = 3
# What a mesh must promise more for each plan that it has had, so that other meshes get theirs.
_HANDICAP = 0.05

_Errors = dict[tuple[object, ...], float]


class CandidateQueue:
    def __init__(self, estimates: Mapping[Candidate, Estimate], hardware: Hardware, per_shard: bool) -> None:
        """With `per_shard`, a step has one batch for each data shard."""
        self._left, self._hardware, self._per_shard = dict(estimates), hardware, per_shard
        self.fitting: list[Plan] = []
        self._turns = Counter[tuple[int, ...]]()
        self._time_errors: dict[tuple[int, ...], float] = {}  # by mesh: its plan over its estimate
        self._memory_errors: _Errors = {}  # the same by kind, where the estimate has misled
        self.least_bytes = math.inf
        self._leanest_error: _Errors = {}  # of the plan that needs those

    def next(self, preferred: Callable[[Candidate], bool] | None = None) -> Candidate | None:
        """Return the fastest candidate likely to fit, if possible a `preferred` one, or else the leanest."""
        left, errors = self._left, self._memory_errors
        likely = self._likely(left, errors)
        if likely:
            return min(list(filter(preferred, likely)) or likely, key=self.expected_seconds)
        if self.fitting or not left:
            return None
        leanest = min(left, key=lambda candidate: left[candidate].peak_bytes * errors.get(candidate.kind, 1))
        is_hopeless = self._turns and left[leanest].peak_bytes > _DOUBT * self._hardware.usable_bytes
        return None if is_hopeless else leanest

    def learn(self, candidate: Candidate, plan: Plan) -> None:
        guess, needed_bytes = self._left.pop(candidate), plan.needed_bytes()
        fits, error = plan.fits(self._hardware), {candidate.kind: needed_bytes / guess.peak_bytes}
        if not (fits and self._likely({candidate: guess}, self._memory_errors)):
            self._memory_errors |= error
        if needed_bytes < self.least_bytes:
            self.least_bytes, self._leanest_error = needed_bytes, error
        self._turns[candidate.mesh] += 1
        self._time_errors[candidate.mesh] = plan.step_seconds(self._hardware) / guess.seconds
        if fits:
            self.fitting.append(plan)

    def drop(self, is_refused: Callable[[Candidate], bool]) -> None:
        self._left = {other: guess for other, guess in self._left.items() if not is_refused(other)}

    def would_fit(self, estimates: Mapping[Candidate, Estimate]) -> bool:
        """Return whether any of these candidates, for another number of ranks, is likely to fit."""
        return bool(self._likely(estimates, self._memory_errors | self._leanest_error))

    def expected_seconds(self, candidate: Candidate) -> float:
        error = self._time_errors.get(candidate.mesh) or statistics.fmean(self._time_errors.values() or [1.0])
        seconds = self._left[candidate].seconds / (candidate.data_shards if self._per_shard else 1)
        return seconds * error * (1 + _HANDICAP * self._turns[candidate.mesh])

    def _likely(self, estimates: Mapping[Candidate, Estimate], errors: _Errors) -> list[Candidate]:
        """Return the candidates likely to fit. An unplanned kind is trusted until two others were wrong."""
        unknown = min(errors.values()) if len(errors) > 1 else 1.0
        if len(self.fitting) >= _ENOUGH:
            unknown = min(unknown, 1 / _DOUBT)
        return [
            candidate
            for candidate, guess in estimates.items()
            if guess.peak_bytes * errors.get(candidate.kind, unknown) <= self._hardware.usable_bytes
        ]
