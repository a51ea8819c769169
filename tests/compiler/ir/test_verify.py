"""The verifier must notice a pass that goes wrong."""

import pytest
import torch

from shardfx.compiler.ir import collectives, markers
from shardfx.compiler.ir.graph import body, op_name, section, update
from shardfx.compiler.ir.layout import REPLICATED
from shardfx.compiler.ir.verify import InvalidGraph, verify_graph
from shardfx.passes.driver import PASSES
from tests.support.models import build
from tests.support.simulated import compile_call
from tests.support.specs import DP


@pytest.fixture(scope="module")
def partition():
    model, example, _ = build("mlp", batch=4)
    return compile_call(model, f"mesh pp=2 dp=2\n{DP}fsdp dp\nmicrobatches 2\npipeline pp", example)[1]


def first(graph, name):
    return next(node for node in body(graph) if op_name(node) == name)


def drop_a_reshard(graph):
    reshard = first(graph, "reshard")
    reshard.replace_all_uses_with(reshard.args[0])


def wait_twice(graph):
    first(graph, "gelu").args = (graph.find_nodes(op="call_function", target=collectives.start)[0],)


def run_only_with_the_last_microbatch(graph):
    update(node := first(graph, "gelu"), section=section(node)._replace(microbatches=range(1, 2)))


def overwrite_what_backward_reads(graph):
    update(first(graph, "gelu"), overwrites=0)


FAULTS = {
    "not made before it": (
        "simplify",
        lambda graph: first(graph, "gelu").args[0].prepend(first(graph, "gelu")),
    ),
    "no place in a canonical": (
        "simplify",
        lambda graph: setattr(first(graph, "gelu"), "target", markers.shard),
    ),
    "writes to its operand": (
        "simplify",
        lambda graph: setattr(first(graph, "gelu"), "target", torch.ops.aten.relu_.default),
    ),
    "from a later stage": ("stages", lambda graph: update(first(graph, "embedding"), stage=1)),
    "has no assignment": ("propagate", lambda graph: update(first(graph, "gelu"), assignment=None)),
    "another layout than its op gives": (
        "propagate",
        lambda graph: update(first(graph, "gelu"), layout=REPLICATED),
    ),
    "in another layout": ("reshard", drop_a_reshard),
    "exactly one wait": ("localize", wait_twice),
    "before gelu": ("unroll", run_only_with_the_last_microbatch),
    "before memory is assigned": ("tidy", overwrite_what_backward_reads),
    "has overwritten": ("reuse_memory", overwrite_what_backward_reads),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_broken_graph_is_refused(partition, message):
    name, damage = FAULTS[message]
    graph, (dialect,) = partition.graph_after(name, 0), (it.leaves for it in PASSES if it.name == name)
    verify_graph(graph, dialect)
    damage(graph)
    with pytest.raises(InvalidGraph, match=message):
        verify_graph(graph, dialect)
