"""A model and an example that are traced ahead, to be planned under many specs."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace

from torch import fx, nn

from shardfx.compiler.capture import capture
from shardfx.compiler.capture.module_calls import hooked
from shardfx.compiler.cost.hardware import Hardware
from shardfx.compiler.errors import ShardfxWarning
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.ir.trace import Trace
from shardfx.compiler.pytrees import first_tensor, flatten
from shardfx.compiler.spec import MeshSpec, Microbatches, Pattern, Spec, match_layouts
from shardfx.frontend import Arguments, Compiler, Options
from shardfx.passes.partition import prepare
from shardfx.passes.request import Backend
from shardfx.passes.search.plan_tensor import TensorPlan, plan_tensor
from shardfx.plans import Plan
from shardfx.runtime.model.members import parameters_of
from shardfx.searching.statements import layouts, param_dims

# Sequence parallelism sends the same bytes in twice the collectives, and splits the norms and the residual
# stream. The width decides whether that pays, because the next batch may have any number of tokens.
_SEQUENCE_WIDTH = 2048


class TracedModel:
    def __init__(self, model: nn.Module, spec: Spec, example: Arguments, options: Options) -> None:
        self.model, self.spec, self.device = model, spec, options.device
        self.hardware = options.hardware or Hardware()
        backend = Backend(fused=options.backend.fused)
        self._options = replace(
            options.under(spec), plans_only=True, strict=False, dump=None, backend=backend
        )
        # A trace depends on the axes' names, and not on their sizes.
        mesh = MeshSpec(spec.mesh.axes, (1,) * len(spec.mesh.axes), span=spec.mesh.span)
        self._compiler = Compiler(model, replace(spec, mesh=mesh, microbatches=Microbatches()), self._options)
        self.call = self._compiler.bind_example(example)
        with _first_outputs(model) as self._outputs:
            self.trace = self._capture(spec)
        self._constrained: dict[tuple[Pattern, ...], Trace] = {}
        self.module_names = [name for name, _ in model.named_modules() if name]
        self.shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self.input_shapes = {name: tuple(tensor.shape) for name, tensor in self.call.tensors.items()}
        self.tensor_plan = functools.cache(self._tensor_plan)

    @functools.cached_property
    def graph(self) -> fx.Graph:
        return prepare(self._compiler.trace(self.call, captured=self.trace))

    @functools.cached_property
    def stated(self) -> dict[str, bool]:
        """The parameters that the spec has a statement for, and whether that names the tensor axis."""
        tied = {name: tuple(member.names) for name, member in parameters_of(self.model).items()}
        matched = match_layouts(self.spec.params, self.shapes, "parameter", aliases=tied)
        axis = self.spec.tensor.axis if self.spec.tensor else "tp"
        return {name: any(axis in axes for axes in dims) for name, dims in matched.items()}

    def tensor_dims(self, size: int) -> dict[str, tuple[Axes, ...]]:
        """Return the layout of each parameter that the `tensor` statement splits over `size` ranks."""
        assert self.spec.tensor
        dims = self.tensor_plan(size).dims if size > 1 else {}
        return param_dims(self.shapes, {self.spec.tensor.axis: dims})

    def with_tensor_layouts(self, size: int) -> Spec:
        """Return the spec with `param` statements in place of its `tensor` statement."""
        assert self.spec.tensor
        params = layouts(self.tensor_dims(size), self.shapes) + self.spec.params
        spec = replace(self.spec, tensor=None, params=params)
        return self.with_split_tokens(spec, self.spec.tensor.axis, size)

    def with_split_tokens(self, spec: Spec, axis: str, size: int) -> Spec:
        """Add sequence parallelism over `axis` to `spec`, if that pays and no activation has a layout yet."""
        inputs = match_layouts(spec.inputs, self.input_shapes, "input", required=False).values()
        rows, tokens = (next((dims[at] for dims in inputs if any(dims[at : at + 1])), ()) for at in (0, 1))
        if size == 1 or self.trace.constraints or spec.outputs or axis in (*rows, *tokens):
            return spec
        counts = {shape[:1] for shape in self.input_shapes.values()}
        layers = {
            layer: (rows, (*tokens, axis), None)
            for layer in self.tensor_plan(size).summing_layers
            if (shapes := self._outputs.get(layer))
            and all(len(dims) == 3 and dims[:1] in counts and dims[2] >= _SEQUENCE_WIDTH for dims in shapes)
        }
        return replace(spec, outputs=layouts(layers, self.module_names))

    def plan(self, spec: Spec, world_size: int | None = None) -> Plan:
        with warnings.catch_warnings(action="ignore", category=ShardfxWarning):
            compiler = Compiler(self.model, spec, self._options, world_size)
            return Plan(compiler.partition(self.call, captured=self._trace_under(spec)))

    def _capture(self, spec: Spec) -> Trace:
        mesh, loss = Mesh(spec.mesh.axes, (1,) * len(spec.mesh.axes)), self._options.loss
        return capture(
            self.model, self.call, loss=loss, spec=spec, mesh=mesh, device=self.device, twice=False
        )

    def _trace_under(self, spec: Spec) -> Trace:
        """Return the trace for `spec`. Specs that split the tokens after the same layers share one."""
        if spec.outputs == self.spec.outputs:
            return self.trace
        layers = tuple(output.pattern for output in spec.outputs)
        if layers not in self._constrained:
            self._constrained[layers] = self._capture(spec)
        trace, layout = self._constrained[layers], spec.outputs[-1].layout
        constraints = tuple(layout.dims("", (1,) * len(dims)) for dims in trace.constraints)
        return replace(trace, constraints=constraints)

    def _tensor_plan(self, size: int) -> TensorPlan:
        """Plan tensor parallelism. Leave out weights with a `param` statement, but split their partners."""
        replicated = {name for name, is_split in self.stated.items() if not is_split}
        plan = plan_tensor(self.graph, size, self.device, self.hardware, replicated)
        return replace(plan, dims={name: dim for name, dim in plan.dims.items() if name not in self.stated})


@contextlib.contextmanager
def _first_outputs(model: nn.Module) -> Iterator[dict[str, set[Shape]]]:
    """By module, the shapes of the tensor that an `output` statement would be about."""
    shapes: dict[str, set[Shape]] = {}

    def record(name: str, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        flatten(output, "output", leaves := dict[str, object]())
        first = first_tensor(leaves)
        shapes.setdefault(name, set()).add(() if first is None else tuple(first.shape))

    parents = ((name, module) for name, module in model.named_modules() if name and [*module.children()])
    with hooked(parents, leave=record):
        yield shapes
