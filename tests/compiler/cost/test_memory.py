import pytest
import torch

from shardfx.compiler.cost import memory as walk
from shardfx.compiler.ir.graph import update
from tests.support.handwritten import Writer

aten = torch.ops.aten
SHAPE = (10, 10)


def memory(program):
    return walk.memory(program, pairwise=False)


def test_a_value_lives_until_its_last_use():
    write = Writer()
    value = write.param(*SHAPE)
    for _ in range(5):
        value = write.call(aten.neg.default, value, shape=SHAPE)
    assert memory(write.program(value)) == walk.Memory(100, 100, activation_bytes=200, peak_bytes=300)


def test_a_view_takes_no_memory_but_keeps_its_base():
    write = Writer()
    weight = write.param(*SHAPE)
    row = write.call(aten.select.int, write.call(aten.neg.default, weight, shape=SHAPE), 0, 0, shape=(10,))
    total = write.call(aten.add.Tensor, weight, row, shape=SHAPE)
    assert memory(write.program(total)).peak_bytes == 300


def test_a_result_written_over_a_dead_operand_takes_no_memory():
    write = Writer()
    made = write.call(aten.neg.default, write.param(*SHAPE), shape=SHAPE)
    again = update(write.call(aten.neg.default, made, shape=SHAPE), overwrites=0)
    assert memory(write.program(again)).peak_bytes == 200


def test_an_op_in_place_takes_no_memory():
    write = Writer()
    made = write.call(aten.neg.default, write.param(*SHAPE), shape=SHAPE)
    assert memory(write.program(write.call(aten.neg_.default, made, shape=SHAPE))).peak_bytes == 200


@pytest.mark.parametrize(("op", "peak_bytes"), [(aten.alias.default, 100), (aten.t.default, 200)])
def test_reshape_copies_only_where_strides_make_it(op, peak_bytes):
    write = Writer()
    flat = write.call(
        aten.reshape.default, write.call(op, write.param(*SHAPE), shape=SHAPE), [100], shape=(100,)
    )
    assert memory(write.program(flat)).peak_bytes == peak_bytes


@pytest.mark.parametrize(("donated", "peak_bytes"), [(False, 400), (True, 300)])
def test_an_exchange_holds_its_operand_and_its_result_while_in_flight(donated, peak_bytes):
    write = Writer()
    weight = write.param(*SHAPE)
    start = write.start(
        "all_reduce", write.call(aten.neg.default, weight, shape=SHAPE), shape=SHAPE, donated=donated
    )
    write.call(aten.neg.default, weight, shape=SHAPE)
    assert memory(write.program(write.wait(start, SHAPE))).peak_bytes == peak_bytes


@pytest.mark.parametrize(
    ("at_once", "fused", "largest_bytes"), [(1, True, 100), (2, True, 200), (3, True, 200), (2, False, 100)]
)
def test_the_allocator_needs_room_for_the_largest_temporary_or_two_fused_ones(at_once, fused, largest_bytes):
    write = Writer()
    write.param(1000)
    weight = write.param(*SHAPE)
    values = [write.call(aten.mm.default, weight, weight, shape=SHAPE) for _ in range(at_once)]
    rows = [write.call(aten.amax.default, value, [0], shape=(10,)) for value in values]
    assert walk.memory(write.program(*rows), False, fused).largest_bytes == largest_bytes
