"""Capture a model, run the captured graph on whole tensors, and compare with eager PyTorch."""

import copy

import torch
from torch import fx, nn

from shardfx.compiler.capture import bind, capture
from shardfx.compiler.capture.precision import precision
from shardfx.compiler.capture.random_ops import drawing_from
from shardfx.compiler.capture.run_model import run_model
from shardfx.compiler.ir.graph import body, info, placeholders
from shardfx.compiler.ops.random import call_key
from shardfx.compiler.spec import parse
from shardfx.passes.prepare.cast_parameters import cast_parameters

CPU = torch.device("cpu")
KEY = call_key(0, 0)


class Custom(nn.Module):
    """Two layers and some state, under any `forward`. The loss is made from what that returns."""

    def __init__(self, function):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(6, 6), nn.Linear(6, 6)
        self.plain = torch.randn(6)
        self.register_buffer("mean", torch.randn(6))
        self.register_buffer("steps", torch.tensor(2))

    def forward(self, x):
        return self.function(self, x).sin().mean()


def custom(function):
    torch.manual_seed(0)
    return Custom(function), {"x": torch.randn(5, 6)}


def trace(model, example, loss=None, mode="train", spec="mesh dp=2 tp=2", device=CPU):
    spec = parse(spec)
    call = bind(model, loss, mode, (), example)
    traced = capture(model, call, loss=loss, spec=spec, mesh=spec.build_mesh(None), device=device)
    cast_parameters(traced.graph, traced.outputs, {name: it.dtype for name, it in model.named_parameters()})
    return traced


def targets(traced):
    return [node.target for node in body(traced.graph)]


def run(traced, model, example, key=KEY):
    """The result, the gradients and the changed buffers."""
    given = {
        "param": dict(model.named_parameters()),
        "buffer": dict(model.named_buffers()),
        "input": bind(model, None, "train", (), example).tensors,
        "constant": traced.constants,
        "key": {"key": key},
    }
    ports = [info(node).port for node in placeholders(traced.graph)]
    with torch.no_grad():
        values = fx.GraphModule({}, traced.graph)(*(given[port.kind][port.name] for port in ports))
    found = {kind: {} for kind in ("result", "grad", "buffer")}
    for port, value in zip(traced.outputs, values, strict=True):
        found[port.kind][port.name] = value
    return traced.rebuild(list(found["result"].values())), found["grad"], found["buffer"]


def assert_matches_eager(model, example, loss=None, mode="train", spec="mesh dp=2 tp=2", **tolerance):
    traced = trace(model, example, loss, mode, spec)
    for node in body(traced.graph):
        assert not getattr(getattr(node.target, "_schema", None), "is_mutable", False), node
    result, grads, buffers = run(traced, model, example)
    buffers = copy.deepcopy(dict(model.named_buffers()) | buffers)
    with drawing_from(KEY), torch.set_grad_enabled(mode == "train"):
        with precision(parse(spec), CPU):
            expected, scalar = run_model(model, loss, bind(model, loss, mode, (), example))
        if mode == "train":
            scalar.backward()
    tolerance = {"rtol": 1e-4, "atol": 1e-5} | tolerance
    torch.testing.assert_close(result, expected, **tolerance)
    expected_grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    torch.testing.assert_close(grads, expected_grads, **tolerance)
    torch.testing.assert_close(buffers, {name: model.get_buffer(name) for name in buffers}, **tolerance)
    return traced
