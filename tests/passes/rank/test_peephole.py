"""The rewrites of a localized graph: each keeps the numbers, and removes the work that it is meant to."""

from collections import Counter

import pytest
import torch
from torch import nn

from shardfx.compiler.cost.memory import memory
from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.graph import argument, body, info, op_name, shape
from tests.support.models import build
from tests.support.simulated import assert_parity

ONE = "mesh dp=1"
DP = "mesh dp=2\ninput ** (dp, ...)"


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.weight = function, nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        return self.function(x @ self.weight).sin().sum()


def checked(function, spec=ONE):
    """The calls of rank 0, once the numbers are found right and the input unchanged."""
    model, x = Function(function), torch.randn(4, 6)
    before = x.clone(), model.weight.detach().clone()
    run = assert_parity(model, spec, {"x": x})
    torch.testing.assert_close((x, model.weight.detach()), before, rtol=0, atol=0)
    return body(run.partition.program(0).graph)


def counts(nodes):
    return Counter(map(op_name, nodes))


def test_gradients_of_slices_that_cover_a_dim_are_joined():
    found = counts(checked(lambda y: y[:, :2].exp().sum() + y[:, 2:3].cos().sum() + y[:, 3:].tanh().sum()))
    assert found["cat"] and not found["slice_backward"]


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y[:, :3] * y[:, 2:5],
        lambda y: y[:, :2] * y[:, -2:],
        lambda y: y[:, ::2] * y[:, 3:],
        lambda y: y[:2].sum() * y[:, 2:].sum(),
    ],
    ids=["overlap", "gap", "step", "other dim"],
)
def test_gradients_of_other_slices_are_still_added(function):
    assert counts(checked(function))["slice_backward"] == 2


def test_the_gradient_of_a_mean_square_takes_one_pass_at_full_size():
    nodes = checked(lambda y: y + y.pow(2).mean(-1, keepdim=True))
    full = [it for it in nodes if info(it).origin.phase == "backward" and it.name.startswith(("pow", "div"))]
    assert all(shape(node) != (4, 6) for node in full)
    assert [node.kwargs for node in nodes if op_name(node) == "addcmul"] == [{"value": 2 / 6}]
    (addcmul,) = (node for node in nodes if op_name(node) == "addcmul")
    assert sorted(map(shape, addcmul.args)) == [(4, 1), (4, 6), (4, 6)]


@pytest.mark.parametrize(
    "function",
    [
        lambda y: y[:1].expand(4, 6) * y[:, :1].expand(4, 6),
        lambda y: y.double().sum().expand(4, 6) * y + (y.double() + 2**-40),
        lambda y: y.sum().expand(4, 6) * y.detach().half(),
    ],
    ids=["nothing has the shape", "wider", "wider than half"],
)
def test_an_expand_stays_where_the_result_s_type_depends_on_it(function):
    product = next(it for it in checked(function) if op_name(it) == "mul")
    assert op_name(product.args[0]) == "expand"


@pytest.mark.parametrize("divisor", [3.0, 1e-30, 1e30, float("inf")])
def test_a_factor_of_any_size_keeps_its_value_in_a_sum(divisor):
    checked(lambda y: y.cos() + (y * min(divisor, 1) / divisor) * (y.tanh() * min(divisor, 1) / divisor))


def test_joining_with_an_empty_tensor_copies_nothing():
    assert not counts(checked(lambda y: torch.cat([y.new_zeros(0, 6), y])))["cat"]


def test_multiplying_by_one_still_promotes():
    checked(lambda y: y * ((y > 0) * 1.0).mean())


def test_microbatches_add_their_products_into_one_gradient():
    nodes = checked(torch.tanh, f"{ONE}\nmicrobatches 4")
    (total,) = (node for node in nodes if op_name(node) == "mm_into")
    assert total.args[3].values == (False, True, True, True)


def test_a_gradient_is_reduced_where_it_was_summed():
    nodes = checked(torch.tanh, f"{DP}\nmicrobatches 2")
    (start,) = (it for it in nodes if it.target is collectives.start and info(it).collective.params)
    assert op_name(start.args[0]) == "mm_into" and info(start).exchange.tensor_specs[0].donated


def test_a_dead_operand_is_overwritten_and_a_live_one_is_not():
    nodes = checked(lambda y: (y + 1).exp() - 2)
    forward = {op_name(it): info(it).overwrites for it in nodes if info(it).origin.phase == "forward"}
    # Backward reads the result of exp.
    assert (forward["add"], forward["exp"], forward["sub"]) == (0, 0, None)


@pytest.mark.parametrize(
    "function",
    [lambda y: y[:, :4] + y[:, :4].T, lambda y: y[:1].expand(4, 6) + 1, lambda y: (y.T @ y) + (y.T @ y).T],
    ids=["slice", "expand", "transpose"],
)
def test_memory_that_an_op_reads_in_two_ways_is_not_overwritten(function):
    (add,) = (it for it in checked(function) if op_name(it) == "add" and info(it).origin.phase == "forward")
    assert info(add).overwrites is None


def test_attention_shares_heads_that_the_model_repeated():
    model, example, loss = build("llama", use_cache=False, num_hidden_layers=1)
    nodes = body(assert_parity(model, DP, example, loss).partition.program(0).graph)
    heads = [shape(argument(it, "key"))[1] for it in nodes if op_name(it).startswith("attention")]
    assert heads == [2, 2]


def test_a_weight_is_gathered_once_in_each_pass_however_often_it_is_used():
    model, example, loss = build("qwen3", num_hidden_layers=1)
    gathers = [
        it
        for it in assert_parity(model, f"{DP}\nfsdp dp", example, loss).plan.collectives()
        if it.kind == "all_gather"
    ]
    assert set(Counter((name, it.phase) for it in gathers for name in it.params).values()) == {1}


def test_recomputing_every_block_at_least_halves_the_activations():
    model, example, loss = build("llama", num_hidden_layers=4)
    kept, recomputed = (
        memory(assert_parity(model, spec, example, loss).partition.program(0), True).activation_bytes
        for spec in (ONE, f"{ONE}\nrecompute model.layers.*")
    )
    assert recomputed <= kept / 2


def test_a_request_for_channels_last_reaches_the_convolution():
    def loss(model, x):
        return model(x.contiguous(memory_format=torch.channels_last)).square().mean()

    program = assert_parity(torch.nn.Conv2d(3, 4, 2), DP, {"x": torch.randn(4, 3, 5, 5)}, loss).programs[0]
    (convolution,) = (it for it in body(program.graph) if op_name(it) == "convolution")
    assert convolution.args[0].kwargs["memory_format"] == torch.channels_last


def test_an_embedding_s_gradient_is_made_in_its_final_dtype():
    model, example, _ = build("mlp", depth=1)
    run = assert_parity(model, f"{ONE}\nprecision compute=bf16 params=bf16", example, tolerance=0.1)
    (table,) = (it for it in body(run.programs[0].graph) if op_name(it) == "embedding_dense_backward")
    assert info(table).type.dtype == torch.float32
