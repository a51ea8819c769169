"""`make gpu-check` on the CPU. tests/cuda/test_gpu_check.py runs its CUDA branches."""

from unittest import mock

import pytest
import torch

from benchmarks.contestants import Size
from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import model, speed, suite, training
from benchmarks.gpu_check.check import Check, Run
from benchmarks.gpu_check.one_rank import collectives_kept
from tests.support import faulty_checks as faulty
from tests.support import ranks

CPU = torch.device("cpu")


def failures_of(check, folder, *args):
    run = Run(CPU, folder)
    check(run, *args)
    return run.failures


def kinds_on_one_rank(folder):
    with collectives_kept():
        sharded = training.compile_model(Run(CPU, folder), model.Decoder(), training.DP)
        with sharded._world.recording() as log:
            sharded.forward_backward(*model.batch(0))
    return {sent.exchange.collective.kind for sent in log}


def test_one_rank_keeps_its_collectives(tmp_path):
    expected = {"all_gather", "reduce_scatter", "all_to_all", "all_reduce"}
    assert ranks.run(1, kinds_on_one_rank, tmp_path) == [expected]


def test_parity_passes_and_notices_a_step_that_is_off_by_a_thousandth(tmp_path):
    assert failures_of_parity(tmp_path, error=0.0) == []
    assert failures_of_parity(tmp_path, error=1e-3)[0].startswith(
        "step 0: loss has a relative error of 1.0e-03"
    )


def failures_of_parity(folder, error):
    return ranks.run(1, _parity_with_a_scaled_loss, folder, error)[0]


def _parity_with_a_scaled_loss(folder, error):
    def loss(decoder, *inputs):
        return model.loss(decoder, *inputs) * (1 + error * torch.compiler.is_compiling())

    with mock.patch.object(training, "loss", loss):
        return failures_of(training.parity, folder, training.DP)


@pytest.mark.parametrize("actual", [float("nan"), 1.0])
def test_nan_or_a_value_in_place_of_zero_is_a_failure(actual, tmp_path):
    run = Run(CPU, tmp_path)
    run.expect_close(
        "here", {"x": torch.tensor(actual), "y": torch.zeros(())}, dict.fromkeys("xy", torch.zeros(())), 0.1
    )
    assert [failure.split()[1] for failure in run.failures] == ["x"]


def test_it_fails_plainly_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr("sys.argv", ["gpu_check"])
    with pytest.raises(SystemExit, match="No GPU found, so nothing was checked"):
        command.main()


@pytest.mark.slow
def test_the_report_has_every_check_after_failures_crashes_and_hangs(tmp_path, monkeypatch):
    checks = [
        Check(check.__name__, check) for check in (faulty.wrong, faulty.raises, faulty.hangs, faulty.right)
    ]
    monkeypatch.setattr(command, "jobs_for", lambda *_: [suite.Job("two ranks", 2, checks)])
    report = tmp_path / "report.txt"
    monkeypatch.setattr("sys.argv", ["gpu_check", "--rehearse", "--timeout=15", f"--report={report}"])
    assert command.main() == 1
    text = report.read_text()
    rows = [line.split()[:2] for line in text.splitlines() if line[:2] == "  " and line[2] != " "]
    assert rows == [["FAILED", "wrong"], ["CRASHED", "raises"], ["CRASHED", "hangs"], ["ok", "right"]]
    for part in (
        torch.__version__,
        "wrong on rank 1",
        "ValueError: on rank 1",
        "Timeout",
        "1 failed, 2 crashed",
    ):
        assert part in text


@pytest.mark.slow
def test_the_case_of_two_axes_and_the_race_run_on_the_cpu(tmp_path):
    assert ranks.run(4, failures_of, training.parity, tmp_path, training.TWO_AXES) == [[]] * 4
    tiny = Size(hidden=16, intermediate=24, vocabulary=32, batch=4, seq=5, layers=2)
    (figures,) = ranks.run(1, speed.race_alone, CPU, tiny, 2, False)
    losses = [contestant["loss"] for contestant in figures.values()]
    assert losses == pytest.approx([figures["shardfx"]["loss"]] * 4, rel=0.01)
