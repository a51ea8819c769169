"""Drawn models, batches and specs in the per-rank view. `SHARDFX_DRAWS=1000 pytest -m ''` runs more."""

import os

import pytest

from tests.support import per_rank, ranks
from tests.support.marks import slow_after

DRAWS = int(os.environ.get("SHARDFX_DRAWS", 8))


@pytest.mark.parametrize("seed", slow_after(1, range(DRAWS)))
@pytest.mark.weekly_except("0", "1", "2", "3")
def test_a_drawn_model_trains_as_under_ddp(seed):
    ranks.run(2 if seed % 2 else 4, per_rank.check, seed)


@pytest.mark.slow
def test_lending_a_tied_weight_to_another_stage_does_not_count_as_writing_it():
    ranks.run(4, per_rank.check, 48)


@pytest.mark.slow
def test_a_shard_serves_reductions_over_only_some_of_fsdps_axes():
    """Under `fsdp (dp, cp)`, these gradients are replicated over cp. Some shapes split unevenly."""
    ranks.run(4, per_rank.check, 118)


@pytest.mark.slow
def test_a_gradient_that_is_reduced_and_then_sent_to_its_stage_is_sent_in_its_turn():
    """A cut inside a recomputed layer puts a weight's gradient on another stage than the weight."""
    ranks.run(4, per_rank.check, 302)
