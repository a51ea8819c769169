"""Whatever the spec, the numbers are one process's. `SHARDFX_DRAWS=2000` runs more draws."""

import os

import pytest

from tests.support.draws import draw
from tests.support.simulated import assert_parity


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARDFX_DRAWS", 60))))
def test_a_drawn_model_under_a_drawn_spec_matches_eager(seed):
    case = draw(seed)
    print(case.spec, case.rows, case.model, sep="\n")
    assert_parity(case.model, case.spec, case.example, case.loss, case.mode, case.rows, tolerance=1e-7)
