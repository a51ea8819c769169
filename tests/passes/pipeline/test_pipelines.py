import pytest
import torch
from torch import nn

import shardfx
from shardfx.compiler.cost.op_cost import flops
from shardfx.compiler.errors import CompileError, SpecError
from shardfx.compiler.ir.graph import body, info
from shardfx.compiler.ir.schedule import PostRecv
from shardfx.passes.pipeline.plan_pipeline import PipelinePlan
from tests.support.models import build
from tests.support.simulated import assert_parity, compile_call, run
from tests.support.specs import DP, SCHEDULES, TP


def pipeline(ranks=2, microbatches=4, options=""):
    return f"mesh pp={ranks}\nmicrobatches {microbatches}\npipeline pp {options}\n"


def transfers(plan, rank, kind="send"):
    return [it for it in plan.collectives(rank) if it.kind == kind]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule_composes_with_fsdp_and_tensor_parallel(schedule):
    model, example, _ = build("mlp", batch=7, depth=4, dropout=0.1)
    stage = SCHEDULES.index(schedule) % 3 + 1
    lines = f"pipeline pp schedule={schedule}\nmicrobatches 3\nfsdp dp stage={stage}\n"
    assert_parity(model, "mesh pp=2 dp=2 tp=2\n" + lines + DP + TP["mlp"], example)


@pytest.mark.parametrize("name", ["gpt2", "t5", "bert", "vit", "resnet", "whisper", "lora"])
@pytest.mark.slow
def test_real_models_run_under_a_pipeline(name):
    model, example, loss = build(name)
    assert_parity(model.train(name != "resnet"), pipeline(3, 2, "schedule=zero_bubble"), example, loss)


def test_stages_share_the_work_evenly_and_store_only_their_own_parameters():
    model, example, _ = build("mlp", batch=8, depth=7, width=16, hidden=32)
    ours = assert_parity(model, pipeline(4), example)
    shares = [ours.plan.flops(rank) for rank in range(4)]
    assert sum(shares) == run(model, "mesh dp=1", example).plan.flops()
    assert max(shares) < 1.25 * sum(shares) / 4
    for rank in range(4):
        stored = {name for name, it in ours.partition.storage.items() if it.owner == ("pp", rank)}
        assert stored == {port.name for port in ours.partition.program(rank).inputs if port.kind == "param"}


def test_only_the_activation_crosses_a_cut():
    model, example, _ = build("qwen3", batch=4, tie_word_embeddings=False)
    plan = assert_parity(model, pipeline(options="split=model.layers.1"), example).plan
    activation = 7 * 24 * 4
    assert [it.sent_bytes for it in transfers(plan, 0)] == [activation] * 4
    assert sorted(it.sent_bytes for it in transfers(plan, 1)) == [4] + [activation] * 4


def test_a_tied_weight_and_its_gradient_cross_once_a_call():
    model, example, _ = build("mlp", batch=4)
    model.head.weight = model.embed.weight
    plan = assert_parity(model, pipeline(options="split=layers.1"), example).plan
    activations, weight = 4 * 7 * 10 * 4, model.embed.weight.nbytes
    assert sum(it.sent_bytes for it in transfers(plan, 0)) == activations + weight
    assert sum(it.sent_bytes for it in transfers(plan, 1)) == activations + weight + 4


@pytest.mark.parametrize("first", [True, False])
def test_a_penalty_on_all_weights_is_computed_where_they_are_stored(first):
    def loss(model, **batch):
        terms = [lambda: sum(it.square().sum() for it in model.parameters()), lambda: model(**batch)]
        return sum(term() for term in (terms if first else reversed(terms)))

    model, example, _ = build("mlp", batch=4)
    ours = assert_parity(model, pipeline(options="split=layers.1"), example, loss)
    assert ours.partition.storage["head.weight"].owner == ("pp", 1)
    activations = 4 * 7 * 10 * 4
    assert all(sum(it.sent_bytes for it in transfers(ours.plan, rank)) < activations + 100 for rank in (0, 1))


class Skipping(nn.Module):
    """The first stage also feeds the last, with floats, integers and bools."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, *, target):
        first = self.a(x)
        positions, mask = first.argmax(-1, keepdim=True), first > 0
        last = self.c(self.b(first).tanh()) + first * mask
        return (last.gather(-1, positions) - target).square().mean()


@pytest.mark.parametrize("schedule", SCHEDULES[:2] + SCHEDULES[3:4])
def test_skip_connections_integers_bools_and_late_labels_cross_stages(schedule):
    example = {"x": torch.randn(8, 3), "target": torch.randn(8, 1)}
    ours = assert_parity(Skipping(), pipeline(3, 3, f"schedule={schedule} split=b,c"), example)
    assert (0, 2) in ours.partition.program(0).links


def test_one_microbatch_runs_on_four_stages():
    model, example, _ = build("mlp", depth=3)
    assert_parity(model, pipeline(4, 1), example)


def test_1f1b_frees_each_microbatch_after_its_backward():
    model, example, _ = build("mlp", batch=32, seq=32, depth=4)
    peaks = {
        name: run(model, pipeline(2, 16, f"schedule={name} split=layers.2"), example).plan.peak_bytes(0)
        for name in ("gpipe", "1f1b")
    }
    assert peaks["1f1b"] < peaks["gpipe"] / 4


def test_zero_bubble_puts_off_the_weight_gradients():
    model, example, _ = build("mlp", batch=4)
    graph = (
        run(model, pipeline(options="schedule=zero_bubble split=layers.1"), example)
        .partition.program(1)
        .graph
    )
    work = {
        kind: sum(flops(node) for node in body(graph) if info(node).section.kind == kind) for kind in "FBW"
    }
    assert work["F"] == work["B"] == work["W"] > 0


def test_receives_are_posted_early_and_reductions_overlap_the_last_backward():
    model, example, _ = build("mlp", batch=8, depth=4)
    plan = run(model, f"mesh pp=2 dp=2\n{DP}microbatches 4\npipeline pp split=layers.2", example).plan
    assert all(it.overlap_flops > 0 for it in transfers(plan, 2, "recv")[1:])
    reductions = [it for it in plan.collectives(2) if it.params]
    assert reductions[0].overlap_flops > 0
    assert len({name for it in reductions for name in it.params}) == sum(len(it.params) for it in reductions)


def test_later_traces_keep_the_cuts():
    model, example, _ = build("mlp", batch=4, depth=4)
    compiler, first = compile_call(model, pipeline(), example)
    longer = build("mlp", batch=2, seq=30)[1]
    later = compiler.partition(compiler.bind("evaluate", (), longer))
    assert later.request.stages == first.request.stages
    assert later.storage == first.storage


def test_every_compile_is_checked_for_deadlock(monkeypatch):
    def receive_before_sending(self, rank):
        return sorted(order(self, rank), key=lambda entry: not isinstance(entry, PostRecv))

    order = PipelinePlan._order
    monkeypatch.setattr(PipelinePlan, "_order", receive_before_sending)
    model, example, _ = build("mlp", batch=4)
    with pytest.raises(CompileError, match="deadlock, in the cycle of pipeline ranks 0 -> 1 -> 0"):
        shardfx.plan(model, pipeline(), example=example)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (pipeline(options="split=layer.1"), "no module matches"),
        (pipeline(3, options="split=layers.*,head"), "split names 3 modules, but 3 stages need 2"),
        (pipeline(options="split=embed"), "the stage before embed would be empty"),
        (pipeline(options="split=spare"), "the example never calls spare"),
        (pipeline(40), "does not call enough modules to make 40 stages"),
    ],
)
def test_cuts_that_cannot_be_made_are_errors_in_the_spec(spec, message):
    model, example, _ = build("mlp")
    model.spare = nn.Identity()
    with pytest.raises(SpecError, match=message):
        shardfx.plan(model, spec, example=example)
