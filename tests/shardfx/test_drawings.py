import shutil
from xml.etree import ElementTree

import graphviz
import pytest
import torch
from torch import nn

import shardfx
from shardfx.passes.driver import PASS_NAMES
from tests.support.models import build

SPEC = """mesh dp=2 tp=2
input ** (dp, ...)
param **.up.weight (tp, _)
param **.down.weight (_, tp)
fsdp dp
bucket 1KiB
"""
needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz's dot program is not installed")


def plan_of(spec, depth):
    model, example, _ = build("mlp", batch=8, depth=depth)
    return shardfx.plan(model, spec, example=example)


def texts(source):
    svg = ElementTree.fromstring(graphviz.Source(source).pipe(format="svg"))
    return [element.text for element in svg.iter("{http://www.w3.org/2000/svg}text")]


@pytest.fixture(scope="module")
def shallow():
    return plan_of(SPEC, 3)


@pytest.fixture(scope="module")
def piped():
    return plan_of("mesh pp=2\npipeline pp schedule=zero_bubble split=layers.1\nmicrobatches 4", 2)


def test_the_overview_does_not_grow_with_depth(shallow):
    deep = plan_of(SPEC, 12).to_dot()
    assert "11 more like layers.0" in deep
    assert len(deep.splitlines()) <= len(shallow.to_dot().splitlines()) + 10


def test_blocks_that_differ_are_drawn_and_their_own_repeats_are_folded():
    def stage(width):
        return nn.Sequential(nn.LazyLinear(width), *(nn.Linear(width, width) for _ in range(3)))

    model, x = nn.Sequential(stage(3), stage(5)), torch.ones(4, 2)
    model(x)
    source = shardfx.plan(model, "mesh dp=1", example=(x,), loss=lambda it, x: it(x).square().sum()).to_dot()
    assert "0.2 to 0.3\\n2 more like 0.1" in source
    assert "1.2 to 1.3\\n2 more like 1.1" in source


def test_collectives_show_kind_axis_and_bytes_and_are_joined_to_their_waits(shallow):
    source = shallow.to_dot()
    assert f"all_reduce over tp: sends {4 * 7 * 10 * 4 / 1024:.3g} KiB" in source
    assert source.count('label="wait, ') == source.count("style=dashed") > 0


def test_a_module_is_drawn_op_by_op_with_shapes_and_layouts(shallow):
    source = shallow.to_dot(module="layers.1")
    assert "gelu" in source
    assert "f32[4, 7, 9] (dp, _, tp)" in source
    assert 'label="layers.1.up"' in source
    assert 'label="layers.0' not in source
    assert 'label="layers.0.up"' in shallow.to_dot(module="layers")


def test_a_stage_is_drawn_for_one_microbatch(piped):
    source = piped.to_dot(rank=1)
    assert "microbatch 3 of 4" in source
    assert "stage 1 forward" in source
    assert "stage 0" not in source
    assert "recv from pp=0" in source


@needs_dot
@pytest.mark.parametrize("name", PASS_NAMES)
def test_the_graph_after_any_pass_renders(piped, name):
    assert any("backward" in text for text in texts(piped.to_dot(rank=1, after=name)))


@needs_dot
@pytest.mark.parametrize("name", ["<b>x</b>", 'say "hi"', "back\\", '\\"\\N', "a&amp;b", "{x|y}:z", "层"])
def test_names_from_the_model_stay_text(name):
    model = nn.ModuleDict({name: nn.Linear(2, 2)})
    plan = shardfx.plan(model, "mesh dp=1", example=(torch.ones(2, 2),), loss=lambda it, x: it[name](x).sum())
    assert name in texts(plan.to_dot())
    assert name in texts(plan.to_dot(module="*"))


@needs_dot
def test_the_timeline_has_a_bar_for_each_action(piped):
    found = texts(piped.timeline(shardfx.Hardware(fp32_tflops=1e-9)))
    assert {"rank 0", "rank 1", "forward", "backward", "weight gradients"} <= set(found)
    assert {"over pp", "sending activations"} <= set(found)
    # Forward and weight gradients on both ranks, and the input gradients that the last stage sends back.
    assert found.count("2") == 5
