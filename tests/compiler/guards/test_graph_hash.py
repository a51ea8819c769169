"""A graph whose numbers are inputs computes what a trace with other numbers does."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from shardfx.compiler.guards.graph_hash import GraphHash, first_difference, lift_numbers, lifted_ports
from tests.support.traces import custom, run, trace

USES = {
    "arithmetic": lambda y, a: (a - y) * a / (a + 1) + a,
    "scaled sum": lambda y, a: torch.add(y, y.sin(), alpha=a).sub(y.cos(), alpha=a),
    "powers": lambda y, a: (y.abs() + 1) ** a + a**y,
    "clamps": lambda y, a: y.clamp(-a, a) + y.clamp(min=a) + y.clamp_max(a),
    "fills": lambda y, a: y.masked_fill(y > a, a) + torch.full_like(y, a) * torch.where(y < 0, y, a),
    "lerp": lambda y, a: y.lerp(y.sin(), a),
    "dropout": lambda y, a: functional.dropout(y, a),
    "label smoothing": lambda y, a: functional.cross_entropy(y, y.argmax(1), label_smoothing=a),
    "integers": lambda y, a: y * (y.argmax(1, keepdim=True) + int(a * 10) > int(a * 12)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", USES)
def test_lifted_numbers_take_other_values(name, dtype):
    def traced(number):
        model, example = custom(lambda self, x: USES[name](self.a(x), number))
        example = {"x": example["x"].to(dtype)}
        return trace(model.to(dtype), example), model, example

    (first, *_), (second, model, example) = traced(0.25), traced(0.625)
    old, new = GraphHash.of(first), GraphHash.of(second)
    assert old.ops == new.ops and first_difference(old, second).file == __file__
    assert first_difference(new, second) is None
    moved = {site for site, a, b in zip(old.sites, old.numbers, new.numbers, strict=True) if a != b}
    lifted, ports = first, lifted_ports(first.graph, moved)
    lift_numbers(lifted.graph, moved)
    numbers = {port: torch.tensor(new.numbers[at], dtype=kind) for at, (port, kind) in ports.items()}
    lifted = dataclasses.replace(lifted, constants={**lifted.constants, **numbers})
    # The CPU's bf16 kernel rounds `alpha * other` before it adds, and the lifted form does not.
    rounding = {"rtol": 2**-6, "atol": 2**-8} if (name, dtype) == ("scaled sum", torch.bfloat16) else {}
    torch.testing.assert_close(run(lifted, model, example), run(second, model, example), **rounding)
