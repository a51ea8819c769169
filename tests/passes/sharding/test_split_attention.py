"""Attention over a split sequence: each method gives one process's numbers, and shares out the work."""

from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import shardfx
from examples import families
from shardfx.compiler.ir.graph import argument, body, shape
from shardfx.compiler.ops.attention import ATTENTION
from tests.support import parity, simulated
from tests.support.models import build
from tests.support.varying import Varying

METHODS = ["gather", "ring", "all_to_all"]


def split(count, method=None, more=""):
    return f"mesh cp={count}{more}\ninput ** (_, cp, ...)" + (
        f"\nattention method={method}" if method else ""
    )


class Attend(nn.Module):
    def __init__(self, make_mask, shared=2):
        super().__init__()
        self.make_mask, self.shared = make_mask, shared
        self.query, self.key, self.value = (nn.Linear(6, 4 * heads) for heads in (4, shared, shared))

    def forward(self, x, ids):
        heads = [it(x).unflatten(2, (-1, 4)).transpose(1, 2) for it in (self.query, self.key, self.value)]
        positions = torch.arange(x.shape[1])
        mask = self.make_mask(positions[:, None], positions, ids[:, None, :, None], ids[:, None, None])
        out = functional.scaled_dot_product_attention(*heads, mask, enable_gqa=True)
        return (out.transpose(1, 2).flatten(2)[..., 3:9] * x).sin().mean()


MASKS = {
    "none": lambda q, k, a, b: None,
    "causal": lambda q, k, a, b: q >= k,
    "window": lambda q, k, a, b: (q >= k) & (q - k < 4),
    "both ways": lambda q, k, a, b: (q - k).abs() < 3,
    "left padding": lambda q, k, a, b: (q >= k) & (b > 0),
    "documents": lambda q, k, a, b: (q >= k) & (a == b),
    "bias": lambda q, k, a, b: (k - q).abs() * -0.3,
}


def case(mask, seq, batch=2, **options):
    torch.manual_seed(0)
    ids = torch.randint(3, (batch, seq)).sort().values
    return Attend(MASKS[mask], **options), {"x": torch.randn(batch, seq, 6), "ids": ids}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_one_processs_numbers(method, mask):
    for count, seq in ((3, 18), (4, 14)):
        model, example = case(mask, seq)
        simulated.assert_parity(model, split(count, method), example)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_composes_with_the_other_statements(method):
    model, example, _ = build(
        "llama", batch=4, seq=8, num_attention_heads=12, num_key_value_heads=4, use_cache=False
    )
    lines = """
        param **.{q,k,v}_proj.weight (tp, _)
        param **.o_proj.weight (_, tp)
        fsdp cp
        recompute model.layers.0
        microbatches 2
        pipeline pp
    """
    simulated.assert_parity(model, split(2, method, " tp=2 pp=2") + lines, example)


@pytest.mark.parametrize("mask", ["window", "documents"])
@pytest.mark.parametrize("method", METHODS)
def test_one_program_serves_other_lengths(method, mask):
    varying = Varying(case(mask, 20)[0], split(2, method)).seen(case(mask, 20)[1])
    for seq in (23, 32, 17):
        varying.check(case(mask, seq)[1])
    assert len(varying.steps) == 1


def visible_pairs(program):
    """Of queries and keys, in all heads, that this rank's forward attends to."""
    total = 0
    for node in (it for it in body(program.graph) if it.target is ATTENTION):
        (_, heads, queries, _), keys = shape(argument(node, "query")), shape(argument(node, "key"))[2]
        ahead = argument(node, "ahead")
        total += heads * int((torch.arange(queries) + ahead + 1).clamp(0, keys).sum())
    return total


@pytest.mark.parametrize("method", METHODS)
def test_causal_work_is_balanced_and_never_done_twice(method):
    seq = 8192
    model, example = case("causal", seq, batch=1, shared=4)
    partition = simulated.compile_call(model, split(4, method), example)[1]
    pairs = [visible_pairs(partition.program(rank)) for rank in range(4)]
    assert sum(pairs) == 4 * seq * (seq + 1) // 2
    assert max(pairs) < 1.01 * min(pairs)


def test_balanced_runs_give_one_processs_numbers():
    model, example = case("left padding", 4099, batch=1)
    run = simulated.assert_parity(model, split(2, "gather"), example)
    (attention,) = (it for it in body(run.programs[0].graph) if it.target is ATTENTION)
    assert shape(argument(attention, "query"))[2] == pytest.approx(4099 / 2**0.5, rel=0.01)


def activations(plan, rank=0):
    return [it for it in plan.collectives(rank) if not it.params and it.kind != "all_reduce"]


@pytest.mark.parametrize("precision", ["", "precision compute=bf16"])
def test_keys_and_values_travel_before_they_are_repeated(precision):
    model, example, _ = build("llama", batch=1, seq=16, num_hidden_layers=1, use_cache=False)
    plan = shardfx.plan(model, f"{split(2, 'gather')}\n{precision}", example=example)
    shard_bytes = 2 * 8 * 4 * (2 if precision else 4)  # two heads, eight positions and a width of four
    sent = Counter()
    for it in activations(plan):
        sent[it.kind] += it.sent_bytes
    assert sent == {"all_gather": 2 * shard_bytes, "reduce_scatter": 2 * shard_bytes}


def test_a_ring_passes_a_window_only_as_far_as_it_reaches():
    def sent(mask):
        model, example = case(mask, 30, batch=1)
        return sum(
            it.sent_bytes for it in activations(shardfx.plan(model, split(6, "ring"), example=example))
        )

    block_bytes = 2 * 2 * 5 * 4 * 4
    # Forward sends each block on, and backward does so again and then sends its gradient after it and home.
    assert (sent("window"), sent("none")) == (4 * block_bytes, 16 * block_bytes)


@pytest.mark.parametrize(
    ("seq", "shared", "kinds"),
    [(16, 2, {"all_gather", "reduce_scatter"}), (16384, 2, {"all_to_all"})],
)
def test_without_a_method_the_cheapest_is_chosen(seq, shared, kinds):
    model, example = case("causal", seq, batch=1, shared=shared)
    assert {
        it.kind for it in activations(shardfx.plan(model, split(2), example=example, device="cpu"))
    } == kinds


@pytest.mark.parametrize(
    ("ranks_per_host", "kinds"), [(4, {"all_gather", "reduce_scatter"}), (1, {"all_to_all"})]
)
def test_a_sequence_split_across_hosts_pays_the_networks_price(ranks_per_host, kinds):
    model, example = case("causal", 16, batch=1, shared=4)
    hardware = shardfx.Hardware(ranks_per_host=ranks_per_host, network_gb_per_s=1e-4)
    plan = shardfx.plan(model, split(4), example=example, device="cpu", hardware=hardware)
    assert {collective.kind for collective in activations(plan)} == kinds


@pytest.mark.slow
def test_llama_3_8b_fits_at_128k_tokens():
    # The other sizes are the class's defaults.
    config = transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
    with torch.device("meta"):
        model, tokens = transformers.LlamaForCausalLM(config), torch.zeros(1, 2**17, dtype=torch.long)
    spec = Path(families.__file__).parent / "large" / "llama3_8b_128k.shard"
    assert "Fits" in str(shardfx.plan(model, spec, example={"input_ids": tokens, "labels": tokens.clone()}))


def padded_case():
    return *case("left padding", 12), None


@pytest.mark.parametrize("transport", ["", "native"])
def test_a_ring_trains_on_real_ranks(transport):
    parity.check(padded_case, split(2, "ring"), 2, transport=transport)


class Shifted(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.embed, self.head = function, nn.Embedding(50, 6), nn.Linear(6, 50)

    def forward(self, ids):
        return self.function(self.head(self.embed(ids)), ids)


# Each with the rows of logits that a rank may send.
SHIFTS = {
    "labels": (lambda y, ids: functional.cross_entropy(y[:, :-1].flatten(0, 1), ids[:, 1:].flatten()), 0),
    "difference": (lambda y, ids: (y[:, 1:] - y[:, :-1]).square().mean(), 3),
    "pad": (lambda y, ids: (functional.pad(y, (0, 0, 1, -1), value=2.0) * y).sin().mean(), 3),
}


@pytest.mark.parametrize("name", SHIFTS)
def test_a_shift_by_one_position_sends_a_row_at_most(name):
    function, rows = SHIFTS[name]
    torch.manual_seed(0)
    model, example = Shifted(function), {"ids": torch.randint(50, (2, 31))}
    plan = simulated.assert_parity(model, split(3), example).plan
    assert all(sum(it.sent_bytes for it in activations(plan, rank)) <= rows * 2 * 50 * 4 for rank in range(3))
    assert plan.flops() < 0.4 * shardfx.plan(model, "mesh cp=1", example=example).flops()
