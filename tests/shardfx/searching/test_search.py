import re
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import shardfx
from benchmarks import published
from shardfx.cli import main
from shardfx.searching.candidate_queue import CandidateQueue
from tests.support import ranks
from tests.support.models import Mlp, build

H100 = shardfx.Hardware.named("h100")


def large(rows=16):
    with torch.device("meta"):
        model, tokens = Mlp(width=2048, hidden=8192, depth=4), torch.zeros(rows, 1024, dtype=torch.long)
    return model, {"input_ids": tokens, "labels": tokens + 0}


def search(spec="mesh auto", hardware=H100, rows=16):
    model, example = large(rows)
    return shardfx.search(model, spec, example=example, world_size=4, hardware=hardware)


def test_a_large_model_gets_no_third_plan_of_a_candidate_that_looks_slower(monkeypatch):
    monkeypatch.setattr("shardfx.searching._PLANNED_NODES", 0)
    monkeypatch.setattr(CandidateQueue, "expected_seconds", lambda queue, candidate: 1e9)
    assert len(search("mesh auto\nrecompute layers.*")) == 2


def test_plans_fit_and_come_fastest_first_with_specs_that_give_them_again():
    plans = search()
    seconds = [plan.step_seconds(H100) for plan in plans]
    assert len({plan.spec for plan in plans}) > 3 and seconds == sorted(seconds)
    assert all(
        plan.fits(H100) and plan.spec.precision is None and plan.spec.microbatches.exact for plan in plans
    )
    model, example = large()
    assert shardfx.plan(model, str(plans[0].spec), example=example).step_seconds(H100) == seconds[0]
    # A loop may pass other inputs than the example's, such as no labels.
    tokens = {"tokens": example["input_ids"]}
    renamed = shardfx.plan(
        model, plans[0].spec, example=tokens, loss=lambda model, tokens: model(tokens, tokens + 0)
    )
    assert renamed.flops() == pytest.approx(plans[0].flops(), rel=0.01)
    by_hand = shardfx.plan(model, "mesh dp=4\ninput ** (dp, ...)\nfsdp dp", example=example)
    assert seconds[0] <= by_hand.step_seconds(H100)


@pytest.mark.slow
def test_less_memory_gives_a_leaner_spec_and_too_little_says_what_is_lacking():
    roomy = search()[0].needed_bytes()
    tight = replace(H100, memory_gb=roomy / 2e9, slack=0, host_gb=1e-6)  # so that offloading is no way out
    assert search(hardware=tight)[0].needed_bytes() <= roomy / 2
    with pytest.raises(
        shardfx.CompileError, match=r"No spec fits 4 ranks.* too much\.\nBy estimate \d+ ranks would do"
    ):
        search(hardware=replace(tight, memory_gb=0.45))


def test_fewer_rows_than_ranks_are_split_in_other_ways():
    plan = search(rows=1)[0]
    whole = shardfx.plan(large(1)[0], "mesh dp=1", example=large(1)[1])
    assert plan.flops() < 0.3 * whole.flops()


@pytest.mark.slow
@pytest.mark.parametrize(
    "line", ["microbatches 2", "pipeline pp schedule=gpipe", "fsdp dp stage=2", "recompute layers.0"]
)
def test_what_the_user_wrote_stays(line):
    assert all(line in str(plan.spec) for plan in search(f"mesh auto\n{line}"))


def test_one_microbatch_stays_one_if_the_user_wrote_it():
    spec = shardfx.parse("mesh auto\nmicrobatches 1")
    assert str(spec) == "mesh auto\nmicrobatches 1\n"
    assert {plan.spec.microbatches.count for plan in search(spec, replace(H100, link_gb_per_s=1))} == {1}


@pytest.mark.slow
def test_a_prime_number_of_rows_gets_uneven_microbatches():
    model, example = large(rows=67)
    whole = shardfx.plan(model, "mesh dp=1\nrecompute layers.*", example=example)
    tight = replace(H100, memory_gb=0.7 * whole.needed_bytes() / 1e9, slack=0)
    assert shardfx.search(model, example=example, world_size=1, hardware=tight)[0].spec.microbatches.count > 1


def test_no_axis_is_given_to_tokens_that_no_input_has():
    class Patches(nn.Linear):
        def forward(self, image):
            x = super().forward(image.view(len(image), 1, -1, 64))
            return nn.functional.scaled_dot_product_attention(x, x, x).sum()

    example = (torch.zeros(1, 3, 512, 512, device="meta"),)
    plans = shardfx.search(Patches(64, 64), example=example, world_size=2, hardware="h100")
    assert not any("cp" in plan.spec.mesh.axes for plan in plans)


@pytest.mark.parametrize(("tp", "crosses"), [(3, True), (4, False)])
def test_a_group_that_lies_on_two_hosts_pays_for_the_network_though_rank_0s_does_not(tp, crosses):
    model, example = large()
    spec = f"mesh copies=* tp={tp}\ntensor tp"
    with pytest.warns(shardfx.ShardfxWarning, match="copies"):
        plan = shardfx.plan(model, spec, example=example, world_size=24)
    # Keeping the copies' gradients equal takes the network in either case.
    between_copies = sum(it.sent_bytes for it in plan.collectives() if "copies" in it.axes) / 1e9
    delay = plan.step_seconds(replace(H100, network_gb_per_s=1)) - plan.step_seconds(H100)
    assert (delay > 2 * between_copies) == crosses


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"world_size": 0}, "world size must be"),
        ({"device": "mps"}, "no plan for"),
        ({"hardware": "tpu"}, "no hardware called"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, shardfx.SpecError), match=message):
        shardfx.search(nn.Identity(), example=(), **{"world_size": 2} | options)


def test_a_model_that_mixes_samples_gets_no_microbatches():
    model = nn.Sequential(*(it for _ in range(4) for it in (nn.Linear(64, 64), nn.BatchNorm1d(64))))
    slow = replace(H100, link_gb_per_s=1e-3, launch_us=0)
    plans = shardfx.search(
        model, example=(torch.ones(8, 64),), loss=lambda it, x: it(x).sin().sum(), world_size=2, hardware=slow
    )
    assert {plan.spec.microbatches.count for plan in plans} == {1}


def train_on_auto():
    model, example, _ = build("mlp", batch=8)
    expected = model(**example).item()
    with pytest.raises(shardfx.SpecError, match="the global batch would depend on the mesh"):
        shardfx.compile(model, "mesh auto", example=example, local_inputs=True, device="cpu")
    sharded = shardfx.compile(model, "mesh auto", example=example, device="cpu")
    assert sharded.forward_backward(**example).item() == pytest.approx(expected)
    return str(sharded.plan.spec)


def test_every_rank_finds_the_same_spec_and_trains_on_it():
    first, second = ranks.run(2, train_on_auto)
    assert first == second and "auto" not in first


def test_the_command_prints_why_runners_up_lost_and_writes_the_best(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    best = tmp_path / "best.shard"
    assert (
        main(
            ["search", f"{__file__}:large", "--world-size=2", "--hardware=H100", "mesh auto", "-o", str(best)]
        )
        == 0
    )
    printed = capsys.readouterr()
    assert "the best" in printed.out and " more in " in printed.out and "candidate 2" in printed.err
    assert printed.out.endswith(best.read_text()) and shardfx.parse(best.read_text()).build_mesh(2)


def test_an_axis_may_still_be_called_auto():
    assert shardfx.parse("mesh auto=2").mesh.axes == ("auto",)
    assert str(shardfx.parse("MESH Auto  # for me")) == "mesh auto\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["A: Llama 8B", "B: Qwen3-30B-A3B"])
@pytest.mark.weekly_except("A: Llama 8B")
@pytest.mark.timeout(900)
def test_a_large_model_on_8_gpus_gets_a_spec_no_slower_than_the_published_layout(name):
    run = next(it for it in published.RUNS if it.name == name)
    with torch.device("meta"):
        model, tokens = run.model(), torch.zeros(run.batch, dtype=torch.long)
    options = {
        "example": {"input_ids": tokens, "labels": tokens, "use_cache": False},
        "world_size": run.ranks,
    }
    best = shardfx.search(model, f"mesh auto\n{published.MIXED}", hardware=H100, **options)[0]
    by_hand = shardfx.plan(model, run.spec, **options)
    assert best.fits(H100) and best.step_seconds(H100) <= by_hand.step_seconds(H100)


def test_a_split_settles_the_stages_and_leaves_the_microbatches_to_the_search():
    spec = search("mesh auto\npipeline pp split=layers.{1,2,3}")[0].spec
    assert str(spec.mesh) == "mesh pp=4" and spec.microbatches.count > 4
    with pytest.raises(shardfx.SpecError, match="split makes 3 stages, which 4 ranks cannot share"):
        search("mesh auto\npipeline pp split=layers.{1,2}")


class Encoder(nn.TransformerEncoderLayer):
    def forward(self, x, positions, mask):
        return super().forward(x + positions, mask).square().mean()


@pytest.mark.parametrize(("batch_first", "layout"), [(True, "(dp, ...)"), (False, "(_, dp, ...)")])
def test_the_rows_are_found_behind_the_tokens_and_beside_inputs_that_all_rows_share(batch_first, layout):
    with torch.device("meta"):
        model, mask = Encoder(256, 4, dropout=0.0, batch_first=batch_first), torch.zeros(128, 128)
        x, positions = torch.zeros(16, 128, 256), torch.zeros(128, 256)
        example = (x, positions, mask) if batch_first else (x.transpose(0, 1), positions[:, None], mask)
    plan = shardfx.search(model, "mesh dp=2", example=example, world_size=2, hardware=H100)[0]
    positions_layout = "(_, _)" if batch_first else "(_, _, _)"
    assert list(map(str, plan.spec.inputs)) == [
        f"** {layout}",
        f"positions {positions_layout}",
        "mask (_, _)",
    ]


def test_tables_too_large_for_a_rank_are_split_and_never_travel():
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(80_000_000, 128), nn.Linear(128, 1))
        options = {"example": (torch.zeros(4096, dtype=torch.long),), "loss": lambda it, x: it(x).sum()}
    plan = shardfx.search(model, world_size=8, hardware=H100, **options)[0]
    assert str(plan.spec.mesh) == "mesh tp=8" and not any(
        "0.weight" in it.params for it in plan.collectives()
    )


@pytest.mark.slow
def test_the_ranks_that_are_advised_for_a_model_that_mixes_samples_do():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64)) for _ in range(4)))
        options = {"example": (torch.ones(2**20, 64),), "loss": lambda it, x: it(x).sin().sum()}
    options["hardware"] = replace(H100, memory_gb=0.5)
    with pytest.raises(shardfx.CompileError, match="ranks would do") as failure:
        shardfx.search(model, world_size=2, **options)
    advised = int(re.search(r"(\d+) ranks would do", str(failure.value))[1])
    assert advised > 3 and shardfx.search(model, world_size=advised, **options)
