"""Batches of any length and size, through the public API on real ranks."""

import copy
import gc
import random
import tracemalloc
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import shardfx
from shardfx.steps import cache as step_cache
from tests.support import parity, ranks
from tests.support.models import VOCABULARY, build, text

FSDP = "mesh dp=*\ninput ** (dp, ...)\nfsdp dp\n"
TP = "mesh tp=*\nparam **.up.weight (tp, _)\nparam **.down.weight (_, tp)\n"


def compiles(sharded):
    return sharded._steps.cache.compiles.total()


def assert_step(sharded, reference, own, whole):
    sharded.zero_grad()
    reference.zero_grad()
    expected = parity.eager_loss(reference, None, whole)
    expected.backward()
    found = sharded.forward_backward(**own), sharded.full_grads()
    parity.assert_close(found, (expected, parity.gradients(reference)))


def natural_lengths(spec, dump):
    model, example, _ = build("mlp", batch=6, depth=1)
    reference = copy.deepcopy(model)
    sharded, counts = shardfx.compile(model, spec, example=example, dump=dump / str(dist.get_rank())), []
    torch.manual_seed(0)
    for rows, length in [(6, 9), (6, 4), (6, 31), (6, 7), (5, 12), (9, 5), (6, 8)]:
        batch = text(rows, length)
        with sharded._world.recording() as log:
            sharded.forward_backward(**batch)
        if counts[-1:] != [compiles(sharded)]:
            planned = sharded.plan.collectives(dist.get_rank())
            assert [it.exchange.sent_bytes for it in log] == [it.sent_bytes for it in planned]
        assert_step(sharded, reference, batch, batch)
        counts.append(compiles(sharded))
    assert type(sharded.plan.flops()) is int and str(sharded.plan) and sharded.plan.to_dot(after="lower")
    return counts


@pytest.mark.parametrize(
    "spec",
    [TP, pytest.param("mesh pp=2\nmicrobatches 2\npipeline pp", marks=pytest.mark.slow)],
    ids=["tp", "pipeline"],
)
@pytest.mark.slow
def test_a_dim_compiles_once_more_when_it_first_changes(spec, tmp_path):
    assert ranks.run(2, natural_lengths, spec, tmp_path) == [[2, 2, 2, 2, 3, 3, 3]] * 2


def packed(rng):
    """One row of several documents, as from transformers' flattening collator."""
    positions = torch.cat([torch.arange(rng.randint(2, 6)) for _ in range(rng.randint(2, 4))])[None]
    ids = torch.randint(3, VOCABULARY, positions.shape)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}


def left_padded(rng):
    batch = text(rng.randint(1, 3), rng.randint(4, 12), masked=True)
    return {name: tensor.flip(1) for name, tensor in batch.items()}


def own_batches(make, side):
    model, _, _ = build("llama", num_hidden_layers=1, use_cache=False)
    reference, rng = copy.deepcopy(model), random.Random(0)
    spec = FSDP + f"pad ** 0 side={side}\npad labels -100 side={side}"
    sharded = shardfx.compile(model, spec, local_inputs=True)
    for _ in range(6):
        batches = [make(rng) for _ in range(dist.get_world_size())]
        longest = max(batch["labels"].shape[1] for batch in batches)

        def padded(name, tensor, longest=longest):
            margins = (0, longest - tensor.shape[1])[:: 1 if side == "right" else -1]
            return functional.pad(tensor, margins, value=-100 * (name == "labels"))

        whole = {name: torch.cat([padded(name, batch[name]) for batch in batches]) for name in batches[0]}
        assert_step(sharded, reference, batches[dist.get_rank()], whole)
    return compiles(sharded)


def seeded(function, *args):
    torch.manual_seed(0)
    return function(*args)


@pytest.mark.slow
@pytest.mark.parametrize(("make", "side"), [(packed, "right"), (left_padded, "left")])
def test_ranks_with_batches_of_their_own_compile_nothing_when_boundaries_move(make, side):
    assert ranks.run(2, seeded, own_batches, make, side) == [2, 2]


def loops(model, x):
    return sum(model(x[:, at]).sum() for at in range(x.shape[1]))


def looks_up(model, x):
    return model(x).sum() * {length: length**2 for length in range(99)}[x.shape[1]]


def applies(model, x, name):
    return getattr(torch, name)(model(x)).sum()


def warnings_of(loss, calls):
    model = nn.Linear(3, 2)
    reference, sharded = copy.deepcopy(model), shardfx.compile(model, FSDP, loss=loss, seed=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length, *others in calls:
            x = torch.ones(4, length, 3)
            parity.assert_close(sharded.evaluate(x, *others), loss(reference, x, *others))
    return [str(it.message) for it in caught if it.category is shardfx.ShardfxWarning]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "expected"),
    [
        (loops, f"{__file__}:{loops.__code__.co_firstlineno + 1} needs its value"),
        (looks_up, "unhashable"),
    ],
    ids=["loop", "lookup"],
)
def test_a_model_that_needs_each_length_stays_right_and_warns_once_with_the_line(loss, expected):
    (warning,) = ranks.run(2, seeded, warnings_of, loss, [(length,) for length in range(2, 12)])[0]
    assert "dim 1 of x is 7, after 6" in warning and expected in warning and "multiple=" in warning


def test_an_argument_that_keeps_changing_is_named_once():
    calls = [(2, name) for name in ("sin", "cos", "tanh", "exp", "abs", "neg", "relu", "erf", "atan")]
    (warning,) = ranks.run(1, seeded, warnings_of, applies, calls)[0]
    assert "input name changed from 'tanh' to 'exp'" in warning


def cached_steps(limit_steps):
    sharded = shardfx.compile(nn.Linear(3, 2), FSDP, loss=applies)
    cache, counts = sharded._steps.cache, []
    sharded.evaluate(torch.ones(2, 1, 3), "sin")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.setattr(step_cache, "LIMIT_BYTES", limit_steps * cache.nbytes)
        for name in ("cos", "exp", "sin", "abs", "sin", "exp", "cos"):
            sharded.evaluate(torch.ones(2, 1, 3), name)
            assert cache.nbytes <= step_cache.LIMIT_BYTES
            counts.append(compiles(sharded))
    return counts


def test_the_cache_drops_what_was_used_longest_ago_to_stay_within_its_bytes():
    assert ranks.run(1, cached_steps, 3) == [[2, 3, 3, 4, 4, 4, 5]]


def memory_over_shapes():
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))
    spec = "mesh tp=2\nparam 0.weight (tp, _)\nparam 2.weight (_, tp)"
    sharded, held = shardfx.compile(model, spec, loss=lambda model, x: model(x).square().mean()), []
    shapes = [(rows, length) for rows in range(2, 42) for length in range(2, 29)]
    random.Random(0).shuffle(shapes)
    for at, shape in enumerate(shapes):
        if at == 50:
            tracemalloc.start()
        sharded.forward_backward(torch.ones(*shape, 4))
        if at in (300, len(shapes) - 1):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return compiles(sharded), held[1] - held[0]


@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_shapes():
    for count, growth_bytes in ranks.run(2, memory_over_shapes, timeout=280):
        assert count <= 3 and growth_bytes < 100_000
