"""What the passes are asked for, and what they find out on the way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import CompileError
from shardfx.compiler.guards.graph_hash import Site
from shardfx.compiler.ir.layout import Layout
from shardfx.compiler.ir.mesh import HALF, MICROBATCH, Mesh
from shardfx.compiler.ir.program import Storage
from shardfx.compiler.ir.sizes import Bindings
from shardfx.compiler.ir.trace import Trace
from shardfx.compiler.spec import Spec
from shardfx.passes.pipeline.assign_stages import Stages
from shardfx.passes.pipeline.plan_pipeline import PipelinePlan
from shardfx.passes.pipeline.plan_schedule import Schedule, make_schedule
from shardfx.passes.sharding.plan_batch import Batch
from shardfx.passes.sharding.propagate import Propagated


@dataclass(frozen=True)
class CompileRequest:
    """All that the passes need to know."""

    trace: Trace
    spec: Spec
    mesh: Mesh
    storage: Mapping[str, Storage]
    batch: Batch
    device: torch.device
    hardware: Hardware  # for every choice that passes make by cost
    stages: Stages | None = None
    recomputed: Mapping[str, bool] = field(default_factory=dict)  # by module: whether it keeps its matmuls
    verified: bool = False  # run the verifier after each pass
    replayed: bool = False  # from a CUDA graph, so a step cannot wait for the device
    like_ddp: bool = (
        False  # the loss is outside the graph, and each rank gets the results for its own samples
    )
    averages: bool = True  # false if the caller averages the data shards' gradients, as for eager modules
    used: frozenset[int] = frozenset()  # the results that such a loss takes gradients of
    lifted: frozenset[Site] = frozenset()  # the Python numbers that change between calls
    sizes: Bindings | None = None  # to compile for one call, where the trace has sizes that vary
    pieces: Sequence[Trace] = ()  # under `exact=false`, the trace of each microbatch until they are joined
    offloaded_modules: frozenset[str] = frozenset()  # whose activations wait in host memory
    fused: bool = False  # whether Inductor will run the step, which plans then assume
    budget_bytes: int | None = (
        None  # from a `memory` statement, which has been replaced by those that meet it
    )

    @property
    def mesh_with_microbatches(self) -> Mesh:
        return self.mesh.with_axis(MICROBATCH, self.batch.microbatches)

    @property
    def mesh_with_halves(self) -> Mesh:
        return self.mesh_with_microbatches.with_axis(HALF, 2)

    @property
    def rounds_alike(self) -> bool:
        """Whether ranks that repeat the same compute get the same bits. GPU kernels do not promise that."""
        return self.device.type == "cpu"

    @property
    def regathers(self) -> bool:
        """Whether backward gathers, uploads and casts weights again, instead of keeping them from forward."""
        return self.spec.fsdp_stage == 3 if self.spec.fsdp else bool(self.offloaded_parameters)

    @property
    def offloaded_parameters(self) -> set[str]:
        return {name for name, stored in self.storage.items() if stored.offloaded}

    @property
    def pipeline_axis(self) -> str | None:
        return self.spec.pipeline.axis if self.spec.pipeline else None

    def pipeline_rank(self, rank: int) -> int:
        return self.mesh.coordinates(rank)[self.pipeline_axis] if self.pipeline_axis else 0

    def schedule(self) -> Schedule:
        """A model without a pipeline is one stage on one rank."""
        pipeline, count = self.spec.pipeline, self.batch.microbatches
        if pipeline is None:
            return make_schedule("1f1b", 1, 1, count)
        return make_schedule(pipeline.schedule, self.mesh.size(pipeline.axis), pipeline.chunks, count)


@dataclass(frozen=True)
class Backend:
    """How a program is run: op by op or fused, and directly or from a CUDA graph."""

    fused: bool = False
    replayed: bool = False

    @staticmethod
    def named(name: object) -> Backend:
        if name not in ("eager", "inductor"):
            raise CompileError(f'There is no backend {name!r}. Pass "eager" or "inductor".')
        return Backend(fused=name == "inductor")


@dataclass
class Context:
    """What a pass is given beside the graph."""

    request: CompileRequest
    rank: int = 0
    backend: Backend | None = None  # None for a plan, which has no device to compute on
    fused: bool = False

    # Left by passes, for later ones and for the program.
    propagated: Propagated | None = None
    result_grads: dict[fx.Node, Layout] = field(default_factory=dict)  # see `split_results`
    pipeline_plan: PipelinePlan | None = None
    halved: bool = False  # whether any op runs in two halves
    same_ops: bool = True  # see `localize`
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
