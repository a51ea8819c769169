"""Runs a piece of a training script on a plain model and on a sharded one, to compare what it gives."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import shardfx

DDP = "mesh dp=*\ninput ** (dp, ...)"
FSDP = DDP + "\nfsdp dp"
PIPELINE = "mesh pp=2\nmicrobatches 2\npipeline pp"
PIPELINE_FSDP = "mesh pp=2 dp=2\ninput ** (dp, ...)\nfsdp dp\nmicrobatches 2\npipeline pp"
FSDP_TP = "mesh dp=2 tp=2\ninput ** (dp, ...)\nfsdp dp\nparam 0.* (tp, ...)\nparam 2.weight (_, tp)"


def values(*shape, seed=1):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


X, Y = values(4, 6), values(4, 1, seed=2)


def network():
    """No size divides, and the last bias leaves some ranks nothing."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 5), nn.Tanh(), nn.Linear(5, 1))


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def compiled(spec, model=None, **options):
    model = model or network()
    return model, shardfx.compile(model, spec, **{"loss": mse, "example": (X, Y), "timeout": 60, **options})


@torch.no_grad()
def plain(value):
    return tree_map_only(torch.Tensor, lambda it: getattr(it, "full_tensor", it.clone)().detach(), value)


def check(spec, habits):
    """Each `habit(model, backward)` must give, and leave in the weights and gradients, what it does alone."""
    model, sharded = compiled(spec)
    start = network()
    for habit in habits:
        reference = copy.deepcopy(start)
        sharded.load_state_dict(start.state_dict())
        sharded.zero_grad()
        torch.manual_seed(3)
        expected = plain(habit(reference, lambda it=reference: mse(it, X, Y).backward()))
        torch.manual_seed(3)
        found = plain(habit(model, lambda: sharded.forward_backward(X, Y)))
        gradients = {name: it.grad for name, it in reference.named_parameters()}
        torch.testing.assert_close(
            (found, sharded.full_state_dict(), sharded.full_grads(), sharded.evaluate(X, Y)),
            (expected, dict(reference.state_dict()), gradients, mse(reference, X, Y)),
            rtol=1e-4,
            atol=1e-5,
            equal_nan=True,
            msg=lambda text, habit=habit: f"{getattr(habit, '__name__', habit)}: {text}",
        )
