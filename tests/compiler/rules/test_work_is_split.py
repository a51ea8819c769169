"""Awkward shapes and layouts divide the work, and move only what they must."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional

from shardfx.plans import Plan
from tests.support.families import TENSOR_PARALLEL, build
from tests.support.simulated import assert_parity, compile_call

LLAMA = TENSOR_PARALLEL["llama"]
LLAMA_VOCABULARY = "\nparam **.{embed_tokens,lm_head}.weight (tp, _)"
GPT2 = TENSOR_PARALLEL["gpt2"] + "\nparam **.wte.weight (tp, _)"


def check(family, spec, **config):
    """The busiest rank's share of the FLOPs, and the collectives that carry no parameter or gradient."""
    model, example, loss = build(family, **config)
    run = assert_parity(model.double(), spec, example, loss, strict=True)
    alone = Plan(compile_call(model, "mesh dp=1", example, loss)[1]).flops()
    share = max(map(run.plan.flops, range(run.partition.mesh.world_size))) / alone
    return share, [it for it in run.plan.collectives() if not it.params]


def kinds(collectives):
    return Counter(it.kind for it in collectives)


def test_fused_qkv_is_split_by_head_and_never_gathered():
    share, sent = check("gpt2", f"mesh tp=2\n{GPT2}", n_head=4, n_layer=1)
    assert share <= 0.55
    assert set(kinds(sent)) == {"all_reduce"}


def test_fused_gate_and_up_projection_is_never_gathered():
    _, sent = check("phi3", f"mesh tp=2\n{TENSOR_PARALLEL['phi3']}", num_hidden_layers=1)
    assert kinds(sent) == {"all_reduce": 4}


def test_fused_qkv_with_fewer_key_heads_is_never_gathered():
    spec = f"mesh tp=2\n{TENSOR_PARALLEL['phi3']}"
    _, sent = check("phi3", spec, num_hidden_layers=1, num_key_value_heads=2)
    assert "all_gather" not in kinds(sent)


@pytest.mark.parametrize(("shared", "most"), [(9, 0.56), (3, 0.6)])
def test_nine_heads_on_two_ranks_need_only_the_usual_all_reduces(shared, most):
    sizes = {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": shared}
    share, sent = check("llama", f"mesh tp=2\n{LLAMA}{LLAMA_VOCABULARY}", num_hidden_layers=1, **sizes)
    assert share < most
    assert kinds(it for it in sent if "layers" in str(it.cause)) == {"all_reduce": 4}


@pytest.mark.parametrize(("shared", "ranks"), [(1, 2), (2, 4)])
def test_fewer_key_heads_than_ranks_still_split_the_queries(shared, ranks):
    sizes = {"hidden_size": 32, "num_attention_heads": 4 * shared, "num_key_value_heads": shared}
    share, _ = check("llama", f"mesh tp={ranks}\n{LLAMA}{LLAMA_VOCABULARY}", num_hidden_layers=1, **sizes)
    assert share < 1.15 / ranks


def test_vocabulary_parallel_loss_sends_a_few_numbers_for_each_token():
    _, sent = check("llama", f"mesh tp=2{LLAMA_VOCABULARY}", batch=5, seq=7, num_hidden_layers=1)
    assert set(kinds(sent)) == {"all_reduce"}
    tokens, hidden_bytes = 5 * 7, 24 * 8
    # The embedding's result and the head's input gradient, then the softmax's maximum and sums.
    assert sum(it.sent_bytes for it in sent) <= tokens * (2 * hidden_bytes + 4 * 8)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_sequence_parallel_scatters_and_gathers_in_place_of_all_reduces(family):
    layers = {"llama": "model.layers.*", "gpt2": "transformer.h.*"}[family]
    _, sent = check(family, f"mesh tp=2\n{TENSOR_PARALLEL[family]}\noutput {layers} (_, tp, _)")
    assert kinds(it for it in sent if it.sent_bytes > 16) == {"all_gather": 8, "reduce_scatter": 8}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_context_parallel_gathers_only_keys_and_values(family):
    share, sent = check(family, "mesh dp=2 cp=3\ninput ** (dp, cp, ...)", batch=4, seq=11)
    assert share < 0.19
    assert {it.kind for it in sent if "self_attn" in str(it.cause)} == {"all_gather", "reduce_scatter"}
    assert [it.kind for it in sent if "self_attn" not in str(it.cause)] == ["all_reduce"]


@pytest.mark.parametrize("batch", [1, 3])
def test_ranks_with_no_rows_change_nothing(batch):
    check("llama", f"mesh dp=4 tp=2\ninput ** (dp, ...)\nfsdp dp\n{LLAMA}", batch=batch, num_hidden_layers=1)


def signs(*shape):
    """Values whose products and sums are exact even in bfloat16."""
    return torch.randint(-1, 2, shape).bfloat16()


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(signs(3, 24, 8)), nn.Parameter(signs(3, 8, 24))

    def forward(self, x, ends):
        hidden = functional.grouped_mm(x, self.up.mT, offs=ends).relu()
        return functional.grouped_mm(hidden, self.down.mT, offs=ends).float().square().sum()


def test_experts_split_along_their_hidden_dim():
    torch.manual_seed(0)
    example = {"x": signs(7, 8), "ends": torch.tensor([2, 3, 7], dtype=torch.int32)}
    spec = "mesh tp=2\nparam up (_, tp, _)\nparam down (_, _, tp)"
    run = assert_parity(Experts(), spec, example, strict=True)
    assert [it.kind for it in run.plan.collectives() if not it.params] == ["all_reduce"]
