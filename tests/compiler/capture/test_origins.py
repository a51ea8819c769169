"""Every node knows its place in the model, and constraints stand where the user put them."""

import linecache

import pytest
import torch

from shardfx.compiler.capture import constrain, expand
from shardfx.compiler.ir.constraint import CONSTRAIN
from shardfx.compiler.ir.graph import body, info, op_name, outputs, placeholders, shape
from tests.support.models import build
from tests.support.traces import assert_matches_eager, custom, trace


@pytest.mark.parametrize("name", ["mlp", "resnet"])
def test_every_backward_node_has_the_place_of_a_forward_op(name):
    origins = [info(node).origin for node in body(trace(*build(name)).graph)]
    forward = [origin for origin in origins if origin.phase == "forward"]
    assert [origin.position for origin in forward] == sorted(origin.position for origin in forward)
    assert all(origin.file and origin.line and origin.position for origin in origins)
    assert {origin.modules for origin in origins} == {origin.modules for origin in forward}


def test_a_gradient_comes_from_its_parameters_module_and_line():
    traced = trace(*build("mlp"))
    for port, node in zip(traced.outputs[1:], outputs(traced.graph)[1:], strict=True):
        origin, module = info(node).origin, port.name.rpartition(".")[0]
        assert (origin.phase, origin.module) == ("backward", module)
        assert f"self.{module.rpartition('.')[2]}(" in linecache.getline(origin.file, origin.line)
    assert info(outputs(traced.graph)[4]).origin.modules == ("layers.0", "layers.0.up")


def test_constraints_hold_values_and_gradients():
    def loss(model, input_ids, labels):
        return model(constrain(input_ids, "((dp, tp), ...)"), labels)

    model, example, _ = build("mlp")
    traced = assert_matches_eager(model, example, loss, spec="mesh dp=2 tp=2\noutput layers.* (dp, tp, _)")
    found = [
        (info(node).origin.phase, info(node).origin.module, traced.constraints[node.args[1]])
        for node in body(traced.graph)
        if node.target is CONSTRAIN
    ]
    rows = (("dp",), ("tp",), ())
    assert found == [
        ("forward", "", (("dp", "tp"), ())),
        *[("forward", f"layers.{index}", rows) for index in (0, 1)],
        *[("backward", f"layers.{index}", rows) for index in (1, 0)],
    ]


def test_constrain_does_nothing_outside_a_compile():
    x = torch.ones(2)
    assert constrain(x, "(dp)") is x


def test_expand_gives_a_functional_graph_and_caches_it():
    def addmm(bias, x, weight):
        return (x @ weight).add_(bias)

    traced = trace(*custom(lambda self, x: self.b(self.a(x))))
    first, second = (node for node in body(traced.graph) if op_name(node) == "addmm")
    graph = expand(addmm, first)
    assert [op_name(node) for node in body(graph)] == ["mm", "add"]
    assert [shape(node) for node in placeholders(graph) + outputs(graph)] == [(6,), (5, 6), (6, 6), (5, 6)]
    assert expand(addmm, second) is graph
    assert expand(lambda *args: NotImplemented, first) is None
