import itertools
import re

import pytest

import shardfx
from shardfx.passes.communication.bucket import plan_buckets, plan_layer_buckets
from tests.support.models import build
from tests.support.specs import DP

LAYERS = [f"{side}.layers.{index}" for side in ("encoder", "decoder") for index in range(6)]


def test_a_bucket_ends_before_it_would_pass_the_limit():
    assert plan_buckets([40, 50, 30], limit_bytes=100) == [[0, 1], [2]]
    assert plan_buckets([10, 500, 10], limit_bytes=100) == [[0], [1], [2]]
    assert plan_buckets([0, 0], limit_bytes=0) == [[0], [1]]


def test_a_block_that_fits_a_bucket_is_never_cut():
    sizes, blocks = [20, 20] * 3, "aabbcc"
    assert plan_layer_buckets(sizes, blocks, 100, shared_bytes=100) == [[0, 1, 2, 3], [4, 5]]
    assert plan_layer_buckets(sizes, blocks, 100, shared_bytes=0) == [[0, 1], [2, 3], [4, 5]]


def mlp_reductions(line):
    model, example, _ = build("mlp", batch=4, depth=4)
    plan = shardfx.plan(model, f"mesh dp=2\n{DP}{line}", example=example, device="cpu")
    return dict(model.named_parameters()), [it for it in plan.collectives() if it.params]


def test_buckets_follow_the_order_in_which_gradients_are_ready():
    parameters, alone = mlp_reductions("bucket off")
    _, merged = mlp_reductions("bucket 4KiB")
    assert len(alone) == len(parameters) > 3 * len(merged)
    assert [name for it in merged for name in it.params] == [it.params[0] for it in alone]
    assert (merged[0].params[0].split(".")[0], merged[-1].params[-1]) == ("head", "embed.weight")
    assert all(sum(parameters[name].nbytes for name in it.params) <= 4096 for it in merged)


def test_reductions_overlap_the_rest_of_backward():
    overlaps = [it.overlap_flops for it in mlp_reductions("")[1]]
    assert overlaps == sorted(overlaps, reverse=True)
    assert overlaps[1] > 0


@pytest.fixture(scope="module")
def plans():
    model, example, loss = build("transformer", batch=4, num_encoder_layers=6, num_decoder_layers=6)
    lines = {
        "pre": "",
        "post": "prefetch at=post",
        "off": "prefetch forward=0 backward=0",
        "far": "prefetch forward=2 backward=2",
    }
    return {
        name: shardfx.plan(model, f"mesh dp=2\n{DP}fsdp dp\n{line}", example=example, loss=loss, device="cpu")
        for name, line in lines.items()
    }


def by_layer(plan, phase):
    """(kind, layer, collective) for the collectives that carry a layer's parameters."""
    found = ((it, re.match(r"\w+\.layers\.\d", it.params[0])) for it in plan.collectives() if it.params)
    return [(it.kind, layer[0], it) for it, layer in found if layer and it.phase == phase]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pre", "post", "off", "far"])
def test_gathers_follow_the_layers_up_in_forward_and_down_in_backward(plans, name):
    for phase, layers in ("forward", LAYERS), ("backward", LAYERS[::-1]):
        assert [layer for kind, layer, _ in by_layer(plans[name], phase) if kind == "all_gather"] == layers


def test_each_gather_starts_ahead_of_its_use_by_as_many_buckets_as_asked(plans):
    def overlaps(name):
        steps = by_layer(plans[name], "forward")[1:] + by_layer(plans[name], "backward")
        return [it.overlap_flops for kind, _, it in steps if kind == "all_gather"]

    assert not any(overlaps("off"))
    assert all(overlaps("pre"))
    assert sum(overlaps("far")) > 1.8 * sum(overlaps("pre"))
    assert plans["off"].peak_bytes() < plans["pre"].peak_bytes() < plans["far"].peak_bytes()


@pytest.mark.parametrize(
    ("name", "order"), [("off", "G3 R3 G2 R2"), ("post", "G3 G2 R3 R2"), ("pre", "G3 G2 R3 R2")]
)
def test_backward_gathers_and_reductions_interleave_as_asked(plans, name, order):
    steps = [
        ("G" if kind == "all_gather" else "R") + layer[-1]
        for kind, layer, _ in by_layer(plans[name], "backward")
        if layer.startswith("decoder")
    ]
    assert " ".join(step for step in steps if step[1] in "23") == order
    assert (steps.index("G1") < steps.index("R3")) == (name == "pre")


def test_the_head_and_the_final_norm_are_gathered_once_and_a_layer_s_norm_twice():
    model, example, loss = build("llama", num_hidden_layers=2, vocab_size=512, tie_word_embeddings=False)
    plan = shardfx.plan(model, f"mesh dp=2\n{DP}fsdp dp", example=example, loss=loss, device="cpu")
    gathered = [name for it in plan.collectives() if it.kind == "all_gather" for name in it.params]
    names = "lm_head.weight", "model.norm.weight", "model.layers.1.post_attention_layernorm.weight"
    assert list(map(gathered.count, names)) == [1, 1, 2]


def test_pre_post_and_off_each_give_their_own_order(plans):
    orders = [[(it.kind, it.params) for it in plans[name].collectives()] for name in ("pre", "post", "off")]
    assert all(a != b and sorted(a) == sorted(b) for a, b in itertools.combinations(orders, 2))
