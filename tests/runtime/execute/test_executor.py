"""The executor, on graphs built by hand."""

import itertools
import operator
import weakref

import pytest
import torch
from torch import fx

from shardfx.compiler.ir.graph import Info, Origin, TensorType, call, set_info
from shardfx.compiler.ir.mesh import Mesh
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.executor import Executor
from tests.support import ranks
from tests.support.handwritten import ONCE, program_of

aten = torch.ops.aten
FACTS = Info(
    TensorType((1,), torch.float32),
    Origin(modules=("block",), op="mm", file="model.py", line=12),
    section=ONCE,
)


def executor(build, layer=str):
    graph = fx.Graph()
    x = set_info(graph.placeholder("x"), FACTS)
    results = build(
        x, lambda target, *args, **kwargs: call(graph, target, args, FACTS.but(layer=layer()), kwargs)
    )
    return Executor(program_of(graph, results, Mesh(("dp",), (1,))), World("cpu", 60.0))


def lifetimes(calls_a_block):
    made, alive, calls = [], [], itertools.count()

    def track(*operands):
        alive.append([index for index, reference in enumerate(made) if reference() is not None])
        made.append(weakref.ref(tensor := torch.zeros(1)))
        return tensor

    def build(x, add):
        first = add(track, x)
        second = add(track, first)
        add(track, second)  # never used
        return [add(track, add(track, first))]

    executor(build, lambda: str(next(calls) // calls_a_block))([torch.zeros(1)])
    return alive


@pytest.mark.parametrize("calls_a_block", [1, 2, 5])
def test_each_value_is_freed_at_its_last_use(calls_a_block):
    assert ranks.run(1, lifetimes, calls_a_block) == [[[], [0], [0, 1], [0], [3]]]


def arguments():
    def build(x, add):
        filled = add(
            aten.full.default, [1, 2], float("-inf"), dtype=torch.float32, device=torch.device("cpu")
        )
        largest = add(aten.max.dim, add(aten.cat.default, [x, filled]), 1)
        picked = add(aten.index.Tensor, x, [None, add(operator.getitem, largest, 1)])
        return [picked, add(aten.mm.default, x, x)]

    x = torch.tensor([[1.0, 2.001], [4.0, 3.0]], requires_grad=True)
    with torch.autocast("cpu"):
        picked, product = executor(build)([x])
    assert torch.equal(picked, x[:, [1, 0, 0]]) and torch.equal(product, x @ x) and not product.requires_grad
    with pytest.raises(RuntimeError) as raised:
        executor(build)([torch.ones(3, 2)])
    return raised.value.__notes__


def test_arguments_of_all_kinds_reach_ops_and_an_op_s_error_names_the_user_s_line():
    assert ranks.run(1, arguments) == [["The op is mm in block (model.py:12), in the forward pass."]]
