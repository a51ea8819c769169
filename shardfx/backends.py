"""The backend that the options of `compile` ask for."""

from __future__ import annotations

from shardfx.compiler.errors import CompileError, warn
from shardfx.passes.request import Backend
from shardfx.runtime.cluster.world import World


def is_fused(name: object) -> bool:
    if name not in ("eager", "inductor"):
        raise CompileError(f'There is no backend {name!r}. Pass "eager" or "inductor".')
    return name == "inductor"


def choose_backend(name: object, cuda_graphs: bool, world: World) -> Backend:
    fused, on_cuda = is_fused(name), world.device.type == "cuda"
    if cuda_graphs and not on_cuda:
        warn(f"cuda_graphs has no effect on the device {world.device}.")
    if cuda_graphs and on_cuda and not world.on_nccl and world.size > 1:
        raise CompileError(
            "These ranks talk over Gloo, through the host, which a CUDA graph cannot replay. Give each "
            "rank a GPU of its own and a torch with NCCL, or leave cuda_graphs out."
        )
    return Backend(fused, replayed=cuda_graphs and on_cuda)
