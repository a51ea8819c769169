"""Drawn models with untraceable code, under drawn specs and with other paths on each data shard."""

import os

import pytest

from tests.support import eager, per_rank, ranks

DRAWS = int(os.environ.get("SHARDFX_DRAWS", 3))


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", range(DRAWS))
def test_every_step_has_ddps_numbers(seed, world_size):
    ranks.run(world_size, per_rank.check, seed, draw=eager.draw)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1028, 1112])
def test_one_shard_may_reach_a_stack_while_the_ranks_of_another_compare_its_arguments(seed):
    ranks.run(4, per_rank.check, seed, draw=eager.draw)


@pytest.mark.slow
def test_eager_code_may_add_to_a_gradient_that_a_stack_has_scattered_under_no_sync():
    ranks.run(4, per_rank.check, 2054, draw=eager.draw)
