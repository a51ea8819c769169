"""The CUDA branches of `make gpu-check` run to their end. Null devices compute no values to compare."""

import pytest
import torch

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import suite
from benchmarks.gpu_check.check import Run, Setup
from tests.cuda.calls import logged
from tests.cuda.jobs import one_rank_of

# These read counts or files that another rank makes. Their functions also run in other cases here.
NEED_A_REAL_PEER = {(2, "experts, all_to_all"), (2, "checkpoint"), (2, "profile")}


def cases(ranks):
    for check in suite.checks_for(Setup(ranks, own_gpus=True, backends=("eager", "inductor"))):
        marks = [pytest.mark.slow] if "inductor" in check.name or ranks > 1 else []
        if (ranks, check.name) not in NEED_A_REAL_PEER:
            yield pytest.param(ranks, check, id=f"{ranks}: {check.name}", marks=marks)


@pytest.mark.parametrize(("ranks", "check"), [*cases(1), *cases(2)])
def test_a_check_runs_on_the_device(ranks, check, tmp_path):
    with one_rank_of(ranks), logged() as calls:
        check.function(Run(torch.device("cuda", 0), tmp_path))
    assert calls.of("kernel")


def test_the_report_names_the_devices_and_libraries():
    text = command.describe_machine(8)
    assert "\n8 x " in text and "SM 9.0" in text and f"CUDA {torch.version.cuda}" in text
