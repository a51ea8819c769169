"""What real ranks send, and in which order. Parity cannot see a lost prefetch or a needless gather."""

import functools
import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support import parity, ranks
from tests.support.models import build

DATA = "mesh dp=2\ninput ** (dp, ...)\n"
PREFETCHES = {"pre": "prefetch at=pre", "post": "prefetch at=post", "off": "prefetch forward=0 backward=0"}


def recorded_and_planned(prefetch):
    sizes = {"num_encoder_layers": 6, "num_decoder_layers": 6, "d_model": 8, "nhead": 2, "dim_feedforward": 8}
    model, example, loss = build("transformer", batch=2, seq=3, **sizes)
    sharded = parity.compile_over("", model, f"{DATA}fsdp dp\n{prefetch}", loss=loss)
    with sharded._world.recording() as log:
        sharded.forward_backward(**example)
    recorded = [(sent.exchange.collective.kind, tuple(sent.exchange.collective.params)) for sent in log]
    return recorded, sharded.plan.collectives(dist.get_rank())


@functools.cache
def orders(name):
    return ranks.run(2, recorded_and_planned, PREFETCHES[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", PREFETCHES)
def test_ranks_start_collectives_in_the_planned_order(name):
    for recorded, planned in orders(name):
        assert recorded == [(each.kind, tuple(each.params)) for each in planned]
        gathers = [each for each in planned if (each.kind, each.phase) == ("all_gather", "backward")]
        layers = [
            found[0] for each in gathers for p in each.params if (found := re.match(r"\w+.layers.\d", p))
        ]
        expected = [f"{side}.layers.{index}" for side in ("decoder", "encoder") for index in range(5, -1, -1)]
        assert [layer for layer, _ in itertools.groupby(layers)] == expected


@pytest.mark.slow
def test_each_kind_of_prefetch_has_its_own_order():
    timelines = [
        [(each.kind, each.params, each.overlap_flops) for each in orders(name)[0][1]] for name in PREFETCHES
    ]
    assert all(one != other for one, other in itertools.combinations(timelines, 2))


def written_bytes():
    """All that this process has written, which during a step is what went into its sockets."""
    return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1])


def traffic(spec):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
    model, example, _ = build("llama", batch=8, seq=32, vocab_size=64, **sizes)
    weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
    sharded = parity.compile_over("", model, spec)
    sharded.forward_backward(**example)
    dist.barrier()
    before = written_bytes()
    with sharded._world.recording() as log:
        sharded.forward_backward(**example)
    written = written_bytes() - before
    planned = sum(each.sent_bytes for each in sharded.plan.collectives(dist.get_rank()))
    return weight_bytes, written, sum(sent.sent_bytes for sent in log), planned


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "weights", "activations"),
    [
        (DATA, 1, 0),
        (DATA + "fsdp dp", 1.5, 0),
        (
            "mesh tp=2\nparam **.{q,k,v,gate,up}_proj.* (tp, ...)\nparam **.{o,down}_proj.weight (_, tp)",
            0,
            2 * 4,
        ),
    ],
    ids=["dp", "fsdp", "tp"],
)
def test_a_rank_sends_within_5_percent_of_what_the_strategy_needs(spec, weights, activations):
    for weight_bytes, written, handed, planned in ranks.run(2, traffic, spec):
        needed = weights * weight_bytes + activations * 8 * 32 * 128 * 4
        assert handed == planned
        assert handed <= written <= 1.05 * needed


def profile():
    model, example, _ = build("mlp")
    sharded = parity.compile_over("", model, "mesh pp=2\nmicrobatches 2\npipeline pp", example=example)
    plain = sharded.forward_backward(**example)
    with torch.profiler.profile() as profiler:
        assert torch.equal(sharded.forward_backward(**example), plain)
    return {event.name for event in profiler.events() if event.name.startswith("shardfx")}


def test_a_profile_names_stages_microbatches_and_communication():
    names = "\n".join(ranks.run(2, profile)[1])
    for expected in (
        "stage 1 microbatch 0",
        "stage 1 microbatch 1",
        "wait recv over pp",
        "start send over pp",
    ):
        assert expected in names
