"""`tensor AXIS`, and `recompute ... keep=matmuls`."""

import itertools

import pytest
import torch
from torch import nn

import shardfx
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
    assert [it.kind for it in plan.collectives()] == ["all_reduce"] * 3


def test_a_param_statement_overrides_it():
    plan = shardfx.plan(spec=f"{TENSOR}param {{0,2}}.* (...)", **chain(4, 8, 4, 8, 4))
    assert layouts(plan) == {
        "4.weight": "(tp, _)",
        "4.bias": "(tp)",
        "6.weight": "(_, tp)",
        "{0,2}.*": "(...)",
    }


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
    monkeypatch.setattr("shardfx.passes.search.plan_tensor._SEQUENCE_WIDTH", 1)
    model, example, loss = build(name)
    spec = shardfx.plan(model, TENSOR, example=example, loss=loss).spec
    report = shardfx.verify(model, spec, example=example, loss=loss)
    assert spec.outputs and report.ok, report
