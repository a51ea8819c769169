"""A model and an example that are traced once, to be planned under many specs."""

from __future__ import annotations

import functools
import warnings
from dataclasses import replace

import torch
from torch import fx, nn

from shardfx.compiler.capture import bind, capture, signature
from shardfx.compiler.capture.call import Loss
from shardfx.compiler.errors import ShardfxWarning
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.mesh import Mesh
from shardfx.compiler.ir.trace import Mode
from shardfx.compiler.spec import Spec, match_layouts
from shardfx.frontend import Arguments, Compiler
from shardfx.passes.partition import Partitioned, prepare
from shardfx.passes.request import CompileRequest
from shardfx.passes.search.plan_tensor import TensorPlan, plan_tensor
from shardfx.passes.sharding.plan_batch import Batch
from shardfx.searching.statements import layouts, param_dims
from shardfx.shapes.padding import Padding


class Subject:
    def __init__(
        self,
        model: nn.Module,
        spec: Spec,
        example: Arguments,
        loss: Loss | None,
        device: torch.device,
        mode: Mode = "train",
    ) -> None:
        self.model, self.spec, self._example, self._loss, self.device = model, spec, example, loss, device
        self.call = Padding(spec.pads).apply(bind(model, loss, mode, *example))
        # A trace depends on the axes' names, and not on their sizes.
        self._mesh = Mesh(spec.mesh.axes, (1,) * len(spec.mesh.axes))
        self.trace = capture(
            model, self.call, loss=loss, spec=spec, mesh=self._mesh, device=device, twice=False
        )
        self.shapes: dict[str, Shape] = {name: tuple(it.shape) for name, it in model.named_parameters()}
        self.tensor_plan = functools.cache(self._tensor_plan)

    @functools.cached_property
    def graph(self) -> fx.Graph:
        return prepare(CompileRequest(self.trace, self.spec, self._mesh, {}, Batch({}, {}), self.device))

    @functools.cached_property
    def fixed(self) -> frozenset[str]:
        """The parameters that the spec has a statement for."""
        names = list(self.model.named_parameters(remove_duplicate=False))
        tied = {
            name: tuple(other for other, it in names if it is own)
            for name, own in self.model.named_parameters()
        }
        return frozenset(match_layouts(self.spec.params, self.shapes, "parameter", aliases=tied))

    def with_tensor_layouts(self, size: int) -> Spec:
        """The spec, with `param` statements in place of its `tensor` statement."""
        assert self.spec.tensor
        dims = param_dims(
            self.shapes, {self.spec.tensor.axis: self.tensor_plan(size).dims} if size > 1 else {}
        )
        return replace(self.spec, tensor=None, params=layouts(dims, self.shapes) + self.spec.params)

    def partition(self, spec: Spec) -> Partitioned:
        traced = signature(self.call), self.trace
        compiler = Compiler(
            self.model, spec, loss=self._loss, world_size=None, device=self.device, runs=False, traced=traced
        )
        with warnings.catch_warnings(action="ignore", category=ShardfxWarning):
            return compiler.compile(self.call.mode, *self._example).partition

    def _tensor_plan(self, size: int) -> TensorPlan:
        return plan_tensor(self.graph, size, self.device, self.fixed)
