"""What a checkpoint holds, and that it resumes on any mesh."""

import functools
import pickle
import warnings
from pathlib import Path

import numpy
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import shardfx
from shardfx.runtime.checkpoint import parts
from tests.support import ranks
from tests.support.training import ALONE, FSDP, FSDP_TP, PIPELINE, Run, assert_same, refusal

VERSION_1 = Path(__file__).with_name("version_1")


class Awkward(nn.Module):
    """Five tied rows, a 0-d parameter, one that is never used, and buffers that a later stage updates."""

    def __init__(self):
        super().__init__()
        self.embed, self.middle, self.norm = nn.Embedding(5, 3), nn.Linear(3, 3, False), nn.BatchNorm1d(3)
        self.head, self.unused = nn.Linear(3, 5, bias=False), nn.Linear(2, 1)
        self.head.weight, self.scale = self.embed.weight, nn.Parameter(torch.tensor(1.5))

    def forward(self, ids):
        hidden = self.norm(self.middle(self.embed(ids)).tanh())
        return nn.functional.cross_entropy(self.head(hidden) * self.scale, ids.roll(1))


def awkward(seed):
    torch.manual_seed(seed)
    return Awkward(), {"ids": torch.tensor([0, 1, 2, 3, 4, 4, 1])}, None


def train_and_save(spec, path, **options):
    """The weights of a run that saves after two of its four steps."""
    return Run(spec, **options).train(2).save(path, {"step": 2}).train(2).weights()


def resume(spec, path, **options):
    run = Run(spec, seed=1, **options).load(path)
    assert run.extra == {"step": 2}
    return run.train(2).weights()


def unbroken(spec, **options):
    return Run(spec, **options).train(4).weights()


@pytest.mark.slow
def test_a_run_moves_from_fsdp_and_tp_on_four_ranks_to_a_pipeline_on_three_and_back(tmp_path):
    options = {"depth": 3, "dropout": 0.2}
    expected = ranks.run(4, train_and_save, FSDP_TP, tmp_path / "grid", **options)[0]
    for found in ranks.run(3, resume, PIPELINE, tmp_path / "grid", **options):
        torch.testing.assert_close(found, expected)
    ranks.run(3, train_and_save, PIPELINE, tmp_path / "stages", **options)
    for size, spec in ((4, FSDP_TP), (1, ALONE)):
        torch.testing.assert_close(ranks.run(size, resume, spec, tmp_path / "stages", **options)[0], expected)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [FSDP, PIPELINE])
def test_resuming_with_dropout_is_bit_identical_and_saving_changes_nothing(spec, tmp_path):
    options = {"dropout": 0.3, "optimizer": functools.partial(torch.optim.AdamW, fused=True)}
    expected = ranks.run(2, unbroken, spec, **options)[0]
    assert_same(ranks.run(2, train_and_save, spec, tmp_path, **options)[0], expected)
    assert_same(ranks.run(2, resume, spec, tmp_path, **options)[1], expected)


def test_five_rows_on_four_ranks_are_saved_and_loaded(tmp_path):
    expected = ranks.run(4, train_and_save, FSDP, tmp_path, make=awkward)[0]
    assert_same(ranks.run(4, resume, FSDP, tmp_path, make=awkward)[3], expected)


def test_buffers_are_saved_as_the_last_stage_left_them(tmp_path):
    ranks.run(2, train_and_save, "mesh pp=2\npipeline pp split=norm", tmp_path, make=awkward)
    found = ranks.run(1, resume, ALONE, tmp_path, make=awkward)[0]
    torch.testing.assert_close(found, ranks.run(1, unbroken, ALONE, make=awkward)[0])
    assert found["norm.num_batches_tracked"] == 4


def freeze_save_and_thaw(path):
    def thaw(run):
        run.model.middle.requires_grad_(True)
        return run.train(2).weights()

    first, second = Run(FSDP, awkward).train(1), Run(FSDP, awkward, seed=1)
    for run in (first, second):
        run.model.middle.requires_grad_(False)
    first.train(1).save(path)
    state = second.load(path).optimizer.state
    steps = {name: int(state[it]["step"]) for name, it in second.model.named_parameters() if it in state}
    return steps, thaw(second), thaw(first)


def test_a_frozen_parameter_keeps_its_optimizer_state_and_an_unused_one_gets_none(tmp_path):
    steps, found, expected = ranks.run(2, freeze_save_and_thaw, tmp_path)[1]
    assert steps == {"scale": 2, "embed.weight": 2, "middle.weight": 1, "norm.weight": 2, "norm.bias": 2}
    assert_same(found, expected)


def with_two_optimizers(path, spec):
    def made(seed):
        run = Run(spec, seed=seed)
        matrices, others = ([it for it in run.sharded.parameters() if it.ndim == ndim] for ndim in (2, 1))
        return run, [torch.optim.AdamW(matrices, lr=0.01), torch.optim.SGD(others, lr=0.1, momentum=0.9)]

    def train(run, optimizers):
        run.sharded.forward_backward(**run.batch)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return run.weights()

    (first, saved), (second, fresh) = made(0), made(1)
    train(first, saved)
    shardfx.save(path, first.sharded, saved)
    assert "number of optimizers was 2" in refusal(shardfx.load, path, second.sharded, fresh[0])
    swapped = refusal(shardfx.load, path, second.sharded, fresh[::-1])
    assert "at place 1 of the list, the optimizer was SGD" in swapped
    shardfx.load(path, second.sharded, fresh)
    assert_same(train(second, fresh), train(first, saved))


@pytest.mark.parametrize("spec", [FSDP, PIPELINE])
def test_several_optimizers_resume_from_one_checkpoint(spec, tmp_path):
    ranks.run(2, with_two_optimizers, tmp_path, spec)


def without_the_frozen(folder):
    def made(spec, seed=0):
        run = Run(spec, seed=seed)
        run.model.layers.requires_grad_(False)
        return run

    first = made(FSDP).train(1).save(folder / "whole")
    first.model.head.requires_grad_(False)
    assert "would lose them" in refusal(shardfx.save, folder / "whole", first.sharded, frozen=False)
    shardfx.save(folder / "small", first.sharded, first.optimizer, frozen=False)
    with warnings.catch_warnings(action="error", category=shardfx.ShardfxWarning):
        assert_same(made(PIPELINE).load(folder / "small").weights(), first.weights())
    other = made(FSDP, seed=1)
    base = {name: value for name, value in other.weights().items() if name.startswith("layers")}
    untouched, message = other.weights(), refusal(other.load, folder / "small")
    assert "had other values" in message and "\n  layers.0.up.weight" in message
    assert_same(other.weights(), untouched)
    shardfx.load(folder / "small", other.sharded, check_frozen=False)
    assert_same(other.weights(), first.weights() | base)
    assert "was frozen with shape" in refusal(shardfx.load, folder / "small", Run(FSDP, hidden=19).sharded)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_frozen_parameters_can_be_left_out_unless_they_were_trained(tmp_path):
    ranks.run(2, without_the_frozen, tmp_path)
    dcp_to_torch_save(tmp_path / "small", tmp_path / "small.pt")
    saved = {name.split(".")[0] for name in torch.load(tmp_path / "small.pt")["model"]}
    assert {"embed", "head"} <= saved and "layers" not in saved


class Counting(torch.optim.Optimizer):
    """Keeps a Python number, and state of another dtype than its parameter's."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in (it for it in self.param_groups[0]["params"] if it.grad is not None):
            state = self.state[parameter]
            state["count"], state["sum"] = (
                state.get("count", 0) + 1,
                parameter.grad.double() + state.get("sum", 0),
            )
            parameter.sub_((state["sum"] / state["count"]).float(), alpha=0.1)


def with_other_optimizers(path):
    for optimizer in (functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.NAdam, Counting):
        expected = train_and_save(FSDP, path, make=awkward, optimizer=optimizer)
        assert_same(resume(FSDP, path, make=awkward, optimizer=optimizer), expected)
    return len(list(path.iterdir()))


@pytest.mark.slow
def test_other_optimizers_resume_and_each_save_replaces_the_last(tmp_path):
    assert ranks.run(2, with_other_optimizers, tmp_path)[0] == 3


def muon(parameters):
    return torch.optim.Muon([it for it in parameters if it.ndim == 2], lr=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [muon, torch.optim.Adafactor])
def test_optimizers_that_are_not_elementwise_resume_on_another_mesh(optimizer, tmp_path):
    expected = ranks.run(2, train_and_save, FSDP, tmp_path, optimizer=optimizer)[0]
    for size, spec in ((3, FSDP), (2, PIPELINE)):
        found = ranks.run(size, resume, spec, tmp_path, optimizer=optimizer)[0]
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-4)


def with_settings(path):
    def in_groups(parameters, **options):
        first, *others = parameters
        return torch.optim.AdamW([{"params": [first]}, {"params": others}], **options)

    first = Run(FSDP, awkward, optimizer=functools.partial(in_groups, betas=(0.8, 0.9), fused=True))
    first.optimizer.param_groups[1]["lr"] = numpy.float64(0.25)
    extra = {"scheduler": torch.optim.lr_scheduler.MultiStepLR(first.optimizer, [3]).state_dict()}
    extra |= {"best": float("inf"), "a.b": [None, {}, (1, "é")], 7: True}
    second = Run(FSDP, awkward, optimizer=in_groups)
    first.save(path, extra)
    assert second.load(path).extra == extra
    assert not first.optimizer.state and not second.optimizer.state
    return [(it["lr"], it["betas"], it["fused"]) for it in second.optimizer.param_groups]


def test_settings_and_extra_come_back_and_a_fresh_optimizer_stays_fresh(tmp_path):
    assert ranks.run(2, with_settings, tmp_path)[1] == [(0.001, (0.8, 0.9), None), (0.25, (0.8, 0.9), None)]


class Tagged(nn.Linear):
    tag = "new"

    def get_extra_state(self):
        return {"tag": self.tag}

    def set_extra_state(self, state):
        self.tag = state["tag"]


def into_empty_bf16(path):
    model = nn.Sequential(Tagged(3, 5))
    model[0].tag, expected = "trained", model[0].weight.detach().bfloat16()
    shardfx.save(path, shardfx.compile(model, FSDP))
    with shardfx.empty_weights():
        empty = nn.Sequential(Tagged(3, 5, dtype=torch.bfloat16))
    sharded = shardfx.compile(empty, FSDP)
    return shardfx.load(path, sharded), sharded.full_state_dict(), expected


def test_a_checkpoint_fills_an_empty_model_of_another_precision_with_its_extra_state(tmp_path):
    extra, state, expected = ranks.run(2, into_empty_bf16, tmp_path / "new" / "folder")[1]
    assert extra is None and state["0._extra_state"] == {"tag": "trained"}
    assert torch.equal(state["0.weight"], expected)


def save_in_small_chunks(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "BLOCK_BYTES", 12)
        run = Run(FSDP, awkward).train(1).save(path, {"step": 1})
    assert_same(Run(FSDP, awkward, seed=1).load(path).weights(), run.weights())
    return run.weights(), run.optimizer.state[run.model.embed.weight]["exp_avg"].full_tensor()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_converts_a_checkpoint(tmp_path):
    weights, average = ranks.run(4, save_in_small_chunks, tmp_path / "saved")[0]
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt")
    assert_same(whole["model"], weights)
    Awkward().load_state_dict(whole["model"])
    assert torch.equal(whole["optimizer"]["state"]["embed.weight"]["exp_avg"], average)
    assert whole["optimizer"]["param_groups"][0]["params"] == [
        name for name, _ in Awkward().named_parameters()
    ]
    assert (whole["extra"], whole["format_version"]) == ({"step": 1}, 1)
    assert whole["random"] == {"seed": 0, "counter": 1}


def load_version_1():
    with pytest.MonkeyPatch.context() as patch:
        run = Run(FSDP, awkward, seed=1, optimizer=torch.optim.AdamW)
        patch.delattr(pickle, "load")
        patch.delattr(pickle, "loads")
        run.load(VERSION_1)
    state = run.optimizer.state[run.model.embed.weight]
    assert torch.equal(state["exp_avg"].full_tensor(), torch.full((5, 3), 1 - 0.9))
    assert state["step"] == 1 and run.optimizer.param_groups[0]["weight_decay"] == 0.1
    assert run.extra == {"step": 1, "note": ["kept", None]}
    assert (run.sharded._steps.seed, run.sharded._steps.counter) == (7, 3)
    return run.weights()


@pytest.mark.parametrize("size", [1, 3])
def test_format_version_1_loads_without_unpickling_its_index(size):
    """Two ranks wrote the fixture, with the nth tensor counting up from 100 n. Never write it again."""
    model = Awkward()
    for number, tensor in enumerate((*model.parameters(), *model.buffers())):
        tensor.data.copy_(torch.arange(tensor.numel()).view(tensor.shape) + 100 * number)
    assert_same(ranks.run(size, load_version_1)[-1], model.state_dict())
