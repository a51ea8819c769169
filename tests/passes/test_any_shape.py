"""One compiled model gives one process's numbers for any sequence of shapes, under any spec.

`SHARDFX_DRAWS=300 pytest -m ''` runs more draws.
"""

import os
import random

import pytest
import torch
from torch.nn import functional

from tests.support.draws import batch_for, draw
from tests.support.varying import Varying

DRAWS = int(os.environ.get("SHARDFX_DRAWS", 8))
WINDOW = 6


def past_the_window(module, args, x):
    """A hook that gives the model another form once the sequence is longer than a window."""
    return x if x.shape[1] <= WINDOW else x + functional.pad(x, (0, 0, WINDOW, 0))[:, :-WINDOW] / x.shape[1]


def shapes(rng):
    """Two that teach it what varies, a rare one, and then some that most programs serve."""
    rare = rng.choice([(1, rng.randint(2, 9)), (rng.randint(2, 9), 1), (2, 5), (3, 3)])
    rows = [rng.randint(4, 22) if rng.random() < 0.6 else 6] * 2
    usual = [(rng.choice([rows[0], rows[0] + at]), rng.randint(WINDOW + 1, 14)) for at in range(6)]
    return [*usual[:4], rare, (usual[3][0], WINDOW), *usual[4:], (usual[3][0], WINDOW - 1)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.weekly_except("1", "2", "4", "6")
def test_a_drawn_sequence_of_shapes_matches_eager(seed):
    case, rng = draw(seed), random.Random(seed)
    case.model.embed.register_forward_hook(past_the_window)
    first, *later = shapes(rng)
    print(case.spec, case.model, later, sep="\n")
    torch.manual_seed(seed)

    def batch(size):
        example = batch_for(case.model, size)
        if not case.rows:
            return example, None
        count = len(case.rows["ids"])
        owners = [rng.randrange(count) for _ in range(size[0])]
        return example, dict.fromkeys(example, tuple(map(owners.count, range(count))))

    ours = Varying(case.model, case.spec, case.loss, case.mode, tolerance=1e-7).seen(*batch(first))
    for size in later:
        ours.check(*batch(size))
    print(len(ours.steps), ours.pinned)
    assert any(domain.shared_symbols for domain, *_ in ours.steps)
