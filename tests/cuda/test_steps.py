"""Whole training steps, on one rank of a job."""

import math
from pathlib import Path
from unittest import mock

import pytest
import torch

import shardfx
from examples import families
from tests.cuda.calls import logged
from tests.cuda.jobs import one_rank_of, steady_step
from tests.support import habits, ranks
from tests.support.models import build
from tests.support.specs import TP

EXAMPLES = Path(families.__file__).parent
BF16 = "\nprecision compute=bf16"


def compiled(family, spec, **options):
    model, batch, *loss = family()
    return shardfx.compile(model, spec, example=batch, loss=next(iter(loss), None), **options), batch


@pytest.mark.parametrize("family", families.ALL, ids=lambda family: family.__name__)
def test_a_family_under_its_own_spec_never_waits_for_the_device(family):
    with one_rank_of(4, rank=1):
        calls = steady_step(*compiled(family, (EXAMPLES / f"{family.__name__}.shard").read_text() + BF16))
    assert calls.of("kernel") and calls.of("nccl", "reduce_scatter")
    assert not calls.of("sync")


STRATEGIES = {path.stem: path.read_text() for path in sorted((EXAMPLES / "strategies").glob("*.shard"))}
LLAMA = {
    "tp": "mesh tp=2\n" + TP["llama"],
    "cp": "mesh cp=2\ninput ** (_, cp)",
    "recompute": "mesh dp=2\ninput ** (dp, _)\nfsdp dp\nrecompute model.layers.*",
}


@pytest.mark.parametrize("name", [*STRATEGIES, *LLAMA])
def test_no_strategy_waits_for_the_device(name):
    family, spec = (families.llama, LLAMA[name]) if name in LLAMA else (families.gpt2, STRATEGIES[name])
    size = math.prod(size or 2 for size in shardfx.parse(spec).mesh.sizes)
    with one_rank_of(size, rank=size - 1):
        calls = steady_step(*compiled(family, spec + BF16))
    assert calls.of("nccl") and not calls.of("sync")


def mlp():
    return build("mlp", batch=4, dropout=0.1)[:2]


@pytest.mark.parametrize("cuda_graphs", [False, True])
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_each_backend_runs_directly_and_from_a_graph(backend, cuda_graphs):
    with one_rank_of(2):
        sharded, batch = compiled(mlp, STRATEGIES["fsdp"] + BF16, backend=backend, cuda_graphs=cuda_graphs)
        with logged() as before:
            sharded.forward_backward(**batch)
            sharded.forward_backward(**batch)
        with logged() as calls:
            sharded.forward_backward(**batch)
    assert bool(before.of("kernel", "triton_")) == (backend == "inductor")
    assert not calls.of("sync") and len(calls.of("graph", "launch")) == cuda_graphs
    assert bool(calls.of("nccl")) == bool(calls.of("kernel", "gemm")) == (not cuda_graphs)


@pytest.mark.parametrize(
    ("spec", "unified"),
    [
        (STRATEGIES["ddp"], False),
        (STRATEGIES["hybrid"], False),
        ("mesh dp=2 tp=2\ninput ** (dp, ...)\n" + TP["mlp"], True),
    ],
    ids=["dp", "hybrid", "dp and tp"],
)
def test_gradients_that_ranks_compute_alike_are_made_equal_in_buckets(spec, unified):
    with one_rank_of(4):
        sharded, batch = compiled(mlp, spec)
        with sharded._world.recording() as log:
            sharded.forward_backward(**batch)
    found = [it.exchange.collective for it in log if it.exchange.collective.reduction == "first"]
    whole = {name for name, it in sharded.named_parameters() if it.placements[-1].is_replicate()}
    # The gradients of these biases are computed in pieces and gathered, which makes them equal already.
    whole -= {"layers.0.up.bias", "layers.1.up.bias"}
    assert [bucket.axes for bucket in found] == [("tp",)] * 3 * unified
    assert sorted(name for bucket in found for name in bucket.params) == sorted(whole) * unified


def test_inputs_reach_the_device_through_pinned_memory_that_the_script_cannot_change():
    with one_rank_of(2):
        sharded, batch = compiled(mlp, STRATEGIES["ddp"])
        pinned = {name: tensor.pin_memory() for name, tensor in batch.items()}
        for calls in (steady_step(sharded, batch), steady_step(sharded, pinned)):
            assert calls.of("copy", "pinned to device") and not calls.of("copy", "pageable")
        with mock.patch.object(torch.Tensor, "to", lambda self, *args, **kwargs: self):
            read_later = sharded._world.upload(pinned["labels"])
    assert read_later.data_ptr() != pinned["labels"].data_ptr() and torch.equal(read_later, batch["labels"])


def save_and_load(folder, spec):
    """Small copies are real on null devices, so values survive as long as no kernel has to compute them."""
    found = []
    for turn in ("save", "load"):
        sharded, batch = compiled(mlp, spec)
        optimizer = torch.optim.AdamW(sharded.parameters(), fused=True)
        if turn == "save":
            sharded.forward_backward(**batch)
            optimizer.step()
            for state in optimizer.state.values():
                state["step"].copy_(torch.ones(()))
            sharded.load_state_dict({name: it + 1 for name, it in mlp()[0].state_dict().items()})
            shardfx.save(folder / "saved", sharded, optimizer, {"step": 1})
            shardfx.save_safetensors(folder / "exported", sharded)
        else:
            assert shardfx.load(folder / "saved", sharded, optimizer) == {"step": 1}
            found.append(sharded.full_state_dict())
            shardfx.load_safetensors(folder / "exported", sharded)
            sharded.forward_backward(**batch)
            optimizer.step()
    found.append(sharded.full_state_dict())
    return found, {value.device.type for state in optimizer.state.values() for value in state.values()}


@pytest.mark.parametrize("name", ["fsdp", "pipeline"])
def test_checkpoints_go_from_the_device_and_back(tmp_path, name):
    expected = {key: value + 1 for key, value in mlp()[0].state_dict().items()}
    for states, devices in ranks.run(2, save_and_load, tmp_path, STRATEGIES[name]):
        torch.testing.assert_close(states, [expected] * 2, rtol=0, atol=0)
        assert devices == {"cuda"}


@pytest.mark.parametrize("options", [{}, {"cuda_graphs": True}], ids=["direct", "cuda graphs"])
def test_a_profile_uses_events_and_waits_only_at_its_ends(options):
    with one_rank_of(1):
        _, sharded = habits.compiled(habits.FSDP, **options)
        batch = habits.X.cuda(), habits.Y.cuda()
        for _ in range(3):
            with logged() as before:
                sharded.forward_backward(*batch)
        with sharded.profile() as report, logged() as during:
            sharded.forward_backward(*batch)
        with logged() as after:
            sharded.forward_backward(*batch)
    ops = [span for span in report.ranks[0].spans if span.kind == "op"]
    assert len(during.of("event", "record")) >= len(ops) > 10 and not during.of("sync")
    assert {span.seconds for span in ops} == {0.05}, "which null devices report between any two events"
    assert len(after.of("event")) == len(before.of("event")) < len(ops)
