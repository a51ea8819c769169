"""The generated function, on graphs built by hand."""

import operator
import resource
import weakref

import pytest
import torch
from torch import fx

from shardfx.compiler.ir.graph import Info, Origin, call, set_info
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.program import Program
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.executor import Executor
from tests.support import ranks

aten = torch.ops.aten
FACTS = Info(None, Origin(modules=("block",), op="mm", file="model.py", line=12))


def executor(build):
    graph = fx.Graph()
    x = set_info(graph.placeholder("x"), FACTS)
    graph.output(tuple(build(x, lambda target, *args, **kwargs: call(graph, target, args, FACTS, kwargs))))
    return Executor(Program(Mesh(("dp",), (1,)), 0, graph, (), (), (), (), None, ""), World("cpu", 60.0))


def lifetimes():
    made, alive = [], []

    def track(*operands):
        alive.append([index for index, reference in enumerate(made) if reference() is not None])
        made.append(weakref.ref(tensor := torch.zeros(1)))
        return tensor

    def build(x, add):
        first = add(track, x)
        second = add(track, first)
        add(track, second)  # never used
        return [add(track, add(track, first))]

    executor(build)([torch.zeros(1)])
    return alive


def test_each_value_is_freed_at_its_last_use():
    assert ranks.run(1, lifetimes) == [[[], [0], [0, 1], [0], [3]]]


def most_new_pages():
    """At every depth of the stack, so that at some the program's frame ends where a chunk of frames does."""

    def nested(value, depth=5):
        return nested(value, depth - 1) if depth else value

    def build(x, add):
        for _ in range(200):
            x = add(nested, x)
        return [x]

    def run(depth):
        if depth:
            return run(depth - 1)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        function([torch.zeros(1)])
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    function = executor(build)
    return max(min(run(depth), run(depth)) for depth in range(200))


def test_python_calls_from_a_program_do_not_each_map_memory_for_their_frame():
    assert ranks.run(1, most_new_pages)[0] < 50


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
