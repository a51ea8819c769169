"""A remembered result of a fake op must equal a new one, in its sizes, its memory and its guards."""

import pytest
import torch

from shardfx.compiler.capture.fake_results import FakeResults
from shardfx.compiler.torch_private import (
    ShapeEnvironment,
    gradient_accumulator,
    pointerless_fake_mode,
    storage_id,
    symbolic_settings,
)

aten = torch.ops.aten
CALLS = {
    "needs equal sizes": lambda x, y: (aten.add.Tensor, (x, y)),
    "needs a multiple": lambda x, y: (aten.view.default, (x, [2, -1, 3])),
    "compares with a bound": lambda x, y: (aten.slice.Tensor, (x, 0, 1, 4)),
    "gives views": lambda x, y: (aten.split.Tensor, (x, 2, 1)),
    "gives several": lambda x, y: (aten.native_layer_norm.default, (x, [3], None, None, 1e-5)),
}


def traced(make_call, remembering):
    environment = ShapeEnvironment(lambda symbol: None)
    mode = pointerless_fake_mode(environment)
    results = FakeResults(mode, torch.device("cpu"), environment)
    with symbolic_settings(), mode:
        x, y = (torch.empty(environment.symbol(6), 3) for _ in range(2))
        op, args = make_call(x, y)
        outcomes = []
        for _ in range(3):
            result = results.call(op, args, {}) if remembering else op(*args)
            for part in result if isinstance(result, list | tuple) else [result]:
                geometry = repr((part.shape, part.stride(), part.storage_offset(), part.dtype))
                outcomes.append((geometry, storage_id(part) == storage_id(x), set(environment.assumptions())))
    assert gradient_accumulator(x.requires_grad_()).variable is x
    return outcomes


@pytest.mark.parametrize("name", CALLS)
def test_a_second_trace_gets_the_same_results_and_guards(name):
    expected = traced(CALLS[name], remembering=False)
    assert [traced(CALLS[name], remembering=True) for _ in range(2)] == [expected] * 2
