"""`tensor AXIS`, and `recompute ... keep=matmuls`."""

import itertools
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardfx
from examples import families
from tests.support.models import Mlp, build
from tests.support.specs import TP

TENSOR = "mesh tp=2\ntensor tp\n"


def cost(plan):
    return plan.flops(), sum(it.sent_bytes for it in plan.collectives())


def layouts(plan):
    return {str(it.pattern): str(it.layout) for it in plan.spec.params}


@pytest.mark.slow
@pytest.mark.parametrize("name", TP)
def test_it_splits_as_much_as_the_spec_written_by_hand_and_keeps_the_numbers(name):
    model, example, loss = build(name)
    found, by_hand = (
        shardfx.plan(model, spec, example=example, loss=loss) for spec in (TENSOR, f"mesh tp=2\n{TP[name]}")
    )
    assert found.flops() <= by_hand.flops()
    assert found.spec.tensor is None and shardfx.parse(str(found.spec)) == found.spec
    report = shardfx.verify(model, TENSOR, example=example, loss=loss)
    assert report.ok, report


def chain(*widths):
    layers = (it for a, b in itertools.pairwise(widths) for it in (nn.Linear(a, b), nn.Tanh()))
    return {
        "model": nn.Sequential(*layers),
        "example": (torch.randn(4, widths[0]),),
        "loss": lambda it, x: it(x).sum(),
    }


def test_weights_pair_up_as_columns_and_rows_with_no_names_to_go_by():
    plan = shardfx.plan(spec=TENSOR, **chain(4, 8, 4, 8, 4))
    assert layouts(plan) == {"{0,4}.weight": "(tp, _)", "{0,4}.bias": "(tp)", "{2,6}.weight": "(_, tp)"}
    # The last keeps the replicated biases' gradients equal on all ranks.
    assert [(it.kind, it.params) for it in plan.collectives()] == [
        *[("all_reduce", ())] * 3,
        ("all_reduce", ("6.bias", "2.bias")),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("family", families.ALL, ids=lambda it: it.__name__)
@pytest.mark.weekly_except("gpt2", "llama", "mixtral", "bert", "vit", "resnet", "lora")
def test_it_sends_no_more_than_the_example_spec_for_the_weights_that_both_split(family):
    model, example, *loss = family()
    options = {"example": example, "loss": next(iter(loss), None)}
    written = shardfx.parse(Path(families.__file__).with_name(f"{family.__name__}.shard").read_text())
    by_hand = shardfx.plan(
        model, "\n".join(["mesh tp=2", *(f"param {it}" for it in written.params)]), **options
    )
    whole = [
        name
        for name, it in model.named_parameters()
        if it.dim() > 1 and not any(own.pattern.matches(name) for own in written.params)
    ]
    alone, alike = (
        shardfx.plan(model, TENSOR + "".join(f"param {it} (...)\n" for it in names), **options)
        for names in ((), whole)
    )
    assert alone.flops() <= by_hand.flops()
    assert cost(alike)[0] <= cost(by_hand)[0] and cost(alike)[1] <= cost(by_hand)[1]


class Stack(nn.Module):
    """Residual layers, each run `times` over."""

    def __init__(self, make, times=1):
        super().__init__()
        self.layers, self.times = nn.ModuleList([make(), make()]), times

    def forward(self, x):
        for layer in [*self.layers] * self.times:
            x = x + layer(functional.layer_norm(x, x.shape[1:]))
        return x.square().mean()


class InnerNorm(nn.Module):
    def forward(self, x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()


class Sort(nn.Module):
    def forward(self, x):
        return x.sort().values


@pytest.mark.parametrize(
    ("between", "times", "first", "second"),
    [
        (nn.Tanh, 3, "(tp, _)", "(_, tp)"),
        (InnerNorm, 1, "(tp, _)", "(_, tp)"),
        (Sort, 1, "(_, tp)", "(_, tp)"),
    ],
    ids=["shared weights", "a norm within a pair", "no partner"],
)
def test_it_halves_the_flops_of_layers_that_are_not_megatrons(between, times, first, second):
    torch.manual_seed(0)
    model = Stack(lambda: nn.Sequential(nn.Linear(8, 16), between(), nn.Linear(16, 8)), times)
    example = (torch.randn(4, 8),)
    report = shardfx.verify(model, TENSOR, example=example)
    assert report.ok, report
    found = {
        name: str(it.layout)
        for it in report.plan.spec.params
        for name in ("layers.0.0.weight", "layers.0.2.weight")
        if it.pattern.matches(name)
    }
    assert found == {"layers.0.0.weight": first, "layers.0.2.weight": second}
    assert 2 * report.plan.flops() == shardfx.plan(model, "mesh tp=1", example=example).flops()


def test_three_ranks_split_a_fused_qkv_by_heads_and_not_into_q_k_and_v():
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.out = nn.Linear(12, 36), nn.Linear(12, 12)

        def forward(self, x):
            heads = self.qkv(x).view(2, 5, 3, 3, 4).permute(2, 0, 3, 1, 4).unbind()
            return self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    torch.manual_seed(0)
    model, example = Stack(Attention), (torch.randn(2, 5, 12),)
    report = shardfx.verify(model, "mesh tp=3\ntensor tp", example=example)
    assert report.ok and 3 * report.plan.flops() == shardfx.plan(model, "mesh tp=1", example=example).flops()


def test_a_layer_whose_first_result_is_not_the_stream_gets_no_output_statement():
    class Layer(nn.Sequential):
        def forward(self, x):
            return torch.arange(3), x + super().forward(x)

    model = nn.ModuleList(Layer(nn.Linear(2048, 8), nn.Tanh(), nn.Linear(8, 2048)) for _ in range(2))
    example = (torch.zeros(2, 4, 2048),)
    spec = shardfx.plan(model, TENSOR, example=example, loss=lambda it, x: it[1](it[0](x)[1])[1].sum()).spec
    assert spec.params and not spec.outputs


@pytest.mark.parametrize("method", ["all_to_all", "gather"])
def test_keeping_matmuls_works_across_the_exchanges_of_experts(method):
    model, example, _ = build("mixtral", batch=4, num_hidden_layers=1)
    spec = f"mesh ep=2\ninput ** (ep, ...)\nparam **.experts.* (ep, ...)\nexperts method={method}\n"
    report = shardfx.verify(model, spec + "recompute model.layers.* keep=matmuls", example=example)
    assert report.ok and report.plan.flops() == shardfx.plan(model, spec, example=example).flops(), report


def test_experts_with_a_fused_width_are_split_by_expert_so_that_no_weight_is_sent():
    model, example, _ = build("mixtral", num_local_experts=4)
    plan = shardfx.plan(model, TENSOR, example=example)
    assert {layout for pattern, layout in layouts(plan).items() if "experts" in pattern} == {"(tp, _, _)"}
    assert not [it for it in plan.collectives() if any("experts" in name for name in it.params)]


def test_a_param_statement_overrides_it():
    plan = shardfx.plan(spec=f"{TENSOR}param {{0,2}}.* (...)", **chain(4, 8, 4, 8, 4))
    assert layouts(plan) == {
        "4.weight": "(tp, _)",
        "4.bias": "(tp)",
        "6.weight": "(_, tp)",
        "{0,2}.*": "(...)",
    }


def test_a_weight_that_the_user_has_split_keeps_its_partner():
    stated, found = (
        shardfx.plan(spec=TENSOR + line, **chain(4, 8, 4)) for line in ("param 0.weight (tp, _)", "")
    )
    assert layouts(stated) == layouts(found)


def test_layers_that_number_their_parts_still_share_a_line():
    model = Stack(lambda: nn.Sequential(nn.Linear(8, 16, bias=False), nn.Tanh(), nn.Linear(16, 8)))
    plan = shardfx.plan(model, TENSOR, example=(torch.randn(4, 8),))
    assert layouts(plan) == {"layers.*.0.weight": "(tp, _)", "layers.*.2.weight": "(_, tp)"}


def test_it_needs_an_example():
    with pytest.raises(shardfx.SpecError, match=r"2:1: `tensor tp` needs an example"):
        shardfx.compile(nn.Linear(2, 2), "mesh tp=1\ntensor tp", device="cpu")


def test_keeping_matmuls_repeats_no_flops_and_lies_between_in_memory():
    model, example, _ = build("llama", num_hidden_layers=4, batch=8, seq=32)
    specs = [
        f"mesh dp=1\n{line}"
        for line in ("recompute model.layers.*", "recompute model.layers.* keep=matmuls", "")
    ]
    full, selective, none = (shardfx.plan(model, spec, example=example) for spec in specs)
    assert full.flops() > selective.flops() == none.flops()
    assert full.peak_bytes() < selective.peak_bytes() < none.peak_bytes()
    assert shardfx.verify(model, specs[1], example=example).ok


@pytest.mark.parametrize(
    ("inputs", "layout"), [("(dp, ...)", "(dp, tp, ...)"), ("(_, dp)", "(_, (dp, tp), ...)")]
)
def test_wide_layers_get_sequence_parallelism_which_sends_no_more_and_holds_less(inputs, layout):
    with torch.device("meta"):
        model, tokens = Mlp(width=2048, hidden=8192, depth=4), torch.zeros(8, 4096, dtype=torch.long)
    spec = f"mesh dp=2 tp=4\ninput ** {inputs}\ntensor tp\n"
    found, without = (
        shardfx.plan(model, spec + line, example={"input_ids": tokens, "labels": tokens + 0})
        for line in ("", f"output layers.* {layout.replace('(dp, tp), ', 'dp, ').replace('tp', '_')}")
    )
    assert [str(it) for it in found.spec.outputs] == [f"layers.* {layout}"]
    assert len(without.spec.outputs) == 1 and found.peak_bytes() < without.peak_bytes()
    assert cost(found)[1] <= 1.1 * cost(without)[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "t5", "vit", "mixtral"])
def test_sequence_parallelism_keeps_the_numbers(name, monkeypatch):
    monkeypatch.setattr("shardfx.searching.traced_model._SEQUENCE_WIDTH", 1)
    model, example, loss = build(name)
    spec = shardfx.plan(model, TENSOR, example=example, loss=loss).spec
    report = shardfx.verify(model, spec, example=example, loss=loss)
    assert spec.outputs and report.ok, report
