"""`memory SIZE`."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch

import shardfx
from shardfx.runtime.execute.executor import Executor
from shardfx.searching.statements import ranges
from tests.support import ranks
from tests.support.models import Mlp, build

FSDP, MIB = "mesh dp=2\ninput ** (dp, ...)\nfsdp dp\n", 2**20
HARDWARE = shardfx.Hardware()


def planned(spec, rows=8, function=shardfx.plan, **options):
    with torch.device("meta"):
        model, tokens = Mlp(width=2048, hidden=8192, depth=6), torch.zeros(rows, 2048, dtype=torch.long)
    return function(model, spec, example=(tokens, tokens + 0), **options)


@pytest.mark.slow
def test_less_memory_costs_more_time_and_each_budget_is_used():
    roomy = planned(FSDP + "memory 10GiB")
    assert roomy.spec == shardfx.parse(FSDP)
    plans = [planned(f"{FSDP}memory {size}MiB") for size in (3800, 2700)]
    for plan, size in zip(plans, (3800, 2700), strict=True):
        assert 0.85 * size < plan.reserved_bytes() / MIB <= size < roomy.reserved_bytes() / MIB
    assert roomy.step_seconds() < plans[0].step_seconds() < plans[1].step_seconds()
    assert plans[1].spec.offloaded("params") and not plans[0].spec.offloaded("params")
    assert plans[0].step_seconds() < planned(FSDP + "recompute layers.*").step_seconds()
    assert planned(str(plans[1].spec)).needed_bytes() == plans[1].needed_bytes()
    assert re.search(
        r"of its budget of 2.64 GiB\.\n\nTo meet the budget\n  (recompute|offload)", str(plans[1])
    )


def test_the_first_stage_gives_up_more_than_the_last_and_statements_are_kept():
    spec = "mesh pp=2\nmicrobatches 2\npipeline pp split=layers.3\nrecompute layers.5 keep=matmuls\n"
    plan = planned(f"{spec}memory {planned(spec).reserved_bytes() * 9 // 10}B")
    assert plan.fits() and str(plan.spec).startswith(str(shardfx.parse(spec)))
    added = [it.pattern for it in (*plan.spec.recompute[1:], *plan.spec.offload)]
    chosen = {layer for layer in range(6) if any(it.matches(f"layers.{layer}") for it in added)}
    assert chosen and chosen <= {0, 1, 2}


def test_the_error_says_which_memory_is_lacking():
    with pytest.raises(
        shardfx.SpecError, match=r"<spec>:4:1: .* still needs \S+ GiB.* too much(.|\n)*Try more micro"
    ):
        planned(FSDP + "memory 900MiB")
    with pytest.raises(shardfx.SpecError, match=r"must offload .* but has 95.4 MiB of host memory"):
        planned(FSDP + "memory 2700MiB", hardware=replace(HARDWARE, host_gb=0.1))


@pytest.mark.slow
def test_a_search_offloads_if_nothing_else_fits():
    best, *_ = planned("mesh auto\nmemory 2GiB", 1, shardfx.search, world_size=1)
    assert best.spec.offloaded("params") and best.spec.is_complete and best.reserved_bytes() <= 2**31


def test_ranges_name_just_the_chosen_layers():
    names = ["h.3", "h.0", "h.1", "h.7", "up.1.res.2", "up.1.res.3", "head.weight", "a.0"]
    assert list(map(str, ranges(names))) == ["h.{0..1,3,7}", "up.1.res.{2..3}", "head.weight", "a.0"]


def test_the_summary_draws_memory_rising_through_forward_and_falling_through_backward():
    *rows, axis = re.findall(r"^.{12}[|+](.*)", planned(FSDP, backend="inductor").summary(), re.MULTILINE)
    heights = [sum(row[column : column + 1] == "#" for row in rows) for column in range(len(axis))]
    assert re.fullmatch("F-+B-+", axis) and heights[0] < heights[axis.index("B")] == 6 > heights[-1]


def train_under_a_budget():
    model, batch, _ = build("mlp", batch=4, seq=64, depth=4, width=32, hidden=128)
    expected = model(**batch).detach()
    with pytest.raises(shardfx.SpecError, match="needs an example"):
        shardfx.compile(model, FSDP + "memory 1MiB", device="cpu")
    needed_bytes = shardfx.plan(model, FSDP, example=batch, device="cpu").needed_bytes()
    spec = f"{FSDP}memory {needed_bytes * 2 // 3}B"
    sharded = shardfx.compile(model, spec, example=batch, device="cpu")
    torch.testing.assert_close(sharded.forward_backward(**batch), expected)
    assert sharded.plan.needed_bytes() <= needed_bytes * 2 / 3


def test_compile_meets_the_budget():
    ranks.run(2, train_under_a_budget)


def run_out_of_memory():
    model, batch, _ = build("mlp", seq=64)
    sharded = shardfx.compile(model, "mesh dp=1", device="cpu")
    failing = mock.patch.object(Executor, "run", side_effect=torch.OutOfMemoryError("CUDA out of memory"))
    with failing, pytest.raises(torch.OutOfMemoryError) as failure:
        sharded.forward_backward(**batch)
    return failure.value.__notes__[0]


def test_running_out_of_memory_gets_the_plans_peak_and_advice():
    (note,) = ranks.run(1, run_out_of_memory)
    assert re.search(
        r"plan needs \S+ KiB(.|\n)*activations of layers(.|\n)*Try recompute.*\nOr write `memory", note
    )
