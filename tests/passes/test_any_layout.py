"""Whatever the spec, the numbers are one process's. `SHARDFX_DRAWS=2000 pytest -m ''` runs more draws."""

import warnings

import pytest
import torch

from shardfx.compiler.errors import ShardfxWarning
from tests.support import parity, ranks
from tests.support.draws import DRAWS, draw
from tests.support.marks import slow_after
from tests.support.simulated import assert_parity

# Draws that reach rare paths: stages' copies of views, constant activations, empty shares beside replicas.
RARE = [61, 140, 156, 318, 1055, 1456]


@pytest.mark.parametrize("seed", slow_after(12, sorted({*range(DRAWS), *RARE})))
def test_a_drawn_model_under_a_drawn_spec_matches_eager(seed):
    case = draw(seed)
    print(case.spec, case.rows, case.model, sep="\n")
    assert_parity(case.model, case.spec, case.example, case.loss, case.mode, case.rows, tolerance=1e-7)


def run_draw(seed):
    warnings.simplefilter("ignore", ShardfxWarning)
    case = draw(seed)
    transport = "native" if seed % 2 else ""
    options = {"loss": case.loss, "example": case.example, "seed": 0}
    sharded = parity.compile_over(transport, case.model, case.spec, **options)
    return sharded.forward_backward(**case.example), sharded.full_grads()


@pytest.mark.slow
@pytest.mark.parametrize("seed", [seed for seed in range(DRAWS // 3) if draw(seed).world_size <= 4])
def test_real_ranks_match_eager_too(seed):
    case = draw(seed)
    print(case.spec, case.model, sep="\n")
    expected = assert_parity(case.model, case.spec, case.example, case.loss, tolerance=1e-7)
    for result, grads in ranks.run(case.world_size, run_draw, seed):
        found = {name: grad for name, grad in grads.items() if grad is not None}
        torch.testing.assert_close((result, found), (expected.result, expected.grads), equal_nan=True)
