"""Drawn models with untraceable code, under drawn specs and with other paths on each data shard."""

import os

import pytest

from tests.support import eager, per_rank, ranks

DRAWS = int(os.environ.get("SHARDFX_DRAWS", 3))


@pytest.mark.parametrize("world_size", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", range(DRAWS))
def test_every_step_has_ddps_numbers(seed, world_size):
    ranks.run(world_size, per_rank.check, seed, draw=eager.draw)
