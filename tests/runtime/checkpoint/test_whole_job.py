"""Several models, sharded tensors in `extra`, each rank's own values, and generators."""

import copy
import fractions
import random
from collections import OrderedDict
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardfx
from tests.support import ranks
from tests.support.training import ALONE, FSDP, PIPELINE, Run, assert_same, refusal


def full(values):
    return {name: torch.empty(value.shape).copy_(value.detach()) for name, value in values.items()}


class Job:
    """Two sharded models and a plain module under one optimizer, and an average of the first model."""

    def __init__(self, spec, seed):
        self.runs = [Run(spec, seed=seed), Run(FSDP, seed=seed + 5, hidden=7)]
        self.temperature, self.average = nn.Linear(1, 1), copy.deepcopy(self.runs[0].sharded)
        self.models = [run.sharded for run in self.runs] + [self.temperature, self.average]
        self.optimizer = torch.optim.AdamW([one for model in self.models[:3] for one in model.parameters()])

    def step(self):
        for run in self.runs:
            run.sharded.forward_backward(**run.batch)
        self.temperature(torch.ones(1)).square().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(list(self.average.parameters()), list(self.models[0].parameters()), 0.5)
        return [full(model.state_dict()) for model in self.models]


def several_models(path):
    first, second = Job(FSDP, 0), Job(PIPELINE, 1)
    saved = first.step()
    assert "pass all of them in a list" in refusal(shardfx.save, path, first.models[0], first.optimizer)
    shardfx.save(
        path,
        first.models,
        first.optimizer,
        {"average": first.average.state_dict(), "live": first.models[0].state_dict()},
    )
    assert "number of models was 4" in refusal(shardfx.load, path, second.models[0])
    skipped = shardfx.load(path, [None, second.models[1], None, None])
    assert_same(skipped["average"], saved[3])
    extra = shardfx.load(path, second.models, second.optimizer)
    for name, parameter in second.models[0].named_parameters():
        assert extra["average"][name].to_local().shape == parameter.to_local().shape
    assert_same(full(extra["average"]), saved[3])
    torch.testing.assert_close(second.step(), first.step())
    assert_same(full(extra["live"]), saved[0])


def test_several_models_and_sharded_tensors_in_extra_resume_under_another_spec(tmp_path):
    ranks.run(2, several_models, tmp_path)


def draws():
    return random.random(), numpy.random.rand(), torch.rand(()).item()


def save_own_values(path):
    run, rank = Run(FSDP), dist.get_rank()
    random.seed(rank), numpy.random.seed(rank), torch.manual_seed(7)
    run.save(path / "own", {"position": 10 + rank}).save(path / "rank 0", None if rank else "only here")
    expected = draws()
    shardfx.load(path / "own", run.sharded, generators=False)
    assert draws() != expected
    assert run.load(path / "own").extra == {"position": 10 + rank} and draws() == expected
    assert run.load(path / "rank 0").extra == "only here"
    return expected


def load_own_values(path, spec):
    run = Run(spec)
    random.seed(99), numpy.random.seed(99), torch.manual_seed(99)
    with pytest.warns(shardfx.ShardfxWarning, match="every rank gets rank 0's:\n  extra"):
        assert run.load(path / "own").extra == {"position": 10}
    return draws()


def draws_after_loading(path, spec):
    Run(spec).load(path / "own")
    return draws()


def test_each_rank_gets_its_own_extra_and_generators_back(tmp_path):
    saved = ranks.run(2, save_own_values, tmp_path)
    assert saved[0][:2] != saved[1][:2]
    new_shard = (random.Random(99).random(), numpy.random.RandomState(99).rand(), saved[0][2])
    assert ranks.run(3, load_own_values, tmp_path, FSDP) == [*saved, new_shard]
    # The stages of a pipeline load the same rows, so they must draw alike.
    assert ranks.run(2, draws_after_loading, tmp_path, PIPELINE) == [saved[0]] * 2


class WithStatistics(nn.Linear):
    """Has state-dict entries that are neither parameters nor buffers, as the metrics of torchmetrics do."""

    total = torch.zeros(1)

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "total"] = self.total

    def _load_from_state_dict(self, state, prefix, *args):
        self.total = state.pop(prefix + "total")
        super()._load_from_state_dict(state, prefix, *args)


def other_values(path):
    def made():
        sharded = shardfx.compile(WithStatistics(2, 2, dtype=torch.bfloat16), ALONE)
        return sharded, torch.optim.SGD([{"params": sharded.parameters(), "state_dtype": torch.float16}])

    (first, saved), (second, loaded) = made(), made()
    first.module.total, loaded.param_groups[0]["state_dtype"] = torch.tensor([3.0]), None
    saved.state.update({"k": 4, first.weight: {"factors": [torch.tensor([1.001])], "mode": "fast"}})
    extra = [
        numpy.arange(6, dtype="uint32").reshape(2, 3).T,
        {1, 2},
        b"\xff",
        1j,
        torch.int8,
        torch.Size([2]),
    ]
    shardfx.save(path, first, saved, extra)
    array, *others = shardfx.load(path, second, loaded)
    assert array.dtype == "uint32" and (array == extra[0]).all() and others == extra[1:]
    assert second.total == 3 and loaded.param_groups[0]["state_dtype"] == torch.float16
    assert loaded.state["k"] == 4 and loaded.state[second.weight] == saved.state[first.weight]
    assert "is a Fraction" in refusal(shardfx.save, path, first, extra=fractions.Fraction(1, 3))


def test_whatever_save_accepts_comes_back(tmp_path):
    ranks.run(1, other_values, tmp_path)


def small_job(spec):
    """Keep this as it is: the checkpoint in version_1_frozen/ is of this job."""
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
    for number, parameter in enumerate(model.parameters()):
        parameter.data.copy_(torch.arange(parameter.numel()).view(parameter.shape) + 10 * number)
    model[0].requires_grad_(False)
    sharded = shardfx.compile(model, spec)
    return sharded, [torch.optim.SGD([one], lr=1.0, momentum=0.5) for one in model[1].parameters()]


def load_from_version_0_1():
    sharded, optimizers = small_job(FSDP)
    before = sharded.full_state_dict()
    extra = shardfx.load(Path(__file__).with_name("version_1_frozen"), sharded, optimizers)
    assert_same(
        sharded.full_state_dict(), {name: value - int(name.startswith("1")) for name, value in before.items()}
    )
    return extra, [
        state["momentum_buffer"].unique().tolist() for one in optimizers for state in one.state.values()
    ]


def test_a_checkpoint_of_shardfx_0_1_with_frozen_weights_left_out_and_two_optimizers_loads():
    """Two ranks saved it after one step with gradients of 1. Never write it again."""
    assert ranks.run(3, load_from_version_0_1) == [({"step": 1}, [[1.0], [1.0]])] * 3


def loading_names_of_torch_compile(folder):
    def job(seed, wrap):
        torch.manual_seed(seed)
        model = nn.Linear(4, 4)
        model.bias.requires_grad_(False).zero_()
        spec = "mesh dp=*\ninput ** (dp, ...)\nfsdp dp"
        sharded = shardfx.compile(wrap(model), spec, loss=lambda model, x: model(x).square().sum())
        return model, sharded, torch.optim.AdamW([model.weight])

    # These are the names that shardfx 0.1 gave a model inside torch.compile's wrapper.
    old, sharded, optimizer = job(0, lambda model: nn.Sequential(OrderedDict(_orig_mod=model)))
    sharded.forward_backward(torch.ones(2, 4))
    optimizer.step()
    shardfx.save(folder, sharded, optimizer, frozen=False)
    new, sharded, resumed = job(1, lambda model: model)
    shardfx.load(folder, sharded, resumed)
    assert torch.equal(new.weight, old.weight)
    assert torch.equal(resumed.state[new.weight]["exp_avg"], optimizer.state[old.weight]["exp_avg"])


def test_names_with_the_prefix_of_torch_compile_load_into_the_model_inside(tmp_path):
    ranks.run(2, loading_names_of_torch_compile, tmp_path / "run")
