"""A parameter's or buffer's class and attributes act in the step as they do in eager PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import shardfx
from tests.support import ranks

FSDP = "mesh dp=2\ninput ** (dp, ...)\nfsdp dp\n"


class Packed(nn.Parameter):
    def unpack(self):
        return self.float() * self._scale


class Decoding:
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if func is functional.linear:
                return func(args[0], args[1].float() * args[1]._scale)
            return func(*args, **kwargs or {})


class DecodingParameter(Decoding, nn.Parameter):
    pass


class DecodingTensor(Decoding, torch.Tensor):
    pass


class Layer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.adapter, values = nn.Linear(6, 4), torch.randint(-100, 100, (4, 6), dtype=torch.int8)
        if kind == "buffer":
            self.register_buffer("weight", values.as_subclass(DecodingTensor))
        elif kind == "trained":
            self.weight = DecodingParameter(values.float())
        else:
            classes = {"attribute": nn.Parameter, "method": Packed, "frozen": DecodingParameter}
            self.weight = classes[kind](values, requires_grad=False)
        self.kind, self.weight._scale = kind, torch.rand(4, 1) / 100

    def forward(self, x):
        weight = self.weight
        if isinstance(weight, Packed):
            weight = weight.unpack()
        elif self.kind == "attribute":
            weight = weight * getattr(weight, "_scale", 1.0)
        return (functional.linear(x, weight) + self.adapter(x)).square().mean()


def two_steps(kind):
    eager, model, x = Layer(kind), Layer(kind), torch.randn(4, 6)
    assert shardfx.verify(model, FSDP, example=(x,)).ok
    sharded = shardfx.compile(model, FSDP)
    for _ in range(2):
        expected = eager(x)
        expected.backward()
        found = sharded.forward_backward(x), sharded.full_grads()
        torch.testing.assert_close(
            found, (expected, {name: it.grad for name, it in eager.named_parameters()})
        )
        model.weight._scale = eager.weight._scale = eager.weight._scale * 2


@pytest.mark.parametrize("kind", ["attribute", "method", "frozen", "trained", "buffer"])
def test_a_weight_that_carries_its_scale(kind):
    ranks.run(2, two_steps, kind)


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def test_classes_that_a_trace_cannot_follow_are_refused():
    model, x = Layer("attribute"), torch.randn(4, 6)
    with pytest.raises(shardfx.CompileError, match=r"input x is a DecodingTensor.*as_subclass"):
        shardfx.plan(model, FSDP, example=(x.as_subclass(DecodingTensor),))
    model.register_buffer("table", torch.Tensor._make_wrapper_subclass(Wrapper, (3,)))
    with pytest.raises(shardfx.CompileError, match="table is a Wrapper"):
        shardfx.plan(model, FSDP, example=(x,))
