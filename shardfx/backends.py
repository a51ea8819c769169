"""How a rank's program is run: op by op or fused, and directly or from a CUDA graph."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, replace

import torch

from shardfx.compiler.errors import CompileError, ShardfxWarning
from shardfx.compiler.ir.edit import copy_graph
from shardfx.compiler.ir.graph import info, placeholders
from shardfx.compiler.ir.program import Program
from shardfx.compiler.ops import DECOMPOSITIONS
from shardfx.passes.rank.fold_constants import fold
from shardfx.passes.rank.fuse import fuse
from shardfx.passes.rank.host_dropout_seeds import host_dropout_seeds, seeded_attentions
from shardfx.passes.rank.recompute_pointwise import recompute_pointwise
from shardfx.passes.rank.reuse_memory import reuse_memory
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.cuda_graphs import CudaGraphRunner, Run
from shardfx.runtime.execute.executor import Executor


@dataclass(frozen=True)
class Backend:
    fused: bool
    replayed: bool

    @staticmethod
    def choose(name: object, cuda_graphs: bool, world: World) -> Backend:
        if name not in ("eager", "inductor"):
            raise CompileError(f'There is no backend {name!r}. Pass "eager" or "inductor".')
        on_cuda = world.device.type == "cuda"
        if cuda_graphs and not on_cuda:
            warnings.warn(f"cuda_graphs has no effect on the device {world.device}.", ShardfxWarning, 3)
        if cuda_graphs and on_cuda and not world.on_nccl and world.size > 1:
            raise CompileError(
                "These ranks talk over Gloo, through the host, which a CUDA graph cannot replay. Give each "
                "rank a GPU of its own and a torch with NCCL, or leave cuda_graphs out."
            )
        return Backend(fused=name == "inductor", replayed=cuda_graphs and on_cuda)

    def optimize(self, program: Program, device: torch.device) -> tuple[Program, dict[str, torch.Tensor]]:
        """The passes that need a device, which a plan does not have. Also gives the new constants."""
        graph = copy_graph(program.graph)
        if self.replayed and (seeded := seeded_attentions(graph)):
            raise CompileError(
                f"{info(seeded[0]).origin} has dropout, whose seed a CUDA graph would repeat at every step. "
                "Set the model's attention dropout to 0, or leave cuda_graphs out."
            )
        if device.type != "cpu":
            host_dropout_seeds(graph)
        constants = fold(graph, device)
        if self.fused and program.same_ops:
            recompute_pointwise(graph)
        reuse_memory(graph, program.same_ops)
        inputs = tuple(port for node in placeholders(graph) if (port := info(node).port))
        program = replace(program, graph=graph, inputs=inputs)
        return fuse(program, device, DECOMPOSITIONS) if self.fused else program, constants

    def runner(self, executor: Executor, program: Program) -> Run:
        return CudaGraphRunner(executor, program.inputs) if self.replayed else executor
