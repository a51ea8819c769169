"""What is computed while activations travel, and which gathers are not repeated."""

from collections import Counter

import pytest
import torch

import shardfx
from benchmarks.planning import llama_3_8b
from shardfx.compiler.cost.memory import memory
from shardfx.passes import driver
from tests.support.models import build
from tests.support.simulated import assert_parity
from tests.support.specs import DP, TP

BATCH, SEQ, WIDTH, HIDDEN = 4, 7, 10, 18


@pytest.mark.parametrize(("line", "pieces"), [("", 1), ("microbatches 2", 2)])
def test_a_block_s_weight_gradients_are_computed_during_its_all_reduce(line, pieces):
    model, example, _ = build("mlp", batch=BATCH)
    plan = assert_parity(model, f"mesh tp=2\n{TP['mlp']}{line}", example).plan
    reductions = [it for it in plan.collectives() if it.phase == "backward" and not it.params]
    product = 2 * (BATCH * SEQ // pieces) * WIDTH * (HIDDEN // 2)
    assert [it.overlap_flops for it in reductions] == [2 * product] * (2 * pieces)


def test_overlap_costs_next_to_no_memory(monkeypatch):
    def peak():
        model, example, _ = build("llama", batch=8, seq=32)
        plan = shardfx.plan(model, f"mesh tp=2\n{TP['llama']}", example=example, device="cpu")
        return memory(plan._partition.program(0), pairwise=False).peak_bytes

    moved = peak()
    monkeypatch.setattr(driver, "overlap", lambda graph: None)
    assert moved <= 1.05 * peak()


@pytest.mark.parametrize(("line", "pieces"), [("", 1), ("microbatches 2", 2), ("precision compute=bf16", 1)])
def test_only_the_weight_between_forward_and_backward_is_gathered_once_for_both(line, pieces):
    model, example, _ = build("mlp", batch=BATCH, width=32, hidden=40)
    tolerance = 0.05 if "bf16" in line else 1e-4
    plan = assert_parity(model, f"mesh dp=2\n{DP}fsdp dp\n{line}", example, tolerance=tolerance).plan
    gathers = Counter(name for it in plan.collectives() if it.kind == "all_gather" for name in it.params)
    assert gathers["head.weight"] == pieces
    assert {count for name, count in gathers.items() if name.endswith(("up.weight", "down.weight"))} == {
        2 * pieces
    }


def test_the_head_s_and_the_last_layer_s_backward_hide_each_other_s_collectives():
    with torch.device("meta"):
        model, tokens = llama_3_8b(1), torch.zeros(2, 64, dtype=torch.long)
    plan = shardfx.plan(model, f"mesh dp=2\n{DP}fsdp dp", example={"input_ids": tokens, "labels": tokens})
    head, norm, *_ = (it for it in plan.collectives() if it.kind == "reduce_scatter")
    assert (head.params, norm.params) == (("lm_head.weight",), ("model.norm.weight",))
    assert head.overlap_flops >= norm.overlap_flops > 0
    gathers = [it for it in plan.collectives() if it.kind == "all_gather" and it.phase == "backward"]
    assert gathers[-1].params[0].startswith("model.layers.0.")
    assert gathers[-1].overlap_flops >= 2 * 2 * 64 * model.lm_head.weight.numel()
