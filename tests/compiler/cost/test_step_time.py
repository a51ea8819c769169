import pytest
import torch

from shardfx.compiler.cost.hardware import Hardware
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


def test_a_stage_waits_for_the_transfer_from_the_one_before():
    first, second = Writer(0), Writer(1)
    made = first.call(NEG, first.param(3), shape=(3,))
    first.wait(first.start("send", made, shape=(3,), peer=1))
    second.call(NEG, second.wait(second.start("recv", shape=(3,), peer=0), (3,)), shape=(3,))
    simulation = simulate([first.program(), second.program()], SLOW)
    spans = [(it.start_seconds, it.end_seconds) for track in simulation.tracks for it in track.intervals]
    assert spans == [pytest.approx((0, 3)), pytest.approx((6, 9))]
    assert simulation.bubble(simulation.tracks[1]) == pytest.approx(2 / 3)
