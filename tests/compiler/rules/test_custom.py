"""Users' rules for their own ops."""

import json
import re
from unittest import mock

import pytest
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry, register_flop_formula

import shardfx
from shardfx.compiler.rules.table import RULES
from tests.support import ranks
from tests.support.simulated import assert_parity, run

SPEC = "mesh dp=2 tp=2\ninput ** (dp, ...)\nparam weight (_, tp)"


@torch.library.custom_op("shardfx_test::product", mutates_args=())
def product(x: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    return x @ weight.T * (1 if scale is None else scale)


@torch.library.custom_op("shardfx_test::product_backward", mutates_args=())
def product_backward(grad: Tensor, x: Tensor) -> Tensor:
    return grad.flatten(0, -2).T @ x.flatten(0, -2)


product.register_fake(lambda x, weight, scale: x.new_empty(*x.shape[:-1], weight.shape[0]))
product_backward.register_fake(lambda grad, x: x.new_empty(grad.shape[-1], x.shape[-1]))
product.register_autograd(
    lambda ctx, grad: (None, product_backward(grad, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)


@pytest.fixture(autouse=True)
def forget_rules():
    yield
    for op in [op for op in RULES if op.namespace == "shardfx_test"]:
        del RULES[op]


def request():
    def loss(model, x):
        return product(x, model.weight, None).square().mean()

    return nn.Linear(7, 4, bias=False), SPEC, {"x": torch.randn(5, 3, 7)}, loss


def test_an_op_without_a_rule_runs_on_full_tensors_and_is_reported():
    assert "product" in {origin.op for origin in assert_parity(*request()).partition.propagated.fallbacks}


def test_strict_refuses_an_op_without_a_rule():
    with pytest.raises(shardfx.CompileError, match=r"(?s)product.*test_custom\.py.*register_rule"):
        run(*request(), strict=True)


@pytest.mark.parametrize("form", ["custom_op", "packet", "overload"])
def test_a_registered_op_is_split(form):
    packet = torch.ops.shardfx_test.product
    op = {"custom_op": product, "packet": packet, "overload": packet.default}[form]
    shardfx.register_rule(op, "... k, n k, n -> ... n", summed="k")
    shardfx.register_rule(product_backward, "... n, ... k -> n k", summed=["..."])
    assert {it.kind for it in assert_parity(*request(), strict=True).plan.collectives()} == {"all_reduce"}


@pytest.mark.parametrize(
    ("rule", "summed", "message"),
    [
        ("m k, n k", "", "one arrow"),
        ("m k, n k -> m n", "", 'a result lacks k; pass summed="k"'),
        ("m k, n k -> m n", "k m", "m is in summed"),
        ("m k, n k -> m j", "k n", "no argument has the dim j"),
        ("m m, n _ -> m n", "", "m names two dims"),
        ("m (k), n k -> m n", "k", r"'\(k\)' is not a name"),
    ],
)
def test_a_wrong_rule_is_refused_at_once(rule, summed, message):
    with pytest.raises(shardfx.CompileError, match=message):
        shardfx.register_rule(product, rule, summed=summed)


def test_a_plain_function_is_refused():
    with pytest.raises(shardfx.CompileError, match="needs an op"):
        shardfx.register_rule(torch.matmul, "m k, k n -> m n", summed="k")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("m k, n k -> m n", r"does not describe shape \[5, 3, 7\]"),
        ("... k -> ... _", "2 tensor operands"),
        ("... k, k n -> ... n", r"factor k cannot be dim 0 of shape \[4, 7\]"),
    ],
)
def test_a_rule_that_does_not_fit_a_call_names_its_line(rule, message):
    shardfx.register_rule(product, rule, summed="k")
    with pytest.raises(shardfx.CompileError, match=rf"test_custom\.py:\d+.*{message}"):
        run(*request())


@torch.library.custom_op("shardfx_test::centered", mutates_args=())
def centered(x: Tensor) -> Tensor:
    return x - x.mean(0)


centered.register_fake(torch.empty_like)


def compile_with_rule(rule):
    shardfx.register_rule(centered, rule)
    shardfx.register_rule(product, "... k, n k, n -> ... n", summed="k")
    shardfx.register_rule(product_backward, "... n, ... k -> n k", summed=["..."])
    model, _, _, loss = request()
    try:
        shardfx.compile(
            model, "mesh dp=1", loss=lambda model, x: loss(model, centered(x)), example=(torch.ones(500, 7),)
        )
    except shardfx.CompileError as error:
        return str(error)


def test_a_false_rule_is_refused_before_a_step_uses_it():
    assert ranks.run(1, compile_with_rule, "_ n -> _ n") == [None]
    assert re.search(
        r"false for .*centered.* the dim m split", ranks.run(1, compile_with_rule, "m n -> m n")[0]
    )


def test_a_plan_names_an_op_of_unknown_cost_until_it_has_a_formula():
    plan = run(*request()).plan
    assert re.search(r"unknown cost.*\n +1 x forward: product in .*\n +1 x backward: product_back", str(plan))
    with mock.patch.dict(flop_registry):
        register_flop_formula(torch.ops.shardfx_test.product)(lambda *args, **kwargs: 1000)
        plan = run(*request()).plan
        assert plan.flops() == 1000
        assert [it.split()[0] for it in json.loads(plan.to_json())["unknown_costs"]] == ["product_backward"]
