import itertools

import pytest

from shardfx.compiler.errors import CompileError
from shardfx.compiler.spec.values import USUAL_CHUNKS
from shardfx.passes.communication.check_deadlock import Event, check_order
from shardfx.passes.pipeline.plan_schedule import make_schedule
from shardfx.passes.pipeline.plan_stages import partition
from tests.support.specs import SCHEDULES


def idle_time(name, ranks, microbatches, chunks=1):
    """With F = B = W = 1 for all of a rank's stages together."""
    schedule = make_schedule(name, ranks, chunks, microbatches)
    durations = {"F": 1 / chunks, "B": (1 if schedule.splits_backward else 2) / chunks, "W": 1 / chunks}
    end = max(start + durations[action.kind] for action, start in schedule.start_times(durations).items())
    return end - 3 * microbatches


@pytest.mark.parametrize(("ranks", "microbatches"), [(2, 4), (3, 6), (4, 8), (4, 16), (8, 32)])
def test_idle_time_equals_the_published_figures(ranks, microbatches):
    assert idle_time("gpipe", ranks, microbatches) == (ranks - 1) * 3
    assert idle_time("1f1b", ranks, microbatches) == (ranks - 1) * 3
    for chunks in (2, 3, 4):
        assert idle_time("interleaved", ranks, microbatches, chunks) == pytest.approx(
            (ranks - 1) * 3 / chunks
        )
    assert idle_time("zero_bubble", ranks, microbatches) == ranks - 1
    assert idle_time("zbv", ranks, microbatches, 2) < ranks - 1


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_step_runs_once_and_in_order_for_any_count(name):
    for ranks, count in itertools.product(range(1, 7), range(1, 15)):
        schedule = make_schedule(name, ranks, USUAL_CHUNKS.get(name, 1), count)
        schedule.start_times({"F": 1, "B": 1, "W": 1})
        for stage, rank in enumerate(schedule.owners):
            for kind in "FBW" if schedule.splits_backward else "FB":
                steps = [
                    it.microbatch for it in schedule.actions[rank] if (it.kind, it.stage) == (kind, stage)
                ]
                assert steps == list(range(count))


def test_1f1b_holds_at_most_one_microbatch_for_each_stage_ahead():
    for rank, actions in enumerate(make_schedule("1f1b", 4, 1, 16).actions):
        assert max(itertools.accumulate(1 if it.kind == "F" else -1 for it in actions)) == 4 - rank


def transfer(kind, sender, receiver, payload="x"):
    start = Event(False, (sender, receiver), 0, (sender, receiver), payload, f"{kind} {sender}->{receiver}")
    return [start, start._replace(waits=True)]


def test_ranks_that_all_send_before_they_receive_are_rejected_with_their_cycle():
    ring = [
        transfer("send", rank, (rank + 1) % 3) + transfer("recv", (rank - 1) % 3, rank) for rank in range(3)
    ]
    with pytest.raises(CompileError, match=r"deadlock.* 0 -> 1 -> 2 -> 0:\n  rank 0 waits for its send 0->1"):
        check_order(ring)
    check_order([ring[0][2:] + ring[0][:2], *ring[1:]])


def test_a_send_that_nobody_receives_or_that_differs_from_its_recv_is_rejected():
    with pytest.raises(CompileError, match="rank 1 answers rank 0's send 0->1 with nothing"):
        check_order([transfer("send", 0, 1), []])
    with pytest.raises(CompileError, match="of other tensors"):
        check_order([transfer("send", 0, 1), transfer("recv", 0, 1, payload="y")])


@pytest.mark.parametrize("costs", [[1, 1, 1, 1, 1, 1, 9], [9, 1, 1, 1], [3, 1, 4, 1, 5, 9, 2, 6], [2] * 8])
@pytest.mark.parametrize("parts", [2, 3, 4])
def test_balancing_finds_the_least_slowest_stage(costs, parts):
    def slowest(cuts):
        return max(sum(costs[low:high]) for low, high in itertools.pairwise([0, *cuts, len(costs)]))

    options = list(itertools.combinations(range(1, len(costs)), parts - 1))
    cuts = tuple(partition(costs, parts))
    assert cuts in options
    assert slowest(cuts) == min(map(slowest, options))


def test_balancing_takes_costs_beyond_64_bits():
    # One step of Llama-405B on 16M tokens is about 4e19 FLOPs.
    assert partition([3 * 10**17] * 128, 16) == list(range(8, 128, 8))
