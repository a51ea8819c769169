"""No benchmark is timed here. These check that they still run, and that they compare like with like."""

import subprocess
from dataclasses import replace

import pytest
import torch

from benchmarks import lengths, slow_link, steps
from benchmarks.contestants import Size
from tests.support import ranks

CPU = torch.device("cpu")
TINY = Size(hidden=16, intermediate=24, vocabulary=32, batch=4, seq=5, layers=2)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", steps.HEATS)
def test_the_peers_and_shardfx_train_the_same_model(strategy):
    peers, ours = steps.HEATS[strategy]
    names = [name for name in (*peers, ours[0]) if name != "floor"]
    by_rank = ranks.run(2, steps._heat, CPU, names, TINY, False, 2)
    losses = [steps.Result.of([rank[name] for rank in by_rank]).loss for name in names]
    assert losses == pytest.approx([losses[-1]] * len(names), rel=1e-5)


def test_a_contestant_that_trains_something_else_stops_the_run():
    figures = {"seconds": [1.0, 1.0], "start": 1.0, "sent": [0], "faults": [0]}
    with pytest.raises(SystemExit, match="DDP reached a loss of 2"):
        steps.report([{"DDP": figures | {"loss": 2.0}, "ours": figures | {"loss": 3.0}}], ["ours"])


def test_the_slow_link_is_a_loopback_of_its_own():
    show = ["tc", "qdisc", "show", "dev", "lo"]
    if subprocess.run(["unshare", "--map-root-user", "--net", "true"], timeout=60).returncode:
        pytest.skip("this machine allows no network namespaces")
    assert "rate 5Gbit" in subprocess.check_output([*slow_link.IN_NAMESPACE, *show], text=True, timeout=60)
    assert "tbf" not in subprocess.check_output(show, text=True, timeout=60)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "pp"])
@pytest.mark.weekly_except("fsdp")
def test_they_train_the_same_model_on_new_lengths_too(strategy):
    peers, ours = steps.HEATS[strategy]
    names = [*peers, ours[0]]
    by_rank = ranks.run(2, lengths.heat, CPU, names, replace(TINY, batch=8), False, lengths.lengths(4, 9), 2)
    losses = [steps.Result.of([rank[name] for rank in by_rank]).loss for name in names]
    assert losses == pytest.approx([losses[-1]] * len(names), rel=1e-5)
