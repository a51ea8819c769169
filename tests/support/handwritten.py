"""Small programs written by hand, for testing what reads them."""

import operator

import torch
from torch import fx

from shardfx.compiler.ir import collectives
from shardfx.compiler.ir.graph import Info, Origin, Port, TensorType, call, set_info
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.program import Program


class Writer:
    """Values are uint8, so that a shape gives their bytes."""

    def __init__(self, rank=0, stages=2):
        self.graph, self.rank, self.mesh = fx.Graph(), rank, Mesh(("pp",), (stages,))
        self.inputs, self.action = [], ""

    def facts(self, shape=None, **more):
        return Info(shape and TensorType(shape, torch.uint8), Origin(), action=self.action, **more)

    def param(self, *shape):
        self.inputs.append(Port("param", f"p{len(self.inputs)}"))
        return set_info(self.graph.placeholder(self.inputs[-1].name), self.facts(shape, port=self.inputs[-1]))

    def call(self, op, *args, shape):
        return call(self.graph, op, args, self.facts(shape))

    def start(self, kind, *operands, shape, axis="pp", peer=None, donated=False):
        collective = collectives.Collective(kind, (axis,), peer=peer)
        parcels = (collectives.Parcel(shape, torch.uint8, donated=donated),)
        group = (0, 1, 2, 3) if peer is None else tuple(sorted((self.rank, peer)))
        what = collectives.Exchange(collective, self.rank, group, parcels, "")
        return call(self.graph, collectives.start, operands, self.facts(collective=collective, exchange=what))

    def wait(self, start, shape=None):
        results = call(self.graph, collectives.wait, (start,), self.facts())
        return shape and self.call(operator.getitem, results, 0, shape=shape)

    def program(self, *grads):
        self.graph.output(grads)
        outputs = tuple(Port("grad", f"p{index}") for index in range(len(grads)))
        return Program(self.mesh, self.rank, self.graph, tuple(self.inputs), outputs, (), (), "pp", "")
