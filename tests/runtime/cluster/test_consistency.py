"""The consistency check, between threads that stand for ranks."""

import contextlib
import queue
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shardfx.compiler.errors import RunError
from shardfx.runtime.cluster import consistency as module
from shardfx.runtime.cluster.consistency import ExpectedValues, consistency_check

SIZES = [2, 3, 6, 7, 8, 13]


@pytest.fixture
def everyone(monkeypatch):
    """Runs `bring(check, rank)` in a check of all ranks. Returns each one's check or error, and its sends."""

    def run(size, bring):
        links, sent = defaultdict(queue.SimpleQueue), [[] for _ in range(size)]

        def shift(group, activity, outgoing, incoming, places):
            sent[group.member].append(len(outgoing))
            links[(group.member - places) % size, places].put(bytes(outgoing))
            incoming[:] = links[group.member, places].get(timeout=60)

        def answer(rank):
            breaker = SimpleNamespace(abort_on_error=contextlib.nullcontext)
            try:
                with consistency_check(
                    SimpleNamespace(ranks=range(size), member=rank, breaker=breaker), "it"
                ) as check:
                    bring(check, rank)
            except (RunError, ValueError) as error:
                return error
            return check

        links.update({(rank, 2**power): queue.SimpleQueue() for rank in range(size) for power in range(8)})
        monkeypatch.setattr(module, "_shift", shift)
        with ThreadPoolExecutor(size) as pool:
            return list(pool.map(answer, range(size))), sent

    return run


def in_pairs(rank, size, value):
    pair = [other for other in range(size) if other // 2 == rank // 2]
    return ExpectedValues(f"of pair {rank // 2} differ", "Mend it.", {"x": value}, among=pair)


@pytest.mark.parametrize("size", [*SIZES, 100])
def test_ranks_that_agree_send_64_bytes_for_each_doubling_of_the_world(everyone, size):
    def bring(check, rank):
        check.required.append(in_pairs(rank, size, str(rank // 2)))
        check.payload = ["same"]

    rolls, sent = everyone(size, bring)
    assert all(check.unanimous and check.payloads == [["same"]] * size for check in rolls)
    assert sent == [[64] * (size - 1).bit_length()] * size


@pytest.mark.parametrize("size", SIZES)
def test_any_one_rank_that_differs_is_found_by_all(everyone, size):
    for odd in range(size):

        def differ(check, rank, odd=odd):
            check.required.append(ExpectedValues("differ", "Mend it.", {"x": str(rank == odd)}))

        def fail(check, rank, odd=odd):
            if rank == odd:
                raise ValueError("no")

        def payload(check, rank, odd=odd):
            check.payload = rank == odd

        assert all(f"True on rank {odd}" in str(error) for error in everyone(size, differ)[0])
        for rank, error in enumerate(everyone(size, fail)[0]):
            assert str(error).startswith("no" if rank == odd else f"Rank {odd} failed in it")
        for check in everyone(size, payload)[0]:
            assert not check.unanimous and check.payloads == [rank == odd for rank in range(size)]


def test_all_ranks_name_the_part_that_differs_even_if_two_parts_swap_their_values(everyone):
    errors, _ = everyone(6, lambda check, rank: check.required.append(in_pairs(rank, 6, "aaabba"[rank])))
    assert set(map(str, errors)) == {"The ranks of pair 1 differ:\n  x: a on rank 2; b on rank 3\nMend it."}
