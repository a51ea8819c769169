"""A write that differs between ranks raises on all of them, and one that does no harm passes."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfx
from shardfx.runtime.cluster import consistency, world
from tests.support import ranks
from tests.support.habits import DDP, FSDP, PIPELINE, X, Y, compiled, network, values


def on_rank_0(write):
    return lambda model, optimizer: write(model, optimizer) if dist.get_rank() == 0 else None


def own_number():
    return 1.0 + dist.get_rank()


def accumulate_twice(model, optimizer):
    if dist.get_rank() == 0:
        optimizer.zero_grad()
    model.sharded.forward_backward(X, Y)


FAULTS = {
    "zeros_": on_rank_0(lambda model, _: nn.init.zeros_(model[2].weight)),
    "data": on_rank_0(lambda model, _: setattr(model[0].weight, "data", model[0].weight.data * 2)),
    "rate": on_rank_0(lambda _, optimizer: optimizer.param_groups[0].update(lr=0.5)),
    "state": on_rank_0(lambda model, optimizer: optimizer.state[model[0].weight]["exp_avg"].zero_()),
    "zero_grad": accumulate_twice,
    "0-d tensor": lambda model, _: model[0].weight.grad.div_(torch.tensor(own_number())),
    "new gradient": lambda model, _: setattr(model[0].bias, "grad", model[0].bias.grad / own_number()),
    "foreach": lambda model, _: torch._foreach_mul_([model[0].bias, model[2].bias], [2.0, own_number()]),
    "own row": lambda model, _: model[0].weight[dist.get_rank()].zero_(),
    "loading": lambda model, _: model.sharded.load_state_dict({"0.bias": values(9) * own_number()}, False),
}


def faults(spec):
    model, sharded = compiled(spec)
    vars(model)["sharded"] = sharded
    for at, (name, fault) in enumerate(FAULTS.items()):
        sharded.load_state_dict(network().state_dict())  # which repairs the fault before
        optimizer = torch.optim.Adam(model.parameters(), **[{}, {"foreach": True}, {"fused": True}][at % 3])
        for faulty in (False, True):
            optimizer.zero_grad()
            sharded.forward_backward(X, Y)
            if faulty:
                with torch.no_grad():
                    fault(model, optimizer)
            optimizer.step()
        for use in (lambda: sharded.forward_backward(X, Y), sharded.full_state_dict):
            with pytest.raises(shardfx.RunError, match=r"changed tensors differently:\n  \d\.(weight|bias)"):
                use()
                pytest.fail(f"{name} went unnoticed")


@pytest.mark.parametrize("spec", [DDP, FSDP, PIPELINE], ids=["ddp", "fsdp", "pipeline"])
def test_ops_that_differ_between_ranks_raise_until_the_parameters_are_overwritten(spec):
    ranks.run(2, faults, spec)


def harmless():
    model, sharded = compiled(DDP)
    sharded.forward_backward(X, Y)
    with torch.no_grad():
        if dist.get_rank() == 0:
            sum(parameter.grad.square().sum() for parameter in model.parameters()).sqrt_().item()
            model[0].weight.zero_()
            model[2].weight.to_local().mul_(1)
        dist.broadcast(model[0].weight.data, 0)
        dist.all_reduce(model[0].bias.grad.mul_(own_number()))
    torch.optim.SGD([model[0].bias]).step()
    sharded.forward_backward(X, Y)
    return sharded.full_state_dict()["0.weight"].count_nonzero()


def test_temporaries_on_one_rank_and_writes_that_a_collective_evens_out_pass():
    assert ranks.run(2, harmless) == [0, 0]


def steady():
    model, sharded = compiled(DDP, nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1)))
    sharded._steps.audits["train"].due = math.inf
    sharded.forward_backward(X, Y)
    with (
        mock.patch.object(consistency, "_shift", wraps=consistency._shift) as rounds,
        mock.patch.object(world, "Fingerprint", wraps=world.Fingerprint) as fingerprints,
    ):
        for options in ({}, {"foreach": True}, {"fused": True}):
            torch.optim.AdamW(model.parameters(), **options).step()
            sharded.forward_backward(X, Y)
    return rounds.call_count, fingerprints.call_count


def test_a_steady_step_takes_one_round_and_reads_only_the_inputs():
    assert ranks.run(2, steady) == [(3, 3 * 2)] * 2


def plain_writes(folder):
    model, sharded = compiled(DDP, nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 1)))
    for tensor, name in ((model[0].running_mean, "running_mean"), (model[1].weight.to_local(), "weight")):
        for writers in ([0], [0, 1]):
            if dist.get_rank() in writers:
                tensor.detach().add_(own_number())
            for _ in range(2):
                with pytest.raises(shardfx.RunError, match=rf"copies that differ:\n  \d\.{name}"):
                    sharded.forward_backward(X, Y)
            dist.broadcast(tensor.detach(), 0)
            sharded.forward_backward(X, Y)
    model[1].weight.detach().numpy()[0, 0] = own_number()
    with pytest.raises(shardfx.RunError, match="copies that differ"):
        shardfx.save_safetensors(folder, sharded)


def test_buffers_and_local_replicas_are_compared_by_value(tmp_path):
    ranks.run(2, plain_writes, tmp_path)


def assigning_data():
    model, sharded = compiled(FSDP)
    flat = values(sum(parameter.numel() for parameter in model.parameters()))
    nn.utils.vector_to_parameters(flat, model.parameters())
    sharded.evaluate(X, Y)
    flat.mul_(0.5)
    with pytest.raises(shardfx.RunError, match=r"assigned to 0\.weight\.data and changed"):
        sharded.evaluate(X, Y)
    nn.utils.vector_to_parameters(flat.clone(), model.parameters())
    sharded.evaluate(X, Y)
    assert not any(parameter.lineage.assigned for parameter in model.parameters())


def test_a_write_to_what_was_assigned_to_data_is_not_lost_and_a_temporary_is_freed():
    ranks.run(2, assigning_data)


def adding_up_totals():
    model, sharded = compiled(FSDP)
    sharded.forward_backward(X, Y)
    total = sum(parameter.grad.square().sum() for parameter in model.parameters())
    for value in (total, nn.utils.clip_grad_norm_(model.parameters(), 1.0) ** 2):
        with pytest.raises(shardfx.RunError, match="covers all ranks already"):
            dist.all_reduce(value)
        dist.all_reduce(value, dist.ReduceOp.MAX)


def test_a_total_over_all_shards_is_not_summed_over_the_ranks_again():
    ranks.run(2, adding_up_totals)
