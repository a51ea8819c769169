"""A third-party kernel and a 4-bit layer in the step, beside plain PyTorch."""

from __future__ import annotations

import copy
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import shardfx
from benchmarks.gpu_check.check import Check, Run, Setup
from benchmarks.gpu_check.training import FSDP


def _multiply_(target: Tensor, other: Tensor) -> Tensor:
    if target.is_cuda:
        from benchmarks.gpu_check.triton_kernel import multiply_

        multiply_(target, other)
    else:
        target.detach().numpy()[:] *= other.detach().numpy()
    return target


class _Square(torch.autograd.Function):
    """Its backward overwrites the gradient that it is given, as Liger's do."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _multiply_(x.clone(), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return 2 * _multiply_(grad.contiguous(), *ctx.saved_tensors)


def _loss(model: nn.Sequential, x: Tensor, square: Any = _Square.apply) -> Tensor:
    hidden = model[0](x)
    # The residual shares that gradient, so it shows whether shardfx has noticed the write.
    return model[1](hidden + square(hidden)).square().mean()


def raw_kernel(run: Run) -> None:
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 8)).to(run.device)
    sharded = shardfx.compile(copy.deepcopy(reference), FSDP, loss=_loss, per_rank=True, device=run.device)
    for rows in (4, 6, 9):
        x = torch.randn(rows, 16).to(run.device)
        sharded.forward_backward(x)
        _loss(reference, x, torch.square).backward()
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    run.expect_close("three sizes", sharded.full_grads(), expected, 1e-4)


def four_bit_layer(run: Run) -> None:
    from bitsandbytes.nn import LinearNF4

    def build() -> nn.Module:
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(16, 128), LinearNF4(128, 256, bias=False)).to(run.device)

    reference, x = build(), torch.randn(4, 16).to(run.device)
    sharded = shardfx.compile(build(), FSDP, local_inputs=True, autograd=True, device=run.device)
    for model in (reference, sharded):
        model(x).square().mean().backward()
    run.expect_close("one step", sharded.full_grads(), {"0.weight": reference[0].weight.grad}, 1e-4)


def checks(setup: Setup) -> list[Check]:
    quantized = [Check("a 4-bit layer", four_bit_layer)] if find_spec("bitsandbytes") else []
    return [Check("a raw Triton kernel", raw_kernel), *quantized]
