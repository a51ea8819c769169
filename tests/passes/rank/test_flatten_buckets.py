"""Gradients that are all-reduced together are written, reduced and handed over in one buffer."""

import pytest
import torch
from torch import nn

import shardfx
from shardfx.compiler.ir import bucket_ops
from shardfx.compiler.ir.graph import body, info, op_name, shape
from shardfx.compiler.torch_private import storage_id
from tests.support import ranks
from tests.support.models import build
from tests.support.simulated import assert_parity
from tests.support.specs import DP

ONE_BUCKET = f"mesh dp=2\n{DP}bucket 1MiB\n"


@pytest.fixture
def copied(monkeypatch):
    """The (shape, dtype) of the gradients that were not computed in their bucket."""
    found, fill = set(), bucket_ops.fill

    def watching(bucket, tensors, offsets, *rest):
        found.update((it.shape, it.dtype) for it in tensors if storage_id(it) != storage_id(bucket))
        return fill(bucket, tensors, offsets, *rest)

    monkeypatch.setattr(bucket_ops, "fill", watching)
    return found


@pytest.mark.parametrize("line", ["", "microbatches 3"])
def test_products_are_computed_in_the_bucket_which_is_reduced_in_place(copied, line):
    model, example, _ = build("mlp", batch=6)
    nodes = body(assert_parity(model, ONE_BUCKET + line, example).partition.program(0).graph)
    (reduction,) = (it for node in nodes if (it := info(node).exchange) and it.collective.params)
    (tensor_spec,) = reduction.tensor_specs
    assert tensor_spec.donated and tensor_spec.nbytes == sum(it.nbytes for it in model.parameters())
    assert "clone" not in map(op_name, nodes)
    # The head's weight has the embedding's shape. A sum over microbatches is kept in its slot.
    assert {size for size, _ in copied if len(size) == 2} == (set() if line else {model.embed.weight.shape})


def test_the_copy_into_the_bucket_is_also_the_cast_from_bf16(copied):
    model, example, _ = build("mlp", batch=6)
    assert_parity(model, ONE_BUCKET + "precision compute=bf16", example, tolerance=0.05)
    assert (model.layers[0].up.weight.shape, torch.bfloat16) in copied


def test_slots_are_aligned_as_far_as_their_sizes_allow():
    model, example, _ = build("mlp", width=64, hidden=3)
    program = shardfx.plan(model, ONE_BUCKET, example=example, device="cpu")._partition.program(0)
    places = [(shape(node), node.args[3]) for node in body(program.graph) if node.target is bucket_ops.slot]
    assert {offset % 64 for size, offset in places if 64 in size} == {0}


class Twins(nn.Module):
    """Two parameters with the same gradient, which is one product."""

    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.randn(3, 3)) for _ in range(2))

    def forward(self, x):
        return (x @ (self.first + self.second)).sin().sum()


@pytest.mark.parametrize("rows", [4, 1], ids=["even", "a rank without rows"])
def test_one_product_may_be_the_gradient_of_two_parameters(rows):
    assert_parity(Twins(), ONE_BUCKET, {"x": torch.randn(rows, 3)})


def gradients_after_more_steps():
    model, example, _ = build("mlp")
    sharded = shardfx.compile(model, ONE_BUCKET, device="cpu")
    sharded.forward_backward(**example)
    kept = [it.grad.to_local() for it in model.parameters()]
    before = [it.clone() for it in kept]
    for _ in range(2):
        model.zero_grad()
        sharded.forward_backward(**example | {"input_ids": example["input_ids"].flip(0)})
    kept[0].zero_()
    return kept[1:], before[1:]


def test_a_gradient_that_the_user_keeps_is_changed_neither_by_later_steps_nor_through_another():
    for kept, before in ranks.run(2, gradients_after_more_steps):
        torch.testing.assert_close(kept, before, rtol=0, atol=0)
