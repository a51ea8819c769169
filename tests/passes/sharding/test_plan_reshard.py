import pytest

from shardfx.compiler.ir.layout import Layout
from shardfx.compiler.ir.mesh import MICROBATCH, Mesh
from shardfx.passes.sharding.plan_reshard import plan_reshard

MESH = Mesh((MICROBATCH, "rep", "dp", "tp"), (4, 2, 2, 2))


def layout(*dims, partial_axes=(), shape=(8, 8)):
    return Layout.of(Layout.chunked(MESH, [tuple(dim.split()) for dim in dims], shape).splits, partial_axes)


def route(source, target, **options):
    return [(step.kind, *step.axes) for step in plan_reshard(MESH, source, target, **options)]


@pytest.mark.parametrize(
    ("source", "target", "steps"),
    [
        (layout("dp", ""), layout("", ""), [("all_gather", "dp")]),
        (layout("", ""), layout("dp", ""), [("shard", "dp")]),
        (layout("dp", ""), layout("", "dp"), [("all_to_all", "dp")]),
        (layout("dp tp", ""), layout("", ""), [("all_gather", "dp", "tp")]),
        (layout("dp", ""), layout("", "tp"), [("shard", "tp"), ("all_gather", "dp")]),
        (layout("", "", partial_axes=["dp", "tp"]), layout("", ""), [("all_reduce", "dp", "tp")]),
        (
            layout("", "", partial_axes=["rep", "dp"]),
            layout("dp", ""),
            [("reduce_scatter", "dp"), ("all_reduce", "rep")],
        ),
        (layout("tp", "", partial_axes=["dp"]), layout("", ""), [("all_reduce", "dp"), ("all_gather", "tp")]),
    ],
)
def test_data_shrinks_first_and_grows_last(source, target, steps):
    assert route(source, target) == steps


def test_an_uneven_split_over_two_axes_is_refined_and_coarsened_one_axis_at_a_time():
    coarse, fine = layout("dp", shape=(7,)), layout("dp tp", shape=(7,))
    assert route(coarse, fine) == [("shard", "tp")]
    assert route(fine, coarse) == [("all_gather", "tp")]


def test_microbatches_are_summed_before_ranks_unless_only_a_shard_should_accumulate():
    source, target = layout("", "", partial_axes=[MICROBATCH, "dp"]), layout("dp", "")
    assert route(source, target) == [("collect", MICROBATCH), ("reduce_scatter", "dp")]
    assert route(source, target, scatter_early=True) == [("reduce_scatter", "dp"), ("collect", MICROBATCH)]
