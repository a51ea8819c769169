"""Blocks are shared by layers and microbatches, and communication still overlaps between actions."""

import pytest
import torch
from torch import nn

import shardfx
from shardfx.compiler.ir.program import CallBlock
from tests.support.models import build
from tests.support.simulated import assert_parity
from tests.support.specs import DP, SCHEDULES


def program_of(spec, **config):
    model, example, _ = build("mlp", **config)
    return shardfx.plan(model, spec, example=example)._partition.program(0)


def test_more_layers_make_more_calls_but_no_more_blocks():
    few, many = (program_of(f"mesh dp=2\n{DP}fsdp dp", depth=depth) for depth in (4, 8))
    assert len(many.blocks) == len(few.blocks)
    assert len(many.code) > 1.5 * len(few.code)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_more_microbatches_make_more_calls_but_no_more_nodes(schedule):
    spec = f"mesh pp=2\npipeline pp schedule={schedule}\nmicrobatches "
    few, many = (program_of(f"{spec}{count}", batch=2 * count, depth=4) for count in (4, 16))
    assert (len(many.blocks), len(many.graph.nodes)) == (len(few.blocks), len(few.graph.nodes))
    assert {it.action.microbatch for it in many.code if isinstance(it, CallBlock)} == set(range(16))


@pytest.mark.parametrize("mesh", ["mesh dp=2", "mesh pp=2 dp=2\npipeline pp schedule=gpipe"])
@pytest.mark.parametrize("rows", [12, 14], ids=["even", "uneven"])
def test_gathers_and_reductions_overlap_the_neighbouring_microbatch(mesh, rows):
    model, example = (
        nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(6))),
        {"x": torch.randn(rows, 4)},
    )
    plan = assert_parity(
        model, f"{mesh}\n{DP}fsdp dp stage=3\nmicrobatches 3", example, lambda it, x: it(x).sin().sum()
    ).plan
    gathers, scatters = (
        [it.overlap_flops for it in plan.collectives() if it.kind == kind]
        for kind in ("all_gather", "reduce_scatter")
    )
    assert all(gathers[1:]) and all(scatters[:-1])
