"""`sharded.profile()` finds where a step's time goes, and changes nothing."""

import inspect
import json
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfx
from shardfx.profiling.report import Profile, RankProfile
from shardfx.runtime.execute.recorder import Span
from tests.support import ranks
from tests.support.habits import FSDP, PIPELINE, X, Y, compiled, mse

DELAY_SECONDS = 0.2


@torch.library.custom_op("shardfx_tests::delayed", mutates_args=())
def delayed(x: torch.Tensor, slow_layer: bool) -> torch.Tensor:
    time.sleep(DELAY_SECONDS * (slow_layer and dist.get_rank() == 1))
    return x.clone()


delayed.register_fake(lambda x, slow_layer: torch.empty_like(x))
delayed.register_autograd(lambda context, grad: (grad, None))
shardfx.register_rule(delayed, "b h -> b h")


class Delay(nn.Module):
    def __init__(self, slow):
        super().__init__()
        self.slow = slow

    def forward(self, x):
        return delayed(x, self.slow)


def layers():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(6, 6), nn.Tanh(), Delay(index == 2), nn.Tanh()) for index in range(3))
    return nn.Sequential(*blocks, nn.Linear(6, 1))


def profiled(spec, options, path):
    _, sharded = compiled(spec, layers(), **options)

    def step():
        sharded.zero_grad()
        mse(sharded, X, Y).backward() if options.get("autograd") else sharded.forward_backward(X, Y)

    step()
    expected = sharded.full_grads()
    with sharded.profile() as report:
        with pytest.raises(shardfx.RunError, match="after its `with` block"):
            report.save(path)
        step()
        step()
    torch.testing.assert_close(sharded.full_grads(), expected, rtol=0, atol=0)
    if dist.get_rank() == 0:
        report.save(path)
    causes = sharded.plan.seconds_by_cause("cpu")
    return report, causes["compute"] + causes["collectives"]


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        pytest.param(FSDP, {}, id="global view"),
        pytest.param(
            FSDP, {"per_rank": True, "autograd": True, "loss": None, "example": (X,)}, id="per rank"
        ),
        pytest.param(PIPELINE + "\noffload params 2.**", {}, id="pipeline", marks=pytest.mark.slow),
        pytest.param(FSDP, {"backend": "inductor"}, id="inductor", marks=pytest.mark.slow),
    ],
)
def test_a_delay_in_one_module_on_one_rank_is_named(spec, options, tmp_path):
    (report, planned), (other, _) = ranks.run(2, profiled, spec, options, tmp_path / "new" / "trace.json")
    line = f"test_profile.py:{inspect.getsourcelines(Delay.forward)[1] + 1}"
    assert report.slowest_rank == 1 and str(report) == str(other)
    assert f"It loses the most time in 2.2 ({line})" in str(report)
    fast, slow = report.ranks.values()
    assert slow.modules["2.2"].seconds >= 2 * DELAY_SECONDS > 10 * slow.modules["2.2"].planned_seconds > 0
    assert fast.seconds_in("wait", "check") > DELAY_SECONDS
    for name, times in slow.collectives.items():  # a copy to or from the host may be hidden entirely
        assert times.count % 2 == 0 and (times.planned_seconds > 0 or " over " not in name)
    if spec == FSDP and not options:
        rows = *slow.modules.values(), *slow.collectives.values()
        assert sum(row.planned_seconds for row in rows) == pytest.approx(2 * planned)

    events = json.loads((tmp_path / "new" / "trace.json").read_text())["traceEvents"]
    longest = max(
        (event for event in events if event.get("cat") == "op" and "dur" in event), key=lambda it: it["dur"]
    )
    assert (longest["pid"], longest["args"]["line"]) == (1, line) and longest["name"].startswith("2.2: ")
    begun, ended = ([event["id"] for event in events if event["ph"] == phase] for phase in "be")
    assert begun and sorted(begun) == sorted(ended)


def slow_loader():
    model = nn.Sequential(nn.Linear(6, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 1))
    batch = X.repeat(256, 1), Y.repeat(256, 1)
    _, sharded = compiled(FSDP, model, example=batch)
    with sharded.profile("h100") as report:
        time.sleep(2 * DELAY_SECONDS * (dist.get_rank() == 0))
        sharded.forward_backward(*batch)
    return report


def test_a_slow_loader_is_named_and_the_measured_memory_is_the_plan_s():
    report = ranks.run(2, slow_loader)[1]
    assert report.slowest_rank == 0 and "loses the most time in the script" in str(report)
    modules = report.ranks[0].modules.values()
    planned = sum(figures.planned_nbytes for figures in modules)
    assert sum(figures.nbytes for figures in modules) == pytest.approx(planned, rel=0.2)


def slow_traces():
    reports = []

    def loss(model, x, y):
        time.sleep(DELAY_SECONDS * dist.get_rank())
        return mse(model, x, y)

    _, sharded = compiled(FSDP, nn.Linear(6, 1), loss=loss)
    sharded.forward_backward(X, Y)
    for step in (sharded.forward_backward, sharded.evaluate):  # an audit, and a compile
        with sharded.profile() as report:
            step(X, Y)
        reports.append(report)
    return reports


def compiling_inside_eager_code():
    model = nn.Sequential(nn.Linear(6, 1), Reading())
    model[0].forward = slow_linear.__get__(model[0])
    with warnings.catch_warnings(action="ignore", category=shardfx.ShardfxWarning):
        sharded = shardfx.compile(model, FSDP, per_rank=True, autograd=True)
        sharded(X).sum().backward()
        with sharded.profile() as report:  # an audit of the compiled module
            sharded(X).sum().backward()
    return report


class Reading(nn.Module):
    def forward(self, x):
        return x * x.detach().max().item()


def slow_linear(self, x):
    time.sleep(DELAY_SECONDS)
    return nn.Linear.forward(self, x)


def test_the_audit_of_a_module_inside_eager_code_is_not_the_scripts_time():
    report = ranks.run(2, compiling_inside_eager_code)[0]
    assert max(report.busy_seconds) < DELAY_SECONDS < report.ranks[0].seconds_in("compile")


def test_audits_and_compiles_have_a_row_of_their_own():
    for report in ranks.run(2, slow_traces)[0]:
        assert max(report.busy_seconds) < DELAY_SECONDS and "compiling and audits" in str(report)
        for profile in report.ranks.values():
            assert profile.seconds_in("compile") > DELAY_SECONDS / 2 > profile.seconds_in("check")


@pytest.mark.parametrize(
    ("seconds", "is_level"), [([0.687, 0.701], True), ([0.002, 0.004], True), ([0.6, 0.7], False)]
)
def test_ranks_that_differ_by_noise_are_level(seconds, is_level):
    report = Profile()
    report.busy_seconds = seconds
    report.ranks = {
        rank: RankProfile([Span("script", "", "", "", 0, it, 0)]) for rank, it in enumerate(seconds)
    }
    assert str(report).startswith("The ranks are level") == is_level
    assert ("loses the most time" in str(report)) != is_level
