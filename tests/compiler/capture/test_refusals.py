"""What cannot be traced is refused at the user's line, and the model is left as it was."""

import ctypes
import random

import numpy as np
import pytest
import torch
from torch import nn

from shardfx.compiler.capture import constrain
from shardfx.compiler.errors import CompileError, SpecError
from tests.support.models import build
from tests.support.traces import custom, trace

CASES = {}
OUTSIDER = torch.ones(6, requires_grad=True)
CALLS = 0


def refused(message):
    """The line marked `# here` must be the one that the error shows."""

    def add(function):
        CASES[function.__name__] = function, message
        return function

    return add


@refused("takes a tensor's address")
def kernel_on_raw_pointers(self, x):
    y = torch.zeros_like(self.a(x))
    ctypes.memmove(y.data_ptr(), x.data_ptr(), x.nbytes)  # here
    return y


@refused("Cannot access data pointer")
def kernel_on_a_storage(self, x):
    ctypes.memset(x.clone().untyped_storage().data_ptr(), 0, x.nbytes)  # here
    return self.a(x)


@refused("reads the value of a tensor")
def branch(self, x):
    y = self.a(x)
    if y.sum() > 0:  # here
        y = y * 2
    return y


@refused("reads the value of a tensor")
def branch_on_a_draw_and_an_input(self, x):
    return x if torch.rand(()) < x.mean() else self.a(x)  # here


@refused("reads the value of a tensor")
def branch_on_a_constant_that_an_input_overwrote(self, x):
    flags = torch.zeros(2)
    flags[0] = x[0, 0]
    return self.a(x) * flags.sum().item()  # here


@refused("shape that index gives depends on the values")
def boolean_index(self, x):
    return self.a(x)[x > 0]  # here


@refused("different dtypes, torch.float32 and torch.float64")
def mixed_dtypes(self, x):
    return self.a(x.double())  # here


@refused("Python's random")
def python_random(self, x):
    y = self.a(x)
    skip = random.random() < 0.5  # here
    return y if skip else self.b(y)


@refused("numpy's random")
def numpy_random(self, x):
    scale = np.random.rand()  # here
    return self.a(x) * scale


@refused(r"draws from 0\.generator")
def own_python_generator(self, x):
    scale = self.generator.random()  # here
    return self.a(x) * scale


@refused("computes something else on each call")
def unseeded_generator(self, x):
    y = self.a(x)
    return y * np.random.default_rng().random()  # here


@refused("cond takes functions")
def higher_order_op(self, x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (self.a(x),))  # here


@refused("moves or casts a module")
def moved_module(self, x):
    return self.a.to(x.device)(x)  # here


@refused("sparse=False")
def sparse_gradient(self, x):
    return nn.functional.embedding(x.argmax(1), self.a.weight, sparse=True)  # here


@refused(r"changes 0\.count on every call")
def counter(self, x):
    y = self.a(x)
    self.count += 1  # here
    return y


@refused(r"changes 0\.array on every call")
def numpy_counter(self, x):
    self.array[0] += 1  # here
    return self.a(x)


@refused("changes CALLS")
def global_counter(self, x):
    global CALLS
    CALLS += 1  # here
    return self.a(x)


@refused(r"0\.history on every call")
def growing_list(self, x):
    self.history.append(x)  # here
    return self.a(x)


@refused(r"sets 0\.hidden, which makes the next call")
def carried_tensor(self, x):
    y = self.a(x + getattr(self, "hidden", 0))
    self.hidden = y.detach()  # here
    return y


@refused(r"sets 0\.count, which makes the next call")
def first_call_only(self, x):
    if not self.count:
        self.mean.copy_(x.mean(0))
        self.count = 1  # here
    return self.a(x - self.mean)


@refused(r"sets 0\.tally, which makes the next call")
def counter_in_a_cached_tensor(self, x):
    if not hasattr(self, "tally"):
        self.tally = torch.zeros(6)  # here
    self.tally[0] += 1
    return self.a(x * self.tally)


@refused(r"gives 0\.mean a new shape")
def reshaped_buffer(self, x):
    self.mean = x * 2  # here
    return self.a(x)


@refused(r"gives 0\.late a new shape or dtype, or registers it")
def late_parameter(self, x):
    if not hasattr(self, "late"):
        self.late = nn.Parameter(torch.ones(6))  # here
    return self.a(x) * self.late


@refused("register_buffer")
def unregistered_state(self, x):
    self.plain.add_(1)  # here
    return self.a(x)


@refused("not one of the model's parameters")
def unregistered_trainable(self, x):
    return self.a(x) * OUTSIDER  # here


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        return x * scale  # here


@refused("not one of the model's parameters")
def unregistered_trainable_in_a_function(self, x):
    return Scale.apply(self.a(x), OUTSIDER)


@refused("changes the input x in place")
def input_write(self, x):
    x[0] = 0  # here
    return self.a(x)


@refused(r"changes the parameter 0\.a\.weight in place")
def parameter_write(self, x):
    self.a.weight.data.mul_(2)  # here
    return self.a(x)


@refused("random op poisson")
def uncovered_random_op(self, x):
    return self.a(torch.poisson(x.abs()))  # here


@refused("its own generator")
def own_torch_generator(self, x):
    return self.a(x) + torch.rand(6, generator=torch.Generator())  # here


@refused("seeds torch's generator")
def reseeding(self, x):
    torch.default_generator.manual_seed(3)
    return self.a(x) + torch.rand(6)  # here


@refused("constrain cannot use this layout")
def unknown_axis(self, x):
    return constrain(self.a(x), "(dp, cp)")  # here


@refused("constrain cannot use this layout")
def short_layout(self, x):
    return constrain(self.a(x), "(dp)")  # here


@refused("changed in place across a constrain")
def write_through_a_constraint(self, x):
    y = self.a(x)
    constrain(y, "(dp, _)").add_(1)
    return y * 2  # here


@refused("tracing raised RuntimeError")
def ordinary_mistake(self, x):
    return self.a(x.T)  # here


@pytest.mark.parametrize("name", CASES)
def test_refusal_names_the_module_and_line_and_leaves_the_model(name):
    function, message = CASES[name]
    inner, example = custom(function)
    inner.count, inner.history, inner.generator = 0, [], random.Random(0)
    inner.array = np.zeros(2)
    model, parameters = nn.Sequential(inner), list(inner.parameters())
    with pytest.raises(CompileError, match=message) as caught:
        trace(model, example, lambda model, x: model(x))
    assert caught.type is CompileError
    place, source, fix, *_ = str(caught.value).splitlines()
    assert place.startswith(f"{__file__}:") and ": in 0" in place
    assert source.endswith("# here") and fix
    assert (inner.count, inner.history, inner.array[0], OUTSIDER.grad) == (0, [], 0, None)
    assert list(map(id, inner.parameters())) == list(map(id, parameters))


@pytest.mark.parametrize("method", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_parameter_is_refused(method):
    model, example = custom(lambda self, x: self.a(x))
    getattr(model.a.bias, method)(lambda grad: None)
    with pytest.raises(CompileError, match=r"a\.bias has a tensor hook"):
        trace(model, example)


def test_an_input_that_requires_a_gradient_is_refused():
    model, example = custom(lambda self, x: self.a(x))
    with pytest.raises(CompileError, match="input x requires a gradient"):
        trace(model, {"x": example["x"].requires_grad_()})


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (None, r"output is a tensor of shape \[5, 3\], which is not a scalar loss\n.*loss="),
        (lambda model, input: model(input).sum(0), r"gives a tensor of shape \[3\], which is not a scalar"),
        (lambda output, input, labels: None, r"called as loss\(model, "),
        (lambda model, input: 1.0, "gives a float"),
        (lambda model, input: input.sum(), "depends on no trainable parameter"),
    ],
)
def test_a_loss_must_be_a_scalar_that_can_train(loss, message):
    with pytest.raises(CompileError, match=message):
        trace(nn.Linear(6, 3), {"input": torch.randn(5, 6)}, loss)


def test_a_cache_that_the_call_would_fill_is_refused_and_stays_empty():
    from transformers import DynamicCache

    model, example, _ = build("gpt2", n_layer=1)
    cache = DynamicCache()
    with pytest.raises(CompileError, match="input past_key_values"):
        trace(model, example | {"past_key_values": cache})
    assert cache.get_seq_length() == 0


def test_a_lazy_module_is_refused():
    with pytest.raises(CompileError, match="Call the model once"):
        trace(nn.LazyLinear(1), {"input": torch.randn(1, 6)})


def test_an_output_statement_that_names_no_module_suggests_one():
    with pytest.raises(SpecError, match=r"nearest names are a, b"):
        trace(*custom(lambda self, x: self.a(x)), spec="mesh dp=2\noutput aa (dp, _)")
