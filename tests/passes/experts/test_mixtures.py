"""Real mixtures of experts give one process's numbers, with the work split and the experts left in place."""

from pathlib import Path

import pytest
import torch
import transformers

import shardfx
from examples import families
from shardfx.compiler.ir.graph import body, op_name, tensor_type
from shardfx.plans import Plan
from tests.support.experts import (
    EP,
    FAMILIES,
    METHODS,
    activations_sent,
    moe,
    share_of_flops,
    tensor_parallel,
    to_one_expert,
)
from tests.support.simulated import assert_parity, compile_call

EXPERTS = "\nparam **.experts.* (ep, ...)\n"
PIPELINE = "mesh pp=2\npipeline pp\nmicrobatches 2\n"
EP_FSDP = f"mesh dp=2 ep=2\ninput ** ((dp, ep), ...)\nfsdp (dp, ep){EXPERTS}"


def check(family, spec, skewed=False, mode="train", rows=None, **sizes):
    model, example, _ = moe(family, **{"num_hidden_layers": 1} | sizes)
    return assert_parity(
        to_one_expert(model) if skewed else model, spec, example, None, mode, rows, strict=True
    )


def axes_that_experts_cross(run):
    every = (it for rank in range(run.partition.mesh.world_size) for it in run.plan.collectives(rank))
    return {axis for it in every if any(".experts." in name for name in it.params) for axis in it.axes}


@pytest.mark.slow
@pytest.mark.parametrize("skewed", [False, True], ids=["routed", "one_expert"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.weekly_except("mixtral-routed", "qwen3_moe-one_expert", "deepseek_v3-routed", "gpt_oss-routed")
def test_family_under_each_kind_of_spec(family, skewed):
    sizes = {"skewed": skewed}
    assert activations_sent(check(family, "mesh dp=2\ninput ** (dp, ...)", **sizes)) == {"all_reduce": 1}
    assert set(activations_sent(check(family, PIPELINE, num_hidden_layers=2, **sizes))) == {"send", "recv"}
    for method in METHODS[skewed:]:
        assert not axes_that_experts_cross(check(family, EP + method, **sizes))
        assert axes_that_experts_cross(check(family, EP_FSDP + method, **sizes)) == {"dp"}
        assert axes_that_experts_cross(check(family, tensor_parallel(family) + method, **sizes)) <= {"tp"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    ["mesh dp=2\ninput ** (dp, ...)", "mesh cp=2\ninput ** (_, cp)", PIPELINE, *(EP + it for it in METHODS)],
    ids=["dp", "cp", "pipeline", "gather", "all_to_all"],
)
def test_each_of_two_ranks_does_half_of_the_work(spec):
    model, example, _ = moe("mixtral", experts=4, seq=8, intermediate_size=256)
    assert share_of_flops(assert_parity(model, spec, example), model, example) < 0.52


def test_experts_gradients_are_added_to_their_totals_as_they_are_computed():
    run = check("mixtral", "mesh dp=2\ninput ** (dp, ...)\nmicrobatches 2")
    names = [op_name(node) for node in body(run.partition.program(0).graph)]
    assert (names.count("outer_into"), names.count("grouped_outer")) == (2, 0)


def test_gathering_sends_a_row_for_each_token_and_not_for_each_route():
    run = check("qwen3_moe", EP + METHODS[0], k=3)
    tokens_bytes = 2 * 7 * 24 * 4
    sent = [(it.phase, it.kind, it.sent_bytes) for it in run.plan.collectives() if not it.params]
    assert [it for it in sent if it[2] >= tokens_bytes] == [
        (phase, kind, tokens_bytes)
        for phase in ("forward", "backward")
        for kind in ("all_gather", "reduce_scatter")
    ]


def test_the_all_to_all_sends_counts_once_and_each_route_out_and_back():
    run = check("qwen3_moe", EP + METHODS[1], experts=4)
    half_of_the_routes = 2 * 7 * 24 * 4
    sent = [(it.phase, it.sent_bytes) for it in run.plan.collectives() if it.kind == "all_to_all"]
    assert sent == [
        ("forward", 2 * 4),
        *((at, half_of_the_routes) for at in ["forward"] * 2 + ["backward"] * 2),
    ]
    assert set(activations_sent(run)) == {"all_to_all", "all_reduce"}


@pytest.mark.parametrize(
    ("ranks", "sizes", "kind"),
    [(2, {}, "all_gather"), (4, {}, "all_to_all"), (2, {"intermediate_size": 4096}, "all_to_all")],
    ids=["small", "more ranks than routes", "wide experts"],
)
def test_the_method_is_chosen_by_cost(ranks, sizes, kind):
    model, example, _ = moe("mixtral", num_hidden_layers=1, **sizes)
    partition = compile_call(model, EP.replace("ep=2", f"ep={ranks}"), example)[1]
    assert {it.kind for it in Plan(partition).collectives()} & {"all_gather", "all_to_all"} == {kind}


@pytest.mark.parametrize("method", METHODS)
def test_a_rank_with_no_tokens_and_one_with_no_experts(method):
    run = check("gpt_oss", f"mesh ep=4\ninput ** (ep, ...){EXPERTS}{method}", batch=3, experts=5)
    assert not axes_that_experts_cross(run)


@pytest.mark.parametrize("method", METHODS)
def test_all_tokens_on_one_expert(method):
    check("mixtral", EP + method, skewed=True)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("spec", "options"),
    [
        (f"mesh ep=2{EXPERTS}", {}),
        (EP, {"mode": "evaluate"}),
        (EP, {"rows": dict.fromkeys(["input_ids", "labels"], (1, 3))}),
        (EP + "microbatches 2\n", {"batch": 5}),
        (EP + "recompute model.layers.*\nfsdp ep\n", {}),
        (f"mesh ep=2\ninput ** (_, ep){EXPERTS}", {}),
        ("mesh a=2 ep=2\ninput ** (a, ep)\nparam **.experts.* ((a, ep), ...)\n", {"experts": 7}),
        (tensor_parallel("mixtral") + "output model.layers.* (ep, tp, _)\n", {}),
        (
            f"mesh pp=2 ep=2\ninput ** (ep, ...)\npipeline pp schedule=zero_bubble\nmicrobatches 2{EXPERTS}",
            {"num_hidden_layers": 2},
        ),
        (f"mesh pp=2 ep=2\ninput ** (ep, ...)\npipeline pp split=**.experts.act_fn{EXPERTS}", {}),
    ],
    ids=[
        "whole_batch",
        "evaluate",
        "own_rows",
        "uneven_microbatches",
        "recompute",
        "cp",
        "two_axes",
        "sequence",
        "pp",
        "cut_inside",
    ],
)
def test_experts_stay_in_place_beside_other_statements(spec, options, method):
    assert "ep" not in axes_that_experts_cross(check("mixtral", spec + method, **options))


@pytest.mark.parametrize("spec", ["mesh dp=2\ninput ** (dp, ...)", EP])
def test_the_balance_loss_is_the_whole_batchs(spec):
    check("mixtral", spec, output_router_logits=True, router_aux_loss_coef=1.0)


def test_grouped_matmuls_and_what_travels_are_in_the_compute_dtype():
    model, example, _ = moe("gpt_oss", num_hidden_layers=1, experts=4)
    run = assert_parity(model, EP + METHODS[1] + "precision compute=bf16", example, tolerance=5e-2)
    graph = run.partition.graph_after("route", 0)
    products = [node for node in body(graph) if op_name(node) in ("grouped_mm", "grouped_outer")]
    assert [tensor_type(node).dtype for node in products] == [torch.bfloat16] * 6
    assert max(it.sent_bytes for it in run.plan.collectives() if not it.params) == 2 * 7 * 24 * 2


def test_a_checkpointed_block_follows_the_compute_dtype_when_it_runs_again():
    model, example, _ = moe("mixtral", num_hidden_layers=1, use_cache=False)
    model.gradient_checkpointing_enable()
    assert not axes_that_experts_cross(
        assert_parity(model, EP + "precision compute=bf16", example, tolerance=5e-2)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_plan_counts_the_experts_flops_in_any_dtype(dtype):
    def flops(width):
        model, example, _ = moe("mixtral", num_hidden_layers=1, intermediate_size=width)
        return Plan(compile_call(model.to(dtype), "mesh dp=1", example)[1]).flops()

    routes, matrices, passes = 4 * 7 * 2, 3, 3
    assert flops(48) - flops(40) == 2 * routes * 24 * 8 * matrices * passes


@pytest.mark.slow
def test_qwen3_30b_a3b_fits_on_8_gpus():
    # The other sizes are the class's defaults.
    config = transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128, use_cache=False)
    with torch.device("meta"):
        model, tokens = transformers.Qwen3MoeForCausalLM(config), torch.zeros(8, 4096, dtype=torch.long)
    spec = Path(families.__file__).parent / "large" / "qwen3_30b_a3b.shard"
    plan = shardfx.plan(model, spec, example={"input_ids": tokens, "labels": tokens.clone()}, world_size=8)
    assert plan.fits(shardfx.Hardware.named("h100"))
