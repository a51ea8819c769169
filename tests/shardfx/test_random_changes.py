"""Whatever a script changes between steps, each step equals eager PyTorch's or is refused by name.

SHARDFX_DRAWS=2000 runs that many scripts.
"""

import os
import warnings

import pytest
import torch

import shardfx
from tests.support import ranks
from tests.support.surroundings import Script

STEPS = 7
RARE = (126,)  # seeds that have found a fault


def problem(seed):
    eager, script, log = Script(seed), Script(seed), []
    sharded = shardfx.compile(script.model, "mesh dp=*\ninput x (dp, _)", loss=script.loss)
    for step in range(STEPS):
        x = torch.randn(4, 3)
        expected = eager.loss(eager.model, x)
        eager.model.zero_grad()
        expected.backward()
        sharded.zero_grad()
        try:
            found = sharded.forward_backward(x), sharded.full_grads()
            grads = {name: it.grad for name, it in eager.model.named_parameters()}
            torch.testing.assert_close(found, (expected.detach(), grads), rtol=1e-4, atol=1e-5)
        except (shardfx.ShardfxError, AssertionError) as error:
            named = log[-1:] == ["replace a layer"] and "linear.weight was replaced" in str(error)
            return None if named else f"seed {seed}, step {step}, after {log}: {error}"
        eager.change()
        log.append(script.change())
    return None


def problems(seeds):
    warnings.simplefilter("ignore")
    return [found for seed in seeds if (found := problem(seed))]


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2])
def test_random_changes_between_steps(count):
    draws = int(os.environ.get("SHARDFX_DRAWS", "24"))
    seeds = sorted({*range(draws), *RARE}) if count == 1 else range(-6, 0)
    for start in range(0, len(seeds), 50):
        assert not any(ranks.run(count, problems, seeds[start : start + 50]))
