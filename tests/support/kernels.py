"""Functions that work through raw pointers, as Triton's and C's do, with the habits of real libraries."""

import ctypes

import numpy as np
import torch
from torch import nn
from torch.autograd import Function


def raw(tensor):
    """The tensor's memory as an array. Like a kernel, this takes for granted that it is contiguous."""
    memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    return np.ctypeslib.as_array(memory).reshape(tuple(tensor.shape))


class Norm(Function):
    """Keeps a view of its input, the weight and a tensor of its own. Its backward overwrites the gradient."""

    @staticmethod
    def forward(ctx, x, weight, eps):
        rows = x.contiguous().view(-1, x.shape[-1])
        y, scale = torch.empty_like(rows), rows.new_empty(len(rows), 1)
        raw(scale)[:] = ((raw(rows) ** 2).mean(-1, keepdims=True) + eps) ** -0.5
        raw(y)[:] = raw(rows) * raw(scale) * raw(weight)
        ctx.save_for_backward(rows, weight, scale)
        ctx.rows = len(rows)
        return y.view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        rows, weight, scale = ctx.saved_tensors
        flat = grad.contiguous().view(ctx.rows, -1)
        normed, weighted = raw(rows) * raw(scale), raw(flat) * raw(weight)
        grad_weight = torch.from_numpy((raw(flat) * normed).sum(0))
        raw(flat)[:] = raw(scale) * (weighted - normed * (weighted * normed).mean(-1, keepdims=True))
        return flat.view(grad.shape), grad_weight, None


class Gate(Function):
    """Its backward overwrites the tensors that forward saved."""

    @staticmethod
    def forward(a, b, factor=2.0):
        y = torch.empty_like(a)
        raw(y)[:] = factor * raw(a) * raw(b)
        return y

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.a, ctx.b, ctx.factor = inputs

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous()
        a, b = raw(ctx.a), raw(ctx.b)
        a[:], b[:] = ctx.factor * raw(grad) * b, ctx.factor * raw(grad) * a
        return ctx.a, ctx.b, None


class Flip(Function):
    """Overwrites a transposed input without `mark_dirty`. It also returns None, and merges two dims."""

    @staticmethod
    def forward(ctx, x):
        raw(x.mT)[:] *= -1
        return x.mT.mT, None, x.sum(1).flatten()

    @staticmethod
    def backward(ctx, grad, nothing, grad_sums):
        return -grad - grad_sums.view(len(grad), 1, -1)


class PositiveSquares(Function):
    """A loss that reads values, keeps a tensor whose shape depends on them, and has its gradient ready."""

    @staticmethod
    def forward(ctx, x):
        ctx.places, ctx.shape = (x.flatten() > 0).nonzero()[:, 0], x.shape
        ctx.values = x.flatten()[ctx.places]
        return ctx.values.square().sum()

    @staticmethod
    def backward(ctx, grad):
        return (
            grad.new_zeros(ctx.shape.numel()).index_put([ctx.places], ctx.values * 2 * grad).view(ctx.shape)
        )


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(width) + 0.5)
        self.gate, self.up, self.down = nn.Linear(width, 10), nn.Linear(width, 10), nn.Linear(10, width)

    def forward(self, x):
        h = Norm.apply(x, self.scale, 1e-3)
        return x + self.down(Flip.apply(Gate.apply(self.gate(h), self.up(h)).mT)[0].mT)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.layers = nn.Linear(3, 6), nn.Sequential(Block(6), Block(6))

    def forward(self, x):
        return PositiveSquares.apply(self.layers(self.embed(x)) / 8)
