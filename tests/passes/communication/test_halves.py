"""Two halves of the work hide each other's collectives, and change no number."""

import copy
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch import nn

import shardfx
from benchmarks.planning import llama_3_8b
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.ir.graph import body, info, op_name
from shardfx.passes.request import Backend
from shardfx.plans import Plan
from tests.support import parity, ranks
from tests.support.experts import EP, METHODS, moe, tensor_parallel
from tests.support.models import build, text
from tests.support.simulated import assert_parity, compile_call
from tests.support.specs import DP, TP
from tests.support.varying import Varying

ON, OFF = "overlap on\n", "overlap off\n"
TENSOR = f"mesh tp=2\n{TP['llama']}"
SEQUENCE = f"mesh dp=2 tp=2\n{DP}{TP['llama']}output model.layers.* (dp, tp, _)\nfsdp dp\n"
RECOMPUTE = "recompute model.layers.*\n"
CONTEXT = "mesh cp=2\ninput ** (_, cp)\nattention method="
MLP = f"mesh tp=2\n{TP['mlp']}"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def bare_fraction(plan):
    """Of the activations' bytes, those that travel with no matmul beside them."""
    sent = [it for it in plan.collectives() if not it.params]
    return sum(it.sent_bytes for it in sent if not it.overlap_flops) / sum(it.sent_bytes for it in sent)


def is_halved(plan):
    return any(info(node).half for node in body(plan._program(0).graph))


def check(model, spec, example, most_bare):
    """The same numbers, arithmetic and gathers as without halves, and more of the bytes hidden."""
    halved = assert_parity(model, spec + ON, example).plan
    whole = Plan(compile_call(model, spec + OFF, example)[1])
    assert bare_fraction(halved) <= most_bare < bare_fraction(whole)
    assert halved.flops() == pytest.approx(whole.flops(), rel=0.02)
    moved = [Counter(name for it in plan.collectives() for name in it.params) for plan in (halved, whole)]
    assert moved[0] == moved[1]


@pytest.mark.parametrize(
    ("spec", "batch", "most_bare"),
    [
        (TENSOR, 1, 0.3),
        (SEQUENCE + RECOMPUTE, 4, 0.5),
        slow(SEQUENCE + RECOMPUTE, 2, 0.6),
        slow(CONTEXT + "all_to_all\n", 3, 0.3),
    ],
)
def test_a_half_computes_while_the_other_communicates(spec, batch, most_bare):
    model, example, _ = build("llama", batch=batch, seq=12, dropout=0.1, num_hidden_layers=1)
    check(model, spec, example, most_bare)


@pytest.mark.parametrize(
    ("family", "spec", "batch"),
    [
        ("qwen3_moe", EP + METHODS[1] + RECOMPUTE, 2),
        slow("gpt_oss", tensor_parallel("gpt_oss") + METHODS[0], 4),
    ],
)
def test_each_half_routes_its_own_tokens(family, spec, batch):
    model, example, _ = moe(family, batch=batch, seq=8, num_hidden_layers=1)
    check(model, spec, example, 0.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        f"mesh cp=2 tp=2\ninput ** (_, cp)\n{TP['llama']}attention method=ring\n",
        f"mesh pp=2 tp=2\n{TP['llama']}pipeline pp schedule=zbv\nmicrobatches 3\n",
    ],
)
def test_halves_keep_rings_and_pipelines(spec):
    model, example, _ = build("llama", batch=6, seq=8, num_hidden_layers=1 + ("pp" in spec))
    assert is_halved(assert_parity(model, spec + ON, example).plan)


def test_the_halves_of_one_row_meet_in_an_attention_that_still_shares_its_keys():
    model, example, _ = build("llama", batch=1, seq=12, num_hidden_layers=1, num_key_value_heads=2)
    graph = compile_call(model, TENSOR + ON, example)[1].program(0).graph
    (attention,) = (node for node in body(graph) if op_name(node) == "attention")
    assert [info(it).type.shape for it in attention.args[:2]] == [(1, 3, 12, 4), (1, 1, 12, 4)]


def test_the_halves_take_turns_even_if_the_link_is_taken_to_be_fast():
    model, example, _ = build("mlp", depth=3)
    hardware = replace(Hardware(), latency_us=0, link_gb_per_s=1e9)
    graph = shardfx.plan(model, MLP + ON, example=example, hardware=hardware)._program(0).graph
    halves = [info(node).half for node in body(graph) if info(node).exchange]
    assert [half for half in halves if half is not None] in ([0, 1] * 6, [1, 0] * 6)


def test_a_norm_over_the_batch_sees_both_halves():
    torch.manual_seed(0)
    layers = [nn.Linear(6, 8), nn.Linear(8, 6), nn.BatchNorm1d(6), nn.Dropout(0.3)]
    model = nn.Sequential(*layers, nn.Linear(6, 8), nn.Linear(8, 6), nn.Linear(6, 3))
    spec = "mesh tp=2\nparam {0,4}.weight (tp, _)\nparam {1,5}.weight (_, tp)\n" + ON
    run = assert_parity(model, spec, {"x": torch.randn(7, 6)}, lambda model, x: model(x).square().mean())
    assert is_halved(run.plan)


def test_one_halved_program_serves_other_lengths():
    model, example, _ = build("mlp", batch=1, seq=6, dropout=0.1)
    varying = Varying(model, MLP + ON).seen(example)
    runs = [varying.check(text(1, seq)) for seq in (9, 14, 5)]
    assert len(varying.steps) == 1 and is_halved(runs[-1].plan)


@pytest.mark.slow
def test_inductor_runs_the_halves():
    model, example, _ = build("mlp", batch=2, depth=1, dropout=0.1)
    assert is_halved(assert_parity(model, MLP + ON, example, backend=Backend(fused=True)).plan)


def test_the_compiler_cuts_only_where_the_link_is_slow_enough():
    model, example, _ = build("mlp", batch=8, seq=64, width=64, hidden=256)
    usual = Hardware.named("cpu")
    slower = replace(usual, link_gb_per_s=0.02)

    def halves(line, hardware):
        return is_halved(shardfx.plan(model, MLP + line, example=example, device="cpu", hardware=hardware))

    assert [halves("", usual), halves("", slower), halves(OFF, slower)] == [False, True, False]


@pytest.mark.slow
def test_the_layers_of_llama_8b_hardly_wait_under_tensor_parallelism():
    def seconds(layers):
        with torch.device("meta"):
            model, tokens = llama_3_8b(layers), torch.zeros(64, 8192, dtype=torch.long)
        spec = f"mesh dp=8 tp=8\n{DP}fsdp dp\ntensor tp\n{RECOMPUTE}"
        plan = shardfx.plan(model, spec, example={"input_ids": tokens, "labels": tokens, "use_cache": False})
        sums = [it for it in plan.collectives() if it.kind == "all_reduce" and not it.params]
        assert max(it.sent_bytes for it in sums) < 2**20, "even the embedding's sum is scattered"
        return plan.seconds_by_cause()["collectives"], plan.step_seconds()

    (waited, step), (more_waited, longer_step) = seconds(2), seconds(4)
    assert more_waited - waited < 0.05 * (longer_step - step)


@pytest.mark.slow
def test_the_halves_of_one_row_hide_most_of_llama_8b_s_bytes():
    with torch.device("meta"):
        model, tokens = llama_3_8b(3), torch.zeros(8, 8192, dtype=torch.long)
    spec = f"mesh dp=8 tp=8\n{DP}fsdp dp\ntensor tp\n{RECOMPUTE}precision compute=bf16 params=bf16"
    example = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    assert bare_fraction(shardfx.plan(model, spec, example=example)) <= 0.25


@pytest.mark.parametrize("line", ["", slow("microbatches 2\nfsdp ep\n")])
def test_the_experts_weight_gradients_hide_the_embedding_s_reduction(line):
    model, example, _ = moe("mixtral", batch=4, seq=8, num_hidden_layers=1, output_router_logits=False)
    last = assert_parity(model, EP + METHODS[1] + ON + line, example).plan.collectives()[-1]
    assert "model.embed_tokens.weight" in last.params and last.overlap_flops > 0


def own_batches(family, spec):
    """Each data shard has its own shape, and the loss is outside the graph."""
    model, example, _ = build(family, batch=4, num_hidden_layers=1, output_router_logits=False)
    reference, sharded = (
        copy.deepcopy(model),
        parity.compile_over("", model, spec, autograd=True, per_rank=True),
    )
    batches = [example["input_ids"][:1, :5], example["input_ids"][1:]][: sharded.data_shard[1]]
    with sharded._world.recording() as log:
        sharded(batches[sharded.data_shard[0]]).logits.tanh().mean().backward()
    (sum(reference(ids).logits.tanh().mean() for ids in batches) / len(batches)).backward()
    parity.assert_close(sharded.full_grads(), parity.gradients(reference))
    return sum(it.exchange.collective.ragged for it in log)


def test_data_shards_of_other_shapes_send_their_halves_to_experts_in_one_order():
    # Out and back, in forward and in backward, for each half.
    assert ranks.run(2, own_batches, "mixtral", EP + ON) == [8, 8]


@pytest.mark.slow
def test_data_shards_never_decide_by_cost_to_cut_what_they_send_each_other():
    model, example, _ = build("mixtral", num_hidden_layers=1)
    hardware = replace(Hardware(), link_gb_per_s=1e-6, latency_us=0, tflops=1e-6, fp32_tflops=1e-6)
    plans = (
        shardfx.plan(model, EP + METHODS[1], example=example, hardware=hardware, per_rank=it)
        for it in (False, True)
    )
    assert list(map(is_halved, plans)) == [True, False]
