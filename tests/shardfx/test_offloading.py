"""Training with offloading on real ranks."""

import functools

import pytest
import torch

import shardfx
from tests.support import parity, per_rank, ranks
from tests.support.draws import DRAWS
from tests.support.models import build

FSDP = "mesh dp=2\ninput ** (dp, ...)\nfsdp dp\n"
OFFLOAD = "offload params {head,layers.{1..2}}\noffload activations **\n"
make = functools.partial(build, "mlp", depth=4)


def train_across_a_checkpoint(folder):
    """Sums two batches of other lengths for each step, and resumes under a spec that offloads the rest."""
    history = []
    for spec in (FSDP + OFFLOAD, FSDP + "microbatches 2\noffload params {embed,layers.{0,3}}"):
        sharded = shardfx.compile(make()[0], spec, device="cpu")
        optimizer = parity.ADAMW(sharded.parameters())
        if history:
            shardfx.load(folder, sharded, optimizer)
        history += steps(sharded, optimizer, sharded.forward_backward, sharded.clip_grad_norm_)
        shardfx.save(folder, sharded, optimizer)
    return history, sharded.full_state_dict()


def steps(model, optimizer, backward, clip):
    norms = []
    for lengths in ((7, 5), (9, 4)):
        for length in lengths:
            backward(**make(seq=length)[1])
        norms.append(clip(0.5))
        optimizer.step()
        optimizer.zero_grad()
    return norms


@pytest.mark.slow
def test_accumulating_clipping_and_resuming_equal_one_process(tmp_path):
    model = make()[0]
    optimizer = parity.ADAMW(model.parameters())
    clip = functools.partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()))
    norms = [
        it for _ in "ab" for it in steps(model, optimizer, lambda **batch: model(**batch).backward(), clip)
    ]
    for result in ranks.run(2, train_across_a_checkpoint, tmp_path / "saved"):
        parity.assert_close(result, (norms, model.state_dict()))


@pytest.mark.slow
def test_inductor_equals_one_process():
    parity.check(make, FSDP + OFFLOAD + "microbatches 2", 2, backend="inductor")


def per_rank_draws(seeds):
    for seed in seeds:
        per_rank.check(seed, "offload params **\noffload activations **")


@pytest.mark.slow
def test_data_shards_that_take_other_paths_equal_ddp():
    ranks.run(2, per_rank_draws, range(DRAWS // 30))
