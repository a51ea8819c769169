"""Trains a model on real ranks through the public API, and compares with one process."""

import contextlib
import functools
import os
from unittest import mock

import torch
import torch.distributed as dist

import shardfx
from tests.support import ranks

# With its usual eps, Adam would blow the rounding errors of a zero gradient up to the size of a step.
ADAMW = functools.partial(torch.optim.AdamW, lr=1e-2, eps=1e-3, weight_decay=0.1, fused=True)


def check(make, spec, world_size, *, transport="", optimizer=ADAMW, steps=2, **options):
    """Assert that every rank has one process's loss, gradients, buffers and weights, at each of `steps`.

    `make()` gives `(model, example kwargs, loss or None)`, the same each time. It is pickled, so it must be a
    module-level function or a `functools.partial` of one. `transport="native"` runs NCCL's lowering over
    Gloo. `options` go to `shardfx.compile`.
    """
    expected = train_alone(make, optimizer, steps)
    found = ranks.run(world_size, train_sharded, make, spec, transport, optimizer, steps, options)
    for rank, history in enumerate(found):
        assert_close(history, expected, f"rank {rank}")
    # Replicas that differed by a bit would drift apart.
    for history in found[1:]:
        torch.testing.assert_close(
            [step["loss"] for step in history], [step["loss"] for step in found[0]], rtol=0, atol=0
        )
    return found


def assert_close(found, expected, where=""):
    """For tensors, Nones, and lists and dicts of them. fp32 may differ by summation order."""
    if isinstance(expected, dict):
        assert list(found) == list(expected), f"{where}: the keys differ"
        for key in expected:
            assert_close(found[key], expected[key], f"{where} {key}")
    elif isinstance(expected, list | tuple):
        for index, (own, other) in enumerate(zip(found, expected, strict=True)):
            assert_close(own, other, f"{where} [{index}]")
    elif expected is None or found is None:
        assert found is expected, f"{where}: only one is None"
    else:
        relative = 3e-2 if expected.dtype.itemsize == 2 else 1e-4
        scale = float(expected.detach().abs().max()) if expected.numel() else 0.0
        tolerance = {"rtol": relative, "atol": max(relative * scale / 5, 2e-6)}
        exact = {"rtol": 0, "atol": 0}
        torch.testing.assert_close(
            found,
            expected,
            **(tolerance if expected.is_floating_point() else exact),
            msg=lambda text: f"{where}: {text}",
        )


def eager_loss(model, loss, example):
    output = loss(model, **example) if loss else model(**example)
    return output if isinstance(output, torch.Tensor) else output.loss


def gradients(model):
    return {name: None if p.grad is None else p.grad.clone() for name, p in model.named_parameters()}


def train_alone(make, optimizer=ADAMW, steps=2):
    model, example, loss = make()
    optimizer, history = optimizer(model.parameters()), []
    for _ in range(steps):
        value = eager_loss(model, loss, example)
        value.backward()
        history.append({"loss": value.detach(), "grads": gradients(model)})
        optimizer.step()
        optimizer.zero_grad()
        history[-1]["state"] = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    return history


@contextlib.contextmanager
def unwritten_memory_as_nan():
    """In deterministic mode, torch fills what `empty` gives."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@unwritten_memory_as_nan()
def train_sharded(make, spec, transport, optimizer, steps, options):
    model, example, loss = make()
    if dist.get_rank():
        # Training must start from rank 0's values.
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor.is_floating_point():
                tensor.data = tensor.data + 1
    sharded = compile_over(transport, model, spec, loss=loss, example=example, **options)
    optimizer, history = optimizer(sharded.parameters()), []
    for _ in range(steps):
        history.append({"loss": sharded.forward_backward(**example), "grads": sharded.full_grads()})
        optimizer.step()
        optimizer.zero_grad()
        history[-1]["state"] = sharded.full_state_dict()
    return history


def compile_over(transport, model, spec, **options):
    with mock.patch.dict(os.environ, SHARDFX_TRANSPORT=transport):
        return shardfx.compile(model, spec, **{"device": "cpu", "timeout": 100.0, **options})
