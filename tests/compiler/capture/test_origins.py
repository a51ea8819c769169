"""Every node knows its place in the model, and constraints stand where the user put them."""

import functools
import inspect
import linecache

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardfx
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


class Inherits(nn.Sequential):
    def forward(self, x, again=True):
        return self.forward(x, again=False) if again else super().forward(x).cos()


class Decorated(nn.Sequential):
    @torch.enable_grad()
    def forward(self, x):
        return super().forward(x).cos()


class Renamed(nn.Sequential):
    def compute(self, x):
        return super().forward(x).cos()

    forward = compute


def with_closure(*layers):
    module = nn.Sequential(*layers)
    module.forward = lambda x: layers[0](x).cos()
    return module


def as_accelerate_does(*layers):
    module = Decorated(*layers)
    module.old_forward = module.forward
    wrapper = functools.partial(lambda module, x: module.old_forward(x).sin(), module)
    module.forward = functools.update_wrapper(wrapper, module.old_forward)
    return module


def calling(function, kind=Inherits):
    model, example = custom(function)
    model.a = kind(nn.Linear(6, 6))
    return model, example


def places(traced):
    return [(node.target, info(node).origin.phase, info(node).origin.modules) for node in body(traced.graph)]


OUTPUT = "mesh dp=2\noutput a (dp, _)"


@pytest.mark.parametrize(
    "kind", [nn.Sequential, Inherits, Decorated, Renamed, with_closure, as_accelerate_does]
)
@pytest.mark.parametrize("spec", ["mesh dp=2", OUTPUT], ids=["plain", "output"])
@pytest.mark.parametrize(
    "run", [lambda f, x: f(x), functools.partial(checkpoint, use_reentrant=False)], ids=["once", "checkpoint"]
)
def test_calling_forward_enters_the_module_once(kind, spec, run):
    expected = places(trace(*calling(lambda self, x: run(self.a, self.b(x)), kind), spec=spec))
    model, example = calling(lambda self, x: run(self.a.forward, self.b(x)), kind)
    before = dict(vars(model.a))
    traced = assert_matches_eager(model, example, spec=spec)
    assert places(traced) == expected and vars(model.a) == before and not traced.writes
    assert {modules for _, _, modules in expected} <= {(), ("b",), ("a",), ("a", "a.0")}
    assert [target for target, _, _ in expected].count(CONSTRAIN) == (2 if spec == OUTPUT else 0)


def test_calling_forward_runs_no_hook_of_the_user_s_and_keeps_its_signature():
    def function(self, x):
        assert list(inspect.signature(self.a.forward).parameters) == ["x", "again"]
        assert self.a.forward.__self__ is self.a
        return self.a.forward(x)

    model, example = calling(function)
    model.a.register_forward_pre_hook(lambda *_: 1 / 0)
    model.a.register_forward_hook(lambda *_: 1 / 0)
    assert assert_matches_eager(model, example, spec=OUTPUT).constraints


@pytest.mark.parametrize("kind", [Inherits, with_closure])
def test_a_wrong_layout_for_a_direct_call_is_refused_and_leaves_the_model_as_it_was(kind):
    model, example = calling(lambda self, x: self.a.forward(x), kind)
    before = dict(vars(model.a))
    with pytest.raises(shardfx.SpecError):
        trace(model, example, spec="mesh dp=2\noutput a (dp, _, _)")
    assert vars(model.a) == before and not model.a._forward_hooks


def test_a_stored_forward_enters_its_module_and_refuses_an_output_statement():
    model, example = calling(lambda self, x: self.stored(x))
    model.stored = model.a.forward
    assert {modules for _, _, modules in places(trace(model, example))} == {(), ("a",), ("a", "a.0")}
    with pytest.raises(shardfx.CompileError, match="forward of a through its class or a method"):
        trace(model, example, spec=OUTPUT)


@pytest.mark.parametrize(
    "statements",
    [
        "mesh dp=1\nrecompute *",
        "mesh dp=1\noffload activations *",
        "mesh pp=2\npipeline pp\nmicrobatches 2",
        "mesh tp=2\ntensor tp",
    ],
)
def test_a_plan_is_the_same_if_the_layers_are_called_through_forward(statements):
    class Layer(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x.sin())

    def plan(callee):
        def loss(layers, x):
            return functools.reduce(lambda x, layer: callee(layer)(x), layers, x).sum()

        with torch.device("meta"):
            layers = (Layer(nn.Linear(2048, 4096), nn.GELU(), nn.Linear(4096, 2048)) for _ in range(4))
            model, x = nn.ModuleList(layers), torch.zeros(2, 2048, 2048)
        return str(shardfx.plan(model, statements, loss=loss, example=(x,)))

    assert plan(lambda layer: layer.forward) == plan(lambda layer: layer)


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
