"""Whole training steps, on one rank of a job."""

from pathlib import Path

import pytest

import shardfx
from examples import families
from tests.cuda.jobs import one_rank_of, steady_step

EXAMPLES = Path(families.__file__).parent
BF16 = "\nprecision compute=bf16"


def compiled(family, spec, **options):
    model, batch, *loss = family()
    return shardfx.compile(model, spec, example=batch, loss=next(iter(loss), None), **options), batch


@pytest.mark.parametrize("family", families.ALL, ids=lambda family: family.__name__)
def test_a_family_under_its_own_spec_never_waits_for_the_device(family):
    with one_rank_of(4, rank=1):
        calls = steady_step(*compiled(family, (EXAMPLES / f"{family.__name__}.shard").read_text() + BF16))
    assert calls.of("kernel") and calls.of("nccl", "reduce_scatter")
    assert not calls.of("sync")
