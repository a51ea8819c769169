import pytest

from benchmarks import launch, loops, steps
from benchmarks.contestants import Size


@pytest.mark.slow
@pytest.mark.parametrize("name", loops.HEATS)
def test_both_loops_train_the_same_model(name):
    size = Size(hidden=16, intermediate=24, vocabulary=32, batch=4, seq=5, layers=1)
    by_rank = launch.launch(2, "cpu", loops.heat, name, size, 2)
    theirs, ours = (steps.Result.of([rank[it] for rank in by_rank]).loss for it in loops.HEATS[name])
    assert ours == pytest.approx(theirs, rel=1e-4)
