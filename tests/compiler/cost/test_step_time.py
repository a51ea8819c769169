from dataclasses import replace

import pytest
import torch

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.cost.op_cost import collective_seconds
from shardfx.compiler.cost.step_time import simulate
from tests.support.handwritten import Writer

# Negating one byte reads one and writes one, which takes a second. Sending a byte takes a second too.
SLOW = Hardware(memory_gb_per_s=2e-9, link_gb_per_s=1e-9, latency_us=0)
NEG = torch.ops.aten.neg.default


def test_a_collective_costs_only_what_compute_does_not_hide():
    write = Writer(stages=1)
    weight = write.param(2)
    start = write.start("all_reduce", weight, shape=(4,), axis="dp")  # sends 2 * 3/4 * 4 bytes
    write.call(NEG, weight, shape=(2,))
    write.wait(start)
    (track,) = simulate([write.program()], SLOW).tracks
    assert (track.compute_seconds, track.exposed_seconds, track.end_seconds) == pytest.approx((2, 4, 6))
    (transfer,) = track.transfers
    assert (transfer.start_seconds, transfer.end_seconds, transfer.blocking_seconds) == pytest.approx(
        (0, 6, 4)
    )


@pytest.mark.parametrize(("dispatch_seconds", "starved"), [(1, 0), (3, 2)])
def test_the_device_waits_only_for_a_host_that_is_slower(dispatch_seconds, starved):
    write = Writer(stages=1)
    write.call(NEG, write.call(NEG, write.param(2), shape=(2,)), shape=(2,))
    (track,) = simulate([write.program()], replace(SLOW, dispatch_us=1e6 * dispatch_seconds)).tracks
    assert (track.starved_seconds, track.end_seconds) == pytest.approx((starved, 4 + starved))


@pytest.mark.parametrize(("computed_bytes", "seconds"), [(1, 6), (8, 11)])
def test_contention_slows_the_compute_beside_a_collective_and_not_the_collective(computed_bytes, seconds):
    write = Writer(stages=1)
    weight = write.param(computed_bytes)
    start = write.start("all_reduce", weight, shape=(4,), axis="dp")
    write.call(NEG, weight, shape=(computed_bytes,))
    write.wait(start)
    assert simulate([write.program()], replace(SLOW, contention=0.5)).step_seconds == pytest.approx(seconds)


def test_only_collectives_between_hosts_pay_for_the_network_s_latency_and_congestion():
    network = replace(SLOW, network_gb_per_s=1e-9, network_latency_us=1e6, congestion=0.5)
    in_host, between = (
        [collective_seconds("all_gather", 4, 2, own, network, ranks) for ranks in (16, 64)] for own in (2, 1)
    )
    assert (in_host, between) == (pytest.approx([4, 4]), pytest.approx([1 + 4, 1 + 8]))


@pytest.mark.parametrize("in_host", [1, 8])
@pytest.mark.parametrize(("kind", "crossings"), [("all_gather", 15), ("all_reduce", 8), ("all_to_all", 1)])
def test_the_network_s_latency_depends_on_the_hosts_and_not_on_the_ranks_in_each(kind, crossings, in_host):
    network = replace(SLOW, network_latency_us=1e6)
    assert collective_seconds(kind, 0, 16 * in_host, in_host, network, 128) == pytest.approx(crossings)


def test_a_stage_waits_for_the_transfer_from_the_one_before():
    first, second = Writer(0), Writer(1)
    made = first.call(NEG, first.param(3), shape=(3,))
    first.wait(first.start("send", made, shape=(3,), peer=1))
    second.call(NEG, second.wait(second.start("recv", shape=(3,), peer=0), (3,)), shape=(3,))
    simulation = simulate([first.program(), second.program()], SLOW)
    spans = [(it.start_seconds, it.end_seconds) for track in simulation.tracks for it in track.intervals]
    assert spans == [pytest.approx((0, 3)), pytest.approx((6, 9))]
    assert simulation.bubble(simulation.tracks[1]) == pytest.approx(2 / 3)
