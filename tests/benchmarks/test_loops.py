import pytest

from benchmarks import launch, loops, porting, steps
from benchmarks.contestants import Size


@pytest.mark.slow
@pytest.mark.parametrize("name", loops.HEATS)
@pytest.mark.weekly_except("trainer")
def test_both_loops_train_the_same_model(name):
    size = Size(hidden=16, intermediate=24, vocabulary=32, batch=4, seq=5, layers=1)
    by_rank = launch.launch(2, "cpu", loops.heat, name, size, 2)
    theirs, ours = (steps.Result.of([rank[it] for rank in by_rank]).loss for it in loops.HEATS[name])
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
def test_accumulating_sends_what_ddp_sends_and_reaches_its_loss():
    size = Size(hidden=64, intermediate=64, vocabulary=512, batch=4, seq=8, layers=1)
    by_rank = launch.launch(2, "cpu", porting.heat, "accumulation", size, 3)
    theirs, ours = (steps.Result.of([rank[name] for rank in by_rank]) for name in by_rank[0])
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-5)
    assert ours.sent_bytes == pytest.approx(theirs.sent_bytes, rel=0.05)
