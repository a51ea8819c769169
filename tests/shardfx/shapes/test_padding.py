import math

import pytest
import torch
from torch import nn

import shardfx
from shardfx.compiler.capture import bind
from shardfx.shapes.padding import Padding
from tests.support.models import build


def padded(statements, **inputs):
    pads = shardfx.parse(f"mesh dp=1\n{statements}").pads
    return Padding(pads).apply(bind(nn.Identity(), None, "train", (), inputs)).tensors


def test_each_dim_follows_the_last_statement_that_names_it():
    statements = "pad ** 0 multiple=3\npad image -inf dim=-1 side=left multiple=2\npad mask true multiple=4"
    found = padded(statements, image=torch.ones(1, 2, 1), mask=torch.zeros(1, 3).bool(), label=torch.ones(2))
    assert found["image"].tolist() == [[[-math.inf, 1], [-math.inf, 1], [-math.inf, 0]]]
    assert found["mask"].tolist() == [[False, False, False, True]]
    assert found["label"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("pad idz 0", "no input matches this pattern(.|\n)*inputs, ids.*not passed"),
        ("pad ids 0 dim=2", r"ids has no dim 2: its shape is \[2, 3\]"),
        ("pad ids -100", "ids is uint8, which cannot hold -100"),
        ("pad ids 0.5", "cannot hold 0.5"),
        ("pad ids inf", "cannot hold inf"),
        ("pad ids nothing", "must be a number"),
        ("pad ids", "The form is pad PATTERN VALUE"),
        ("pad ids 0 multiple=0", "multiple must be a whole number from 1"),
        ("pad ids 0 side=top", "unknown side top"),
    ],
)
def test_a_statement_that_cannot_be_carried_out_is_refused_at_its_line(statement, expected):
    with pytest.raises(shardfx.SpecError, match=expected) as raised:
        padded(statement, ids=torch.zeros(2, 3, dtype=torch.uint8))
    assert raised.value.line == 2


def test_plan_and_verify_pad_their_example():
    model, example, _ = build("mlp", depth=1, seq=7)
    spec = "mesh dp=2\ninput ** (dp, ...)\n"
    padding = spec + "pad input_ids 0 multiple=14\npad labels -100 multiple=14"
    plain, longer = (shardfx.plan(model, it, example=example).flops() for it in (spec, padding))
    assert longer == 2 * plain and shardfx.verify(model, padding, example=example)
