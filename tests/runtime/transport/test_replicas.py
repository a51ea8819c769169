"""Gradients that differ by rounding between ranks, as they would on GPUs."""

import torch
import torch.distributed as dist

import shardfx
from shardfx.runtime.transport.replicas import Replicas
from tests.support import ranks
from tests.support.models import build
from tests.support.specs import TP


def unify_rounded():
    model, example, _ = build("mlp")
    sharded = shardfx.compile(model, "mesh tp=2\n" + TP["mlp"], example=example)
    program, generator = (
        sharded._steps.latest["train"].program,
        torch.Generator().manual_seed(dist.get_rank()),
    )
    sharded.forward_backward(**example)
    exact = {name: parameter.grad.to_local() for name, parameter in sharded.named_parameters()}
    numbers = {port.name: at for port, at in zip(program.outputs, program.results, strict=True)}
    values = [None] * program.value_count
    for name, gradient in exact.items():
        values[numbers[name]] = gradient * (1 + 1e-6 * torch.randn(gradient.shape, generator=generator))
    Replicas(program, sharded._world).unify(values)
    torch.testing.assert_close({name: values[numbers[name]] for name in exact}, exact, rtol=1e-5, atol=0)
    whole = [name for name, parameter in sharded.named_parameters() if parameter.placements[0].is_replicate()]
    return {name: values[numbers[name]] for name in whole}


def test_copies_become_equal_to_the_bit_and_shards_keep_their_values():
    first, second = ranks.run(2, unify_rounded)
    assert "embed.weight" in first and "layers.0.up.weight" not in first
    torch.testing.assert_close(first, second, rtol=0, atol=0)
