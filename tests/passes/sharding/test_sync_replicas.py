"""Ranks that repeat the same compute but round differently."""

import functools
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import shardfx
from shardfx.compiler.ir.accumulators import COMBINE
from tests.support import parity, ranks
from tests.support.models import build
from tests.support.rounding import Perturbed, rounding_like_gpus
from tests.support.specs import TP


def mean_square(model, x):
    return model(x).square().mean()


def convolutional():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 6))
    return model, {"x": torch.randn(4, 3, 4, 4)}, mean_square


def train_unequally(make, spec, transport, folder):
    model, example, loss = make()
    with rounding_like_gpus():
        sharded = parity.compile_over(transport, model, spec, loss=loss, example=example)
        optimizer = parity.ADAMW(sharded.parameters())
        for _ in range(2):
            sharded.forward_backward(**example)
            optimizer.step()
            optimizer.zero_grad()
    shardfx.save(folder, sharded, optimizer)  # which compares the replicas bit for bit
    return sharded.full_state_dict()


MLP, HEAD = functools.partial(build, "mlp"), "param 3.weight (tp, _)"


@pytest.mark.parametrize(
    ("make", "spec", "size", "transport"),
    [
        (MLP, f"mesh tp=2\n{TP['mlp']}", 2, ""),
        (MLP, f"mesh dp=2 tp=2\ninput ** (dp, ...)\nfsdp dp\nmicrobatches 2\n{TP['mlp']}", 4, "native"),
        (MLP, f"mesh pp=2 tp=2\npipeline pp schedule=zero_bubble\nmicrobatches 2\n{TP['mlp']}", 4, ""),
        (convolutional, f"mesh tp=2\n{HEAD}", 2, "native"),
        (convolutional, f"mesh dp=2 tp=2\ninput x (dp, ...)\n{HEAD}", 4, ""),
    ],
)
def test_replicas_of_weights_and_buffers_stay_equal_to_the_bit(make, spec, size, transport, tmp_path):
    first, *others = ranks.run(size, train_unequally, make, spec, transport, tmp_path / "saved")
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)
    parity.assert_close(first, parity.train_alone(make)[-1]["state"])


def synchronized(make, spec, device):
    model, example, loss = make()
    plan = shardfx.plan(model, spec, example=example, loss=loss, device=device)
    starts = (it.exchange.collective for it in plan._program(0).code if hasattr(it, "exchange"))
    return {(it.axes, name) for it in starts if it.reduction == "first" for name in it.params or ["a buffer"]}


def test_a_plan_lists_only_what_no_other_collective_makes_equal():
    assert synchronized(convolutional, "mesh dp=2\ninput x (dp, ...)", "cuda") == set()
    spec = f"mesh dp=2 tp=2\ninput x (dp, ...)\n{HEAD}"
    assert synchronized(convolutional, spec, "cpu") == {(("tp",), "a buffer")}
    on_gpus = synchronized(convolutional, spec, "cuda")
    assert {(("tp",), "0.weight"), (("tp",), "a buffer")} <= on_gpus
    assert all(axes == ("tp",) and name != "3.weight" for axes, name in on_gpus)


def flip_a_choice(chosen, scores, *rest):
    """The first token goes to its third expert in place of its second, as after a near tie."""
    chosen[1][0, 1] = scores[0].argsort(descending=True)[2]


def gradients_with_a_flipped_route(spec):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4, "vocab_size": 20}
    config = transformers.GptOssConfig(**sizes, num_experts_per_tok=2, use_cache=False, initializer_range=0.3)
    sharded, ids = shardfx.compile(transformers.GptOssForCausalLM(config), spec), torch.randint(20, (2, 8))
    gradients = []
    for ops in ((), (torch.ops.aten.topk,)):
        with Perturbed(ops, flip_a_choice):
            sharded.forward_backward(input_ids=ids, labels=ids)
        gradients.append(sharded.full_grads())
        sharded.zero_grad()
    return gradients


@pytest.mark.parametrize(
    "layouts",
    [
        {"gate_up_proj": "(_, _, tp)", "gate_up_proj_bias": "(_, tp)", "down_proj": "(_, tp, _)"},
        {"*": "(tp, ...)"},
    ],
)
@pytest.mark.slow
def test_all_ranks_follow_the_first_ranks_routes(layouts):
    spec = "mesh tp=2\n" + "".join(f"param **.experts.{name} {layout}\n" for name, layout in layouts.items())
    for undisturbed, flipped in ranks.run(2, gradients_with_a_flipped_route, spec):
        torch.testing.assert_close(flipped, undisturbed, rtol=0, atol=0)


def extremes(model, x):
    y = model(x)
    return y.sum(), [y.amax(0), y.amin(0), y.max(), y.bfloat16().amin(0), y.double().amax(0)]


def extremes_as_on_nccl(x, spec):
    with mock.patch.dict(COMBINE, max=torch.fmax, min=torch.fmin):
        return shardfx.compile(nn.PReLU(init=1.0), spec, loss=extremes).evaluate(x)[1]


@pytest.mark.parametrize("more", ["", "microbatches 2"])
def test_maxima_and_minima_keep_nan_though_nccl_drops_it(more):
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    x[3, 0], x[0, 1], x[2, 2], x[1, 3], x[:, 4] = torch.nan, torch.nan, torch.inf, -torch.inf, -x[:, 4].abs()
    for found in ranks.run(2, extremes_as_on_nccl, x, f"mesh dp=2\ninput x (dp, _)\n{more}"):
        torch.testing.assert_close(found, extremes(nn.Identity(), x)[1], rtol=0, atol=0, equal_nan=True)
