"""Pipelines on real ranks, through the public API."""

import functools
import gc
import weakref

import pytest
import torch

import shardfx
from tests.support import parity, ranks
from tests.support.marks import slow_after
from tests.support.models import build
from tests.support.specs import DP, SCHEDULES, TP

TIED = functools.partial(build, "gpt2", batch=8, n_layer=2)
MLP = functools.partial(build, "mlp", batch=8, depth=4)


@pytest.mark.parametrize("schedule", slow_after(2, SCHEDULES))
def test_each_schedule_trains_a_tied_model_as_one_process_does(schedule):
    parity.check(TIED, f"mesh pp=2\nmicrobatches 3\npipeline pp schedule={schedule}", 2)


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [1, 3])
def test_four_stages_run_few_microbatches(microbatches):
    parity.check(MLP, f"mesh pp=4\nmicrobatches {microbatches}\npipeline pp", 4, transport="native")


@pytest.mark.slow
def test_a_pipeline_composes_with_fsdp_and_tensor_parallel_on_eight_ranks():
    parity.check(MLP, f"mesh pp=2 dp=2 tp=2\n{DP}{TP['mlp']}fsdp dp\nmicrobatches 2\npipeline pp", 8)


def changing_lengths():
    return [build("mlp", batch=8, seq=seq)[1] for seq in (4, 6, 4, 4)]


def run_changing_lengths():
    model, _, _ = MLP()
    batches = changing_lengths()
    sharded = shardfx.compile(model, "mesh pp=3\nmicrobatches 2\npipeline pp", example=batches[0])
    steps = []
    for batch in batches:
        steps.append([sharded.forward_backward(**batch), sharded.full_grads(), sharded.evaluate(**batch)])
        sharded.zero_grad()
    return steps, sum(parameter.to_local().numel() for parameter in sharded.parameters())


@pytest.mark.slow
def test_new_lengths_and_repeated_batches_are_right_and_each_rank_stores_only_its_stage():
    model, _, _ = MLP()
    expected = []
    for batch in changing_lengths():
        model.zero_grad()
        loss = model(**batch)
        loss.backward()
        expected.append([loss.detach(), parity.gradients(model), loss.detach()])
    histories, stored = zip(*ranks.run(3, run_changing_lengths), strict=True)
    for history in histories:
        parity.assert_close(history, expected)
    assert sum(stored) == sum(parameter.numel() for parameter in model.parameters())
    assert all(stored)


def with_temperature():
    model, example, _ = MLP()
    model.temperature = torch.nn.Parameter(torch.tensor(2.0))
    return model, example, lambda model, **batch: model(**batch) * model.temperature


def recompile_with_temperature():
    model, example, loss = with_temperature()
    sharded = shardfx.compile(model, "mesh pp=2\npipeline pp", loss=loss, example=example)
    return model.temperature.shape, sharded.evaluate(**example)


def test_a_0d_parameter_keeps_its_shape_on_other_stages():
    model, example, loss = with_temperature()
    for shape, found in ranks.run(2, recompile_with_temperature):
        assert shape == ()
        parity.assert_close(found, loss(model, **example).detach())


def lopsided():
    model, example, _ = MLP()
    with torch.no_grad():
        model.embed.weight *= 1e-2
    return model, example


def run_clipped():
    model, example = lopsided()
    sharded = shardfx.compile(model, "mesh pp=2\nmicrobatches 2\npipeline pp", example=example)
    sharded.forward_backward(**example)
    return sharded.clip_grad_norm_(0.1), sharded.full_grads()


def test_stages_whose_gradients_differ_much_are_clipped_by_one_norm():
    model, example = lopsided()
    model(**example).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    for found in ranks.run(2, run_clipped):
        parity.assert_close(found, (norm, parity.gradients(model)))


def originals_alive_after_compile(spec):
    model, example, _ = build("llama")
    originals = [weakref.ref(it) for it in model.parameters()]
    gc.disable()
    try:
        sharded = shardfx.compile(model, spec, example=example)
        return sum(it() is not None for it in originals), len(list(sharded.parameters()))
    finally:
        gc.enable()


@pytest.mark.parametrize("spec", ["mesh pp=2\npipeline pp", "mesh tp=2\ntensor tp"])
@pytest.mark.slow
def test_a_trace_ahead_of_sharding_does_not_keep_the_whole_model_until_the_garbage_collector_runs(spec):
    for alive, count in ranks.run(2, originals_alive_after_compile, spec):
        assert count and not alive
