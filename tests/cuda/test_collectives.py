"""The launches and copies that exchanges cost, at real widths."""

import gc
import itertools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import shardfx
from shardfx.compiler.cost.memory import memory
from shardfx.compiler.ir.collectives import Collective, Exchange, SplitSizes, TensorSpec
from shardfx.compiler.ir.layout import chunk_sizes
from shardfx.compiler.ir.program import CallBlock, Start
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.channel import Channel
from tests.cuda.calls import logged
from tests.cuda.jobs import one_rank_of
from tests.support.specs import TP

FSDP = "mesh dp=*\ninput ** (dp, ...)\nfsdp dp\nprecision compute=bf16"
LLAMA_3_8B = {"intermediate_size": 14336, "vocab_size": 128256, "num_key_value_heads": 8}
LLAMA_2_7B = {"intermediate_size": 11008, "vocab_size": 32000}  # neither divides by 512


def llama(layers, sizes):
    config = transformers.LlamaConfig(hidden_size=4096, num_hidden_layers=layers, use_cache=False, **sizes)
    with torch.device("meta"):
        return transformers.LlamaForCausalLM(config).to_empty(device="cuda")


def second_call(step):
    step()
    with logged() as calls:
        step()
    return calls


def our_step(model):
    tokens = torch.zeros(dist.get_world_size(), 16, dtype=torch.int64)
    sharded = shardfx.compile(model, FSDP)
    return second_call(
        lambda: (sharded.forward_backward(input_ids=tokens, labels=tokens), sharded.zero_grad())
    )


def fsdp2_step(model):
    tokens = torch.zeros(1, 16, dtype=torch.int64, device="cuda")
    mesh = DeviceMesh.from_group(dist.new_group(backend="nccl"), "cuda")
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return second_call(lambda: (model(input_ids=tokens, labels=tokens).loss.backward(), model.zero_grad()))


@pytest.mark.parametrize("size", [8, 512])
def test_fsdp_makes_at_most_four_launches_a_layer(size):
    with one_rank_of(size, rank=1):
        few, many = (len(our_step(llama(layers, LLAMA_3_8B)).of("nccl launch")) for layers in (1, 3))
    assert 0 < many - few <= 4 * 2


def test_a_layer_s_gather_of_two_dtypes_is_prefetched_in_forward_and_backward():
    with one_rank_of(8):
        batch = dict.fromkeys(("input_ids", "labels"), torch.zeros(8, 16, dtype=torch.int64))
        code = (
            shardfx.compile(llama(3, LLAMA_3_8B), FSDP, example=batch)
            ._steps.cache.latest["train"]
            .executable.program.code
        )
    events = [it for it in code if not isinstance(it, CallBlock) and it.exchange.collective.role == "weight"]
    layers = [
        at for at, it in enumerate(events) if isinstance(it, Start) and len(it.exchange.tensor_specs) > 5
    ]
    assert len(layers) == 6 and all(
        len({it.dtype for it in events[at].exchange.tensor_specs}) == 2 for at in layers
    )
    assert all(events[at + 1].exchange is not events[at].exchange for at in layers)


@pytest.mark.parametrize("rank", [0, 507])
def test_uneven_shards_on_512_ranks_take_at_most_twice_fsdp2_s_copies(rank):
    with one_rank_of(512, rank):
        ours, theirs = our_step(llama(2, LLAMA_2_7B)), fsdp2_step(llama(2, LLAMA_2_7B))
    assert len(ours.of("copy", "device to device")) <= 2 * len(theirs.of("copy", "device to device"))
    # Nor are the copies hidden in kernels.
    assert len(ours.of("kernel")) <= 2 * len(theirs.of("kernel"))


@pytest.mark.parametrize(
    ("size", "spec"),
    [(2, FSDP), (512, FSDP), (64, FSDP.replace("dp=*", "dp=* tp=2") + "\n" + TP["llama"])],
    ids=["in place", "flat and uneven", "cut along dim 1"],
)
def test_the_estimate_of_memory_is_near_the_allocator_s_peak(size, spec):
    """With few tokens and a small vocabulary, so that the exchanges of a block make the peak."""
    with one_rank_of(size):
        tokens = torch.zeros(size, 16, dtype=torch.int64)
        sharded = shardfx.compile(llama(3, LLAMA_2_7B | {"vocab_size": 1000}), spec)
        sharded.forward_backward(input_ids=tokens, labels=tokens)
        sharded.zero_grad()
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        sharded.forward_backward(input_ids=tokens, labels=tokens)
        measured = torch.cuda.max_memory_allocated() - before
    planned = memory(sharded._steps.cache.latest["train"].executable.program, pairwise=False)
    assert planned.peak_bytes - planned.parameter_bytes == pytest.approx(measured, rel=0.1)


def exchange_calls(size, kind):
    """Of small tensors that are cut evenly and unevenly, along dim 0 and dim 1, and over two axes."""
    tensor_specs, operands = [], []
    for outer, middle, axes in itertools.product((1, 3), (4096, 11008), ([size], [size // 8, 8])):
        stops = itertools.accumulate(chunk_sizes(middle, axes), initial=0)
        cut = SplitSizes((outer, middle, 2), tuple((run,) for run in itertools.pairwise(stops)))
        whole, piece = cut.view, (cut.numel(0),)
        operand, tensor_spec = {
            "all_gather": (piece, TensorSpec(whole, torch.float32, receive=cut)),
            "reduce_scatter": (whole, TensorSpec(piece, torch.float32, send=cut)),
            "all_reduce": (whole, TensorSpec(whole, torch.float32)),
            "all_to_all": (whole, TensorSpec(whole, torch.float32, cut, cut)),
        }[kind]
        if kind != "all_to_all" or len(axes) == 1:
            tensor_specs.append(tensor_spec)
            operands.append(torch.empty(operand, device="cuda:0"))
    with one_rank_of(size):
        world = World(None, 60)
        planned = Exchange(Collective(kind, ("dp",)), 0, tuple(range(size)), tuple(tensor_specs), "")
        channel = Channel(world, planned, world.everyone())
        return second_call(lambda: channel.wait(channel.start(*operands))), len(tensor_specs)


@pytest.mark.parametrize("kind", ["all_gather", "reduce_scatter", "all_reduce", "all_to_all"])
def test_an_exchange_is_one_launch_and_a_few_copies_a_tensor_however_many_ranks_there_are(kind):
    calls, tensor_specs = exchange_calls(512, kind)
    assert len(calls.of("nccl launch")) == 1 and not calls.of("sync")
    assert kind == "all_to_all" or len(calls.of("nccl")) == 1
    # At most: the full pieces, the short one and the empty ones, going out and coming in.
    assert len(calls.of("kernel") + calls.of("copy")) <= 6 * tensor_specs
