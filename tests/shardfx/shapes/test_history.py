"""Which dims vary, and which calls a program then serves. Nothing is compiled here."""

from shardfx.compiler.ir.sizes import bound, varies
from shardfx.shapes.guards import Dim
from shardfx.shapes.history import History


def lengths(**shapes):
    return {Dim(name, dim): size for name, shape in shapes.items() for dim, size in enumerate(shape)}


def domain_after(*calls):
    history = History(calls[0])
    for call in calls[:-1]:
        history.add(call)
    shape_guards = history.shape_guards(calls[-1])
    shape_guards.close()
    return shape_guards


def test_only_dims_that_have_changed_vary():
    assert not varies(domain_after(lengths(x=(8, 5))).shapes)
    shape_guards = domain_after(lengths(x=(8, 5)), lengths(x=(8, 8)))
    assert bound(shape_guards.shapes, shape_guards.bind(lengths(x=(8, 70)))) == {"x": (8, 70)}
    assert shape_guards.misses(lengths(x=(7, 70))) == [Dim("x", 0)]
    assert shape_guards.bind(lengths(x=(7, 70))) is None and shape_guards.bind(lengths(x=(8, 1))) is None


def test_dims_share_a_size_for_as_long_as_they_have_always_been_equal():
    calls = [lengths(source=(n,), target=(m,)) for n, m in [(5, 5), (6, 6), (7, 4), (9, 9)]]
    together, apart = domain_after(*calls[:2]), domain_after(*calls)
    assert together.shapes["source"] == together.shapes["target"] and together.bind(calls[2]) is None
    assert apart.shapes["source"] != apart.shapes["target"] and apart.bind(calls[2])


def test_one_program_serves_any_rows_of_the_ranks_that_have_some():
    shape_guards = domain_after(lengths(x=[(2, 2, 2, 2)]), lengths(x=[(3, 0, 1, 0)]))
    assert (
        shape_guards.rows["x"][1::2] == (0, 0) and sum(shape_guards.rows["x"]) == shape_guards.shapes["x"][0]
    )
    assert bound(shape_guards.rows, shape_guards.bind(lengths(x=[(1, 0, 9, 0)]))) == {"x": (1, 0, 9, 0)}
    for rows in [(3, 1, 1, 0), (3, 0, 1, 1), (0, 0, 4, 0), (4, 0, 0, 0)]:
        assert shape_guards.bind(lengths(x=[rows])) is None


def test_a_dim_stops_varying_once_two_of_its_sizes_have_been_refused():
    history, seq = History(lengths(x=(8, 5))), Dim("x", 1)
    for length, still_varies in [(2, True), (2, True), (7, False)]:
        history.add(lengths(x=(4, length)), {seq: "of a loop"})
        rows, tokens = history.shape_guards(lengths(x=(3, 9))).shapes["x"]
        assert varies(rows) and varies(tokens) == still_varies
    assert history.refusal(seq) == "of a loop"
