"""What a model may do with a size that varies, and which sizes its trace then serves."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from shardfx import CompileError
from shardfx.shapes.guards import Dim
from tests.support.varying import Varying

SEQ = Dim("x", 1)


def scales(x):
    return x * x.shape[1] + x / math.prod(x.shape[:2]) + x * x.shape[1] ** -0.5 + x.var(1, keepdim=True)


def shifts_in_place(x):
    y = x.clone()
    y[:, 1:] = x[:, :-1]
    return y + x[:, -1:]


def resamples(x):
    return functional.interpolate(functional.avg_pool1d(x.mT, 2), scale_factor=1.5, mode="linear")


def drops(x):
    return functional.dropout(x, 0.5)


def branches_on_the_size(x):
    return x.tanh() if x.shape[1] > 10 else x.sin()


def branches_on_positions(x):
    return x.tanh() if (torch.arange(x.shape[1]) + torch.tensor(1)).max() > 10 else x.sin()


def loops(x):
    return sum(x[:, at] * at for at in range(x.shape[1]))


def reads_the_last_position(x):
    return x * torch.arange(x.shape[1]).max().item()


def reads_what_a_view_wrote(x):
    count = torch.zeros(2)
    count[1:].add_(x.shape[1])
    return x * 2 if count.sum() > 8 else x


def checked(function, lengths):
    ours = Varying(
        nn.Linear(3, 4), "mesh cp=2\ninput x (_, cp, _)", lambda model, x: function(model(x)).mean()
    )
    ours.seen({"x": torch.empty(2, 99, 3)})
    for length in lengths:
        ours.check({"x": torch.randn(2, length, 3)})
    return ours


@pytest.mark.parametrize("function", [scales, shifts_in_place, resamples, drops])
def test_one_trace_serves_all_lengths(function):
    # torch 2.11 asks whether pooling leaves a remainder, so odd and even lengths have a trace each.
    traces = 2 if function is resamples and torch.__version__.startswith("2.11.") else 1
    assert len(checked(function, [8, 7, 13, 40]).steps) == traces


@pytest.mark.parametrize("function", [branches_on_the_size, branches_on_positions])
def test_a_branch_on_the_length_gets_a_trace_for_each_side(function):
    assert len(checked(function, [8, 10, 11, 4, 30]).steps) == 2


@pytest.mark.parametrize("function", [loops, reads_the_last_position, reads_what_a_view_wrote])
def test_code_that_needs_the_very_length_gets_a_trace_for_each_and_is_named(function):
    ours = checked(function, [8, 9, 8])
    file, _, line = ours.pinned[SEQ].rpartition(":")
    assert len(ours.steps) == 2 and file == __file__
    assert 0 < int(line) - function.__code__.co_firstlineno <= 3


def test_a_model_that_tells_a_symbol_from_an_int_is_not_traced_on_symbols():
    with pytest.raises(CompileError, match="does something else when a size is not a plain int"):
        checked(lambda x: x * (x.shape[1] if isinstance(x.shape[1], int) else 1), [8])


def test_a_length_with_a_factor_can_be_split_along_the_rest():
    def patches(x):
        return x.reshape(2, -1, 4 * 4).softmax(-1).square()

    ours = checked(patches, [8, 12, 40])
    assert len(ours.steps) == 1


def test_sizes_in_the_result_are_those_of_each_call():
    def loss(model, x):
        return model(x).mean(), {"tokens": x[..., 0].numel(), "shape": x.shape, "half": x.shape[1] / 2}

    ours = Varying(nn.Linear(3, 4), "mesh dp=2\ninput x (dp, ...)", loss).seen({"x": torch.empty(2, 99, 3)})
    for length in (5, 8):
        aux = ours.check({"x": torch.randn(2, length, 3)}).result[1]
        assert aux == {"tokens": 2 * length, "shape": (2, length, 3), "half": length / 2}
    assert len(ours.steps) == 1
