import itertools

import pytest
import torch

from shardfx.compiler.ir.layout import Layout, Split, chunk, normalize_splits
from shardfx.compiler.ir.mesh import Mesh

MESH = Mesh(("dp", "tp"), (2, 3))


def held(layout, size, at):
    return [index for start, stop in layout.ranges(0, size, MESH, at) for index in range(start, stop)]


@pytest.mark.parametrize("axes", [("dp",), ("tp",), ("dp", "tp"), ("tp", "dp")])
def test_a_dim_is_split_by_torch_chunk_once_an_axis(axes):
    for size, rank in itertools.product(range(1, 26), range(6)):
        at, expected = MESH.coordinates(rank), torch.arange(size)
        for axis in axes:
            pieces = expected.chunk(MESH.size(axis))
            expected = pieces[at[axis]] if at[axis] < len(pieces) else expected[:0]
        layout = Layout.chunked(MESH, [axes], (size,))
        assert held(layout, size, at) == expected.tolist()
        assert layout.local_shape((size,), MESH, at) == expected.shape


def test_splits_that_give_ranks_the_same_indices_are_equal():
    assert (
        normalize_splits(MESH, ("dp",), (2, 2), stride=12)
        == chunk(MESH, ("dp",), 48)
        == (Split(("dp",), (1, 1), 24),)
    )
    assert normalize_splits(MESH, ("dp",), (5, 4), stride=64) != chunk(MESH, ("dp",), 576)


def test_axes_that_divide_become_factors_of_their_own():
    assert chunk(MESH, ("dp", "tp"), 12) == (Split(("dp",), (1, 1), 6), Split(("tp",), (1, 1, 1), 2))
    assert chunk(MESH, ("dp", "tp"), 7) == (Split(("dp", "tp"), (2, 2, 0, 1, 1, 1), 1),)


def test_an_inner_factor_gives_a_rank_a_run_of_each_outer_one():
    fused = Layout.of([(0, Split(("dp",), (2, 1), 2))])
    assert held(fused, 18, {"dp": 1}) == [4, 5, 10, 11, 16, 17]
    assert fused.text((18,)) == "(3*3@dp*2)"


def test_layouts_print_as_specs_write_them():
    assert Layout.chunked(MESH, [("dp", "tp"), ()], (12, 5)).text((12, 5)) == "((dp, tp), _)"
    assert Layout.of(Layout.chunked(MESH, [("dp",)], (5,)).splits, ["tp"]).text((5,)) == "(dp) sum over tp"


def test_the_last_axis_varies_fastest_over_ranks():
    assert MESH.coordinates(4) == {"dp": 1, "tp": 1}
    assert (MESH.group(("tp",), 4), MESH.group(("dp",), 4)) == ((3, 4, 5), (1, 4))
