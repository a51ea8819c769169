"""Small programs written by hand, for testing what reads them."""

import operator

import torch
from torch import fx

from shardfx.compiler.ir import collectives, markers
from shardfx.compiler.ir.graph import Info, Origin, Port, TensorType, call, info, placeholders, set_info
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.program import Program
from shardfx.compiler.ir.schedule import Action, PostRecv, Section, WaitForSend
from shardfx.passes.link import link

FORWARD, ONCE = Action("F", 0, 0), Section("F", 0, 0, range(1))


def program_of(graph, results, mesh, rank=0, inputs=(), outputs=(), order=(FORWARD,)):
    leaving = Info(None, Origin(), Port("result", ""), section=ONCE)
    graph.output(tuple(call(graph, markers.emit, (it,), leaving) for it in results))
    kinds = tuple(info(node).type for node in placeholders(graph))
    return Program(mesh, rank, *link(graph, order)[:4], kinds, inputs, outputs, (), (), "pp", "")


class Writer:
    """Values are uint8, so that a shape gives their bytes."""

    def __init__(self, rank=0, stages=2):
        self.graph, self.rank, self.mesh = fx.Graph(), rank, Mesh(("pp",), (stages,))
        self.inputs, self.order = [], [FORWARD]

    def facts(self, shape=None, **more):
        return Info(shape and TensorType(shape, torch.uint8), Origin(), section=ONCE, **more)

    def param(self, *shape):
        self.inputs.append(Port("param", f"p{len(self.inputs)}"))
        return set_info(self.graph.placeholder(self.inputs[-1].name), self.facts(shape, port=self.inputs[-1]))

    def call(self, op, *args, shape):
        return call(self.graph, op, args, self.facts(shape))

    def start(self, kind, *operands, shape, axis="pp", peer=None, donated=False):
        collective = collectives.Collective(kind, (axis,), peer=peer, transfer=None if peer is None else 0)
        tensor_specs = (collectives.TensorSpec(shape, torch.uint8, donated=donated),)
        group = (0, 1, 2, 3) if peer is None else tuple(sorted((self.rank, peer)))
        what = collectives.Exchange(collective, self.rank, group, tensor_specs, "")
        if peer is not None:
            self.order.insert(kind == "send", (WaitForSend if kind == "send" else PostRecv)(0, 0))
        return call(self.graph, collectives.start, operands, self.facts(collective=collective, exchange=what))

    def wait(self, start, shape=None):
        results = call(self.graph, collectives.wait, (start,), self.facts())
        return shape and self.call(operator.getitem, results, 0, shape=shape)

    def program(self, *grads):
        outputs = tuple(Port("grad", f"p{index}") for index in range(len(grads)))
        return program_of(self.graph, grads, self.mesh, self.rank, tuple(self.inputs), outputs, self.order)
