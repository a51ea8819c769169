"""Which checks run on which ranks."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

from benchmarks.gpu_check import attention, kernels, training
from benchmarks.gpu_check.check import Check, Setup

# Each has a function `checks(setup)`.
_MODULES = (attention, training, kernels)


@dataclass(frozen=True)
class Job:
    """Checks that run one after another in the same processes."""

    title: str
    ranks: int
    checks: list[Check]
    environment: dict[str, str] = field(default_factory=dict)


def checks_for(setup: Setup) -> list[Check]:
    return [check for module in _MODULES for check in module.checks(setup)]


def jobs_for(gpus: int, backends: tuple[str, ...]) -> list[Job]:
    """With no GPUs, these are a rehearsal on the CPU, which runs NCCL's lowering over Gloo."""
    jobs = []
    for ranks in (1, max(2, gpus)):
        where = "NCCL" if ranks <= gpus else "one GPU, over Gloo" if gpus else "the CPU"
        title = f"{ranks} rank{'s' * (ranks > 1)} on {where}"
        environment = {} if gpus else {"SHARDFX_TRANSPORT": "native"}
        jobs.append(Job(title, ranks, checks_for(Setup(ranks, ranks <= gpus, backends)), environment))
    if gpus >= 4:
        check = Check("two communicators at once", partial(training.parity, spec=training.TWO_AXES))
        jobs.append(
            Job("4 ranks with one hardware queue each", 4, [check], {"CUDA_DEVICE_MAX_CONNECTIONS": "1"})
        )
    return jobs
