"""Both transports against the table in `TensorSpec`'s docstring, on exchanges built by hand."""

import functools
import itertools
import math
import os
from unittest import mock

import pytest
import torch

from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.collectives import Collective, Exchange, SplitSizes, TensorSpec
from shardfx.compiler.ir.layout import chunk_sizes
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.channel import Channel
from tests.support import ranks

TRANSPORTS = ["", "native"]
# (outer, middle, inner): small and large, even and uneven, with empty pieces and with no elements.
VIEWS = [(1, 12, 5), (3, 12, 2), (1, 5, 3), (2, 1, 4), (1, 12, 24000), (3, 7, 12000), (1, 7, 9000), (0, 4, 2)]
COMBINE = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum}


def make_world(transport):
    with mock.patch.dict(os.environ, SHARDFX_TRANSPORT=transport):
        return World("cpu", 60.0)


def values(rank, shape, dtype):
    """Whole numbers, so that sums are exact, with strides that are not contiguous."""
    generator = torch.Generator().manual_seed(rank * 1000 + math.prod(shape))
    reverse = torch.randint(0 if dtype == torch.bool else -9, 9, shape[::-1], generator=generator)
    return (reverse > 6 if dtype == torch.bool else reverse.to(dtype)).permute(list(range(len(shape)))[::-1])


def views(dtype):
    """Whether a piece is packed goes by its bytes, so one dtype is enough for the large ones."""
    return [view for view in VIEWS if dtype == torch.float32 or math.prod(view) < 1000]


def chunk_cut(view, count, backwards=False):
    stops = list(itertools.accumulate(chunk_sizes(view[1], [count]), initial=0))
    runs = [(run,) for run in itertools.pairwise(stops)]
    return SplitSizes(view, tuple(runs[::-1] if backwards else runs))


def round_robin_cut(view, count):
    return SplitSizes(
        view, tuple(tuple((at, at + 1) for at in range(member, view[1], count)) for member in range(count))
    )


def piece(tensor, cut, member):
    return torch.cat([tensor[:, :0], *(tensor[:, start:stop] for start, stop in cut.runs[member])], dim=1)


def exchange(world, kind, tensor_specs, operands, reduction="sum"):
    planned = Exchange(
        Collective(kind, ("dp",), reduction), world.rank, tuple(range(world.size)), tuple(tensor_specs), ""
    )
    channel = Channel(world, planned, world.everyone())
    before = [operand.clone() for operand in operands]
    with world.recording() as log:
        results = channel.wait(channel.start(*operands))
    for operand, copy, tensor_spec in zip(operands, before, tensor_specs, strict=True):
        assert tensor_spec.donated or torch.equal(operand, copy)
    assert all(result.is_contiguous() and not result.storage_offset() for result in results)
    return results, torch.tensor([log[0].sent_bytes, planned.sent_bytes])


def check_all_gather(world, dtype):
    """Every third tensor has another dtype."""
    cuts = [chunk_cut(view, world.size, backwards) for view in views(dtype) for backwards in (False, True)]
    full_tensors = [values(0, cut.view, dtype if at % 3 else torch.float16) for at, cut in enumerate(cuts)]
    tensor_specs = [
        TensorSpec(cut.view, whole.dtype, receive=cut) for cut, whole in zip(cuts, full_tensors, strict=True)
    ]
    operands = [piece(whole, cut, world.rank) for whole, cut in zip(full_tensors, cuts, strict=True)]
    results, sent = exchange(world, "all_gather", tensor_specs, operands)
    torch.testing.assert_close(results, full_tensors, rtol=0, atol=0)
    return sent


def check_reduce_scatter(world, dtype, reduction):
    cuts = [chunk_cut(view, world.size, backwards) for view in views(dtype) for backwards in (False, True)]
    totals = [reduced(world, cut.view, dtype, reduction) for cut in cuts]
    expected = [piece(total, cut, world.rank) for total, cut in zip(totals, cuts, strict=True)]
    tensor_specs = [
        TensorSpec(tuple(own.shape), dtype, send=cut) for own, cut in zip(expected, cuts, strict=True)
    ]
    operands = [values(world.rank, cut.view, dtype) for cut in cuts]
    results, sent = exchange(world, "reduce_scatter", tensor_specs, operands, reduction)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    return sent


def check_all_reduce(world, dtype, reduction):
    cases = [(shape, donated) for shape in [*views(dtype), (70000,), ()] for donated in (False, True)]
    tensor_specs = [TensorSpec(shape, dtype, donated=donated) for shape, donated in cases]
    operands = [values(world.rank, shape, dtype) for shape, _ in cases]
    results, sent = exchange(world, "all_reduce", tensor_specs, operands, reduction)
    torch.testing.assert_close(
        results, [reduced(world, shape, dtype, reduction) for shape, _ in cases], rtol=0, atol=0
    )
    return sent


def check_all_to_all(world, dtype):
    """From consecutive rows to columns that are split round-robin, or in chunks; together, and alone."""
    tensor_specs, operands, expected = [], [], []
    for cut, (rows, columns, inner) in itertools.product(
        (round_robin_cut, chunk_cut), [(5, 7, 2), (12, 12, 8000), (1, 2, 1), (4, 12, 3)]
    ):
        whole = values(0, (rows, columns, inner), dtype)
        by_rows = chunk_cut((1, rows, columns * inner), world.size)
        ((start, stop),) = by_rows.runs[world.rank]
        operands.append(whole[start:stop])
        send = cut((stop - start, columns, inner), world.size)
        expected.append(piece(whole, send, world.rank))
        receive = SplitSizes((1, rows, expected[-1][0].numel()), by_rows.runs)
        tensor_specs.append(TensorSpec(tuple(expected[-1].shape), dtype, send, receive))
    for chosen in (slice(4, 5), slice(7, 8), slice(4, 8), slice(None)):
        results, sent = exchange(world, "all_to_all", tensor_specs[chosen], operands[chosen])
        torch.testing.assert_close(results, expected[chosen], rtol=0, atol=0)
    return sent


def reduced(world, shape, dtype, reduction):
    return functools.reduce(COMBINE[reduction], (values(rank, shape, dtype) for rank in range(world.size)))


@mock.patch.object(collectives, "FLATTEN_BELOW_BYTES", 10_000)
def check_collectives(transport):
    world = make_world(transport)
    sent = []
    for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.bool, torch.complex64):
        sent += [check_all_gather(world, dtype), check_all_to_all(world, dtype)]
        for reduction in COMBINE if dtype in (torch.float32, torch.bool) else ["sum"]:
            sent += [check_reduce_scatter(world, dtype, reduction), check_all_reduce(world, dtype, reduction)]
    return torch.stack(sent[:8])


@pytest.mark.slow
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_collectives_move_and_reduce_any_cut(world_size, transport):
    really, planned = sum(ranks.run(world_size, check_collectives, transport)).unbind(1)
    # Only the native collectives pad uneven pieces. Each tensor's figure for an all-reduce is rounded down.
    assert (really >= planned).all()
    if not transport:
        assert (really - planned).max() <= 20 * world_size


def reduce_noise(transport):
    world = make_world(transport)
    torch.manual_seed(world.rank)
    operands = [torch.randn(30011) * 1e3**world.rank, torch.randn(7), torch.randn(5)]
    tensor_specs = [TensorSpec(tuple(operand.shape), torch.float32) for operand in operands]
    return exchange(world, "all_reduce", tensor_specs, operands)[0]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("world_size", [2, 3])
def test_all_reduce_gives_every_rank_the_same_bits(world_size, transport):
    first, *others = ranks.run(world_size, reduce_noise, transport)
    for results in others:
        torch.testing.assert_close(results, first, rtol=0, atol=0)


def transfer():
    world = make_world("")
    kinds = [((3, 2), torch.float32), ((4,), torch.bool), ((), torch.int64), ((700, 200), torch.bfloat16)]
    kinds += [((0, 2), torch.float32), ((5,), torch.float32)]
    tensor_specs = tuple(TensorSpec(shape, dtype) for shape, dtype in kinds)
    collective = Collective("recv" if world.rank else "send", ("pp",), peer=1 - world.rank)
    channel = Channel(world, Exchange(collective, world.rank, (0, 1), tensor_specs, ""), world.everyone())
    batches = [[values(turn, shape, dtype) for shape, dtype in kinds] for turn in range(3)]
    handles = [channel.start(*([] if world.rank else batch)) for batch in batches]
    return [channel.wait(handle) for handle in handles[::-1]][::-1], batches


def test_transfers_of_mixed_dtypes_match_in_the_order_they_started():
    (nothing, sent), (received, _) = ranks.run(2, transfer)
    assert nothing == [[], [], []]
    torch.testing.assert_close(received, sent, rtol=0, atol=0)
