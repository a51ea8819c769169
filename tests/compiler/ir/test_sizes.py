import math
import operator
import random

import pytest

from shardfx.compiler.ir.layout import chunk, chunk_sizes
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.sizes import SizeConstraints, bound, gcd, hint, same, slice_bounds, varies


@pytest.fixture
def guards():
    return SizeConstraints()


def serves(guards, **bindings):
    return all(condition.value(bindings) == outcome for condition, outcome in guards.conditions.items())


@pytest.mark.parametrize("seed", range(5))
def test_arithmetic_on_sizes_is_arithmetic_on_their_values_and_needs_no_guard(guards, seed):
    rng = random.Random(seed)
    calls = [{"a": rng.randint(1, 30), "b": rng.randint(1, 30)} for _ in range(6)]
    pool = [(guards.symbol(name, calls[0][name]), [call[name] for call in calls]) for name in "ab"]
    pool += [(number, [number] * len(calls)) for number in (1, 2, 3, -4, 6)]
    for _ in range(40):
        (left, lefts), (right, rights) = rng.choices(pool, k=2)
        op = rng.choice([operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
        if 0 not in rights and len(repr((left, right))) < 60:
            pool.append((op(left, right), list(map(op, lefts, rights))))
    for size, values in pool:
        assert [bound(size, call) for call in calls] == values and hint(size) == values[0]
    assert not guards.conditions


def test_common_factors_are_those_of_every_call(guards):
    rows, seq = guards.symbol("rows", 8), guards.symbol("seq", 8)
    assert gcd(rows * (seq - 1) * 6, (seq - 1) * 4) == 2 * seq - 2
    assert gcd(rows, seq) == gcd(seq, 2) == 1 and gcd(0, seq) == seq
    assert rows * (seq - 1) // (seq - 1) == rows and rows * seq % seq == 0
    assert rows != seq and not varies([rows - rows]) and varies({"shape": (1, rows)})
    assert not guards.conditions


def test_what_is_decided_by_a_hint_is_guarded(guards):
    rows, seq = guards.symbol("rows", 8), guards.symbol("seq", 8)
    assert seq < 10 and same(rows, seq)
    assert serves(guards, rows=9, seq=9)
    assert not serves(guards, rows=10, seq=10) and not serves(guards, rows=8, seq=9)
    assert not guards.pinned


@pytest.mark.parametrize("use", [range, int, math.sqrt, lambda size: size / 2, lambda size: size * 0.5])
def test_code_that_needs_an_int_gets_a_program_for_one_size(guards, use):
    assert use(guards.symbol("seq", 9) + 1) == use(10)
    assert serves(guards, seq=9) and not serves(guards, seq=10)
    assert guards.pinned["seq"].startswith(__file__)


def test_a_size_that_was_not_bound_cannot_pass_for_its_hint_in_a_running_program(guards):
    seq = guards.symbol("seq", 9)
    with guards.sealed(), pytest.raises(AssertionError, match="not bound"):
        range(seq)


def test_one_division_serves_every_size_that_leaves_no_rank_empty(guards):
    seq = guards.symbol("seq", 12)
    shard_sizes = chunk_sizes(seq, [4])
    assert sum(shard_sizes) == seq and not serves(guards, seq=3)
    for length in range(4, 30):
        found = bound(shard_sizes, {"seq": length})
        assert serves(guards, seq=length) and min(found) >= max(1, max(found) - 1)
    (split,) = chunk(Mesh(("cp",), (4,)), ("cp",), 8 * seq)
    assert (split.shard_sizes, split.stride) == ((1, 1, 1, 1), 2 * seq)


@pytest.mark.parametrize(("start", "stop"), [(None, -1), (1, 2**63 - 1), (-3, None), (-20, 6), (2, 4)])
def test_slices_are_bounded_as_in_python(guards, start, stop):
    bounds = slice_bounds(start, stop, guards.symbol("seq", 9))
    served = [length for length in range(30) if serves(guards, seq=length)]
    assert len(served) > 10
    for length in served:
        assert bound(bounds, {"seq": length}) == slice(start, stop).indices(length)[:2]
