"""Each strategy splits the work, and sends what it needs and no more."""

from collections import Counter

import pytest
import torch
from torch import nn

import shardfx
from shardfx.compiler.errors import ShardfxWarning
from shardfx.passes.driver import PASS_NAMES
from shardfx.passes.sharding.plan_storage import fsdp_dim
from tests.support import ranks
from tests.support.models import build
from tests.support.simulated import assert_parity
from tests.support.specs import DP, TP

SIZES = {"hidden_size": 64, "intermediate_size": 176, "num_attention_heads": 4, "num_hidden_layers": 3}
BATCH, SEQ = 4, 8


@pytest.fixture(scope="module")
def llama():
    return build("llama", batch=BATCH, seq=SEQ, attention_bias=False, mlp_bias=False, **SIZES)


def plan(case, spec):
    model, example, loss = case
    return shardfx.plan(model, spec, example=example, loss=loss, device="cpu")


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def sent_bytes(plan, rank=0):
    return sum(it.sent_bytes for it in plan.collectives(rank))


def kinds(plan, carrying_params):
    return Counter((it.kind, it.phase) for it in plan.collectives() if bool(it.params) == carrying_params)


@pytest.mark.parametrize(
    ("lines", "weights_sent"),
    [("", 1), ("fsdp dp", 1.5), ("fsdp dp stage=2", 1), ("fsdp dp stage=1", 1), ("microbatches 2", 1)],
)
@pytest.mark.slow
def test_data_parallel_halves_the_flops_and_sends_the_weights_share(llama, lines, weights_sent):
    split = plan(llama, f"mesh dp=2\n{DP}{lines}")
    for rank in range(2):
        assert 2 * split.flops(rank) == plan(llama, "mesh dp=1").flops()
        assert sent_bytes(split, rank) == pytest.approx(weights_sent * weight_bytes(llama[0]), rel=0.05)


@pytest.mark.parametrize(("stage", "gathers", "reductions"), [(1, 1, 1), (2, 1, 2), (3, 4, 2)])
def test_fsdp_stages_differ_in_how_often_two_microbatches_gather_and_reduce(stage, gathers, reductions):
    model, example, _ = build("mlp", batch=4)
    run = assert_parity(model, f"mesh dp=2\n{DP}fsdp dp stage={stage}\nmicrobatches 2", example)
    counts = Counter(it.kind for it in run.plan.collectives() if "layers.1.up.weight" in it.params)
    assert counts == {"all_gather": gathers, "reduce_scatter": reductions}


def test_tensor_parallel_needs_four_all_reduces_a_block(llama):
    split = plan(llama, "mesh tp=2\n" + TP["llama"])
    assert kinds(split, False) == {("all_reduce", "forward"): 6, ("all_reduce", "backward"): 6}
    assert sent_bytes(split) == 12 * BATCH * SEQ * 64 * 4
    head = 3 * 2 * BATCH * SEQ * llama[0].lm_head.weight.numel()
    assert 2 * (split.flops() - head) == plan(llama, "mesh tp=1").flops() - head


def test_q_k_and_v_share_a_reduction_beside_a_skip_connection():
    model, example, loss = build("bert", num_attention_heads=2)
    spec = """mesh tp=2
        param **.{query,key,value,intermediate.dense}.weight (tp, _)
        param **.output.dense.weight (_, tp)"""
    counts = kinds(assert_parity(model, spec, example, loss).plan, False)
    assert counts == {("all_reduce", "forward"): 4, ("all_reduce", "backward"): 4}


def test_hybrid_sharding_scatters_within_a_group_and_reduces_the_shard_across_groups(llama):
    split = plan(llama, "mesh rep=2 dp=2\ninput ** ((rep, dp), ...)\nfsdp dp")
    steps = [(it.kind, it.axes) for it in split.collectives() if "lm_head.weight" in it.params]
    assert steps == [("all_gather", ("dp",)), ("reduce_scatter", ("dp",)), ("all_reduce", ("rep",))]
    assert 4 * split.flops(3) == plan(llama, "mesh dp=1").flops()


def test_context_parallel_scatters_the_gradients_of_keys_and_values():
    model, example, loss = build("llama", batch=2, seq=8)
    run = assert_parity(model, "mesh cp=2\ninput ** (_, cp)", example, loss)
    assert {kind for kind, phase in kinds(run.plan, False) if phase == "backward"} == {"reduce_scatter"}


@pytest.mark.parametrize("name", ["gpt2", "transformer"])
def test_every_gradient_is_reduced_once_in_a_bucket(name):
    case = build(name, batch=4)
    reduced = Counter(param for it in plan(case, "mesh dp=2\n" + DP).collectives() for param in it.params)
    assert reduced == Counter(name for name, _ in case[0].named_parameters())


def test_unused_and_frozen_parameters_are_left_out_of_reductions():
    model, example, _ = build("mlp", batch=4)
    model.spare = nn.Linear(3, 3)
    model.layers[0].up.requires_grad_(False)
    run = assert_parity(model, f"mesh dp=2\n{DP}fsdp dp", example)
    moved = {(it.kind, name) for it in run.plan.collectives() for name in it.params}
    assert not any(name.startswith("spare") for _, name in moved)
    assert ("all_gather", "layers.0.up.weight") in moved
    assert ("reduce_scatter", "layers.0.up.weight") not in moved


def test_fsdp_takes_the_first_free_dim_that_gives_every_rank_a_shard():
    assert fsdp_dim((5, 8), [(), ()], 4) == 0
    assert fsdp_dim((1, 3, 8), [(), (), ()], 4) == 2
    assert fsdp_dim((8, 8), [("tp",), ()], 4) == 1
    assert fsdp_dim((8,), [("tp",)], 4) is None


def test_precision_gathers_in_the_narrow_dtype_and_reduces_in_the_one_asked_for(llama):
    def sent(lines):
        totals = Counter()
        for it in plan(llama, f"mesh dp=2\n{DP}fsdp dp\nbucket off\n{lines}").collectives():
            totals[it.kind] += it.sent_bytes * (it.params == ("lm_head.weight",))
        return totals["all_gather"], totals["reduce_scatter"]

    gathered, scattered = sent("")
    assert sent("precision compute=bf16") == (gathered // 2, scattered)
    assert sent("precision compute=bf16 reduce=bf16") == (gathered // 2, scattered // 2)


def test_recompute_trades_flops_for_memory_and_keeps_dropout():
    model, example, _ = build("mlp", batch=16, seq=32, dropout=0.3, depth=6, hidden=64)
    plain, lean = (
        assert_parity(model, f"mesh dp=1\n{line}", example).plan for line in ("", "recompute layers.*")
    )
    assert lean.peak_bytes() < plain.peak_bytes() / 2
    assert plain.flops() < lean.flops() < plain.flops() * 4 / 3


def test_an_axis_that_splits_no_compute_gets_a_warning():
    with pytest.warns(ShardfxWarning, match="along the axis dp repeats the same compute"):
        plan(build("mlp"), "mesh dp=2\nfsdp dp")


def test_a_dump_has_the_graph_after_each_pass(tmp_path):
    model, example, _ = build("mlp")
    assert_parity(model, f"mesh dp=2\n{DP}fsdp dp", example, dump=tmp_path)
    for suffix in ("txt", "dot"):
        paths = sorted(tmp_path.glob(f"*.{suffix}"))
        assert len(paths) == len(PASS_NAMES)
        assert all(name in path.name for name, path in zip(PASS_NAMES, paths, strict=True))
        assert "reduce_scatter" not in paths[0].read_text()
        assert "reduce_scatter" in paths[-1].read_text()


class TwoBiases(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))

    def forward(self, x):
        return (x * (self.a + self.b)).square().sum()


def gradients_share_memory():
    sharded = shardfx.compile(TwoBiases(), "mesh dp=2\n" + DP)
    sharded.forward_backward(torch.randn(2, 3))
    first, second = (parameter.grad.to_local() for parameter in sharded.parameters())
    assert torch.equal(first, second)
    return first.data_ptr() == second.data_ptr()


@pytest.mark.slow
def test_gradients_that_are_one_tensor_leave_as_two():
    assert ranks.run(2, gradients_share_memory) == [False, False]
