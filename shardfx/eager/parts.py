"""Divides a model into modules that are compiled one by one, and units of weights that are gathered together.

A *stack* is a module that spans several units, such as a transformer's body. Its program gathers its own
weights and averages their gradients, as a whole model's does. Any other module's program works inside one
data shard: it takes gathered weights, and returns that shard's own gradients.
"""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from shardfx.compiler.capture import Call
from shardfx.compiler.capture.errors import untraceable
from shardfx.compiler.ir.layout import Shape
from shardfx.compiler.ir.mesh import Axes
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.ir.program import Storage
from shardfx.compiler.pytrees import flatten
from shardfx.compiler.spec import Annotation, LayoutSpec, Pattern, Spec
from shardfx.compiler.state.effects import DroppedActivation
from shardfx.compiler.torch_private import base_memory
from shardfx.frontend import Compiler, Rows
from shardfx.passes.request import CompileRequest
from shardfx.passes.sharding.plan_batch import Batch
from shardfx.passes.sharding.propagate import Propagated

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_LARGEST_UNIT_BYTES = 64 * 2**20  # unless it is one layer, or one module's own parameters


def is_within(name: str, ancestor: str) -> bool:
    return not ancestor or f"{name}.".startswith(f"{ancestor}.")


def parameter_bytes(module: nn.Module) -> int:
    return sum(parameter.numel() * parameter.element_size() for parameter in module.parameters())


def size_and_trainable(module: nn.Module) -> tuple[int, bool]:
    """Return a sort key: the module's size and, to break ties, whether any of it is trained."""
    return parameter_bytes(module), any(parameter.requires_grad for parameter in module.parameters())


def weight_units(model: nn.Module) -> dict[str, bool]:
    """Return the modules whose weights are gathered together, and whether that includes their descendants'.

    Repeated layers are separate units, so that a rank holds few at a time, and so that they share a program.
    """

    def visit(name: str, module: nn.Module, is_layer: bool) -> Iterator[tuple[str, bool]]:
        children = [(key, child) for key, child in module.named_children() if parameter_bytes(child)]
        is_large = bool(children) and not is_layer and parameter_bytes(module) > _LARGEST_UNIT_BYTES
        is_whole = not is_large and not any(map(_has_repeated_layers, module.modules()))
        yield name, is_whole
        for key, child in () if is_whole else children:
            yield from visit(f"{name}.{key}".lstrip("."), child, isinstance(module, _CONTAINERS))

    return dict(visit("", model, False))


def _has_repeated_layers(module: nn.Module) -> bool:
    layers = module.children() if isinstance(module, _CONTAINERS) else ()
    kinds = Counter(type(layer) for layer in layers if any(map(parameter_bytes, layer.children())))
    return max(kinds.values(), default=0) > 1


def compilable_modules(whole: Compiler) -> dict[str, nn.Module]:
    """Return the modules with parameters that the spec lets a program cover."""
    return {
        name: module
        for name, module in whole.model.named_modules()
        if parameter_bytes(module) and not any(is_within(eager, name) for eager in whole.eager)
    }


def _check_unshared(module: nn.Module, path: str, arguments: Iterable[object], result: Any) -> None:
    """A program's results have memory of their own, so a write to one would miss what it is a view of."""
    flatten(result, "", results := dict[str, object]())
    given = {id(argument): argument for argument in arguments if isinstance(argument, Tensor)}
    attributes = [value for inner in module.modules() for value in vars(inner).values()]
    own = [*module.parameters(), *module.buffers(), *attributes]
    owners = {base_memory(value): "a tensor of its own" for value in own if isinstance(value, Tensor)}
    owners |= {base_memory(tensor): "an argument" for tensor in given.values()}
    for key, tensor in {id(tensor): tensor for tensor in tensors_in(results)}.items():
        if key not in given and (owner := owners.get(base_memory(tensor))):
            raise untraceable(f"{path} returns an alias of {owner}, which other code may write to.")
        owners[base_memory(tensor)] = "another result"


class Holder(nn.Module):
    """Holds one module under a dotted path, and calls it. `tied` gives some of its parameters first names."""

    def __init__(self, module: nn.Module, path: str, tied: Mapping[str, nn.Parameter]) -> None:
        super().__init__()
        for name, member in (*tied.items(), (path, module)):
            *parents, key = name.split(".")
            parent: nn.Module = self
            for segment in parents:
                if segment not in dict(parent.named_children()):
                    parent.add_module(segment, nn.Module())
                parent = parent.get_submodule(segment)
            setattr(parent, key, member)
        self._path = path

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        before, after = dict[str, object](), dict[str, object]()
        tree = flatten((args, kwargs), "", before)
        result = self.get_submodule(self._path)(*args, **kwargs)
        # The trace has its own copies of the containers, so the caller would miss a change to one.
        if flatten((args, kwargs), "", after) != tree or any(
            map(operator.is_not, before.values(), after.values())
        ):
            raise untraceable(
                f"{self._path} changes an object that it is passed, such as a key-value cache. For a "
                "transformers model, pass use_cache=False."
            )
        _check_unshared(self.get_submodule(self._path), self._path, before.values(), result)
        return result


class PartCompiler(Compiler):
    """Compiles the calls of the module `name` of `whole`'s model.

    With `storage`, the program takes its weights in those layouts and does not average gradients. Equal
    layers then get equal programs, because their names have `*` in place of numbers. Without it, parameters
    have the names that they have in the model, by which other data shards take part in their collectives.
    """

    def __init__(
        self,
        whole: Compiler,
        name: str,
        is_pipelined: bool,
        storage: Mapping[str, Storage] | None = None,
        originals: tuple[nn.Module, Mapping[str, Any]] | None = None,
    ) -> None:
        """`originals` has the module and the model's parameters, in case running code has moved some."""
        self.name, self._averages = name, storage is None
        self.path = name or "model"
        if storage is not None and not is_pipelined:
            self.path = re.sub(r"(?<![^.])\d+(?![^.])", "*", self.path)
        model = whole.model
        module, parameters = originals or (model.get_submodule(name), dict(model.named_parameters()))
        first_names = {id(parameter): first for first, parameter in parameters.items()}
        members = set(map(id, module.parameters())) if storage is None else ()
        tied = {
            first: parameter
            for first, parameter in parameters.items()
            if id(parameter) in members and not is_within(first, name)
        }
        holder = Holder(module, self.path, tied)
        # Each of the module's submodules, by its name in the model and its name here.
        renamed = {
            f"{name}.{key}".strip("."): f"{self.path}.{key}".rstrip(".") for key, _ in module.named_modules()
        }
        spec = _spec_of_part(whole.spec, holder, renamed, is_pipelined)
        options = replace(whole.options, loss=None, autograd=True, dump=None)
        super().__init__(holder, spec, options, whole.mesh.world_size)
        self.first_names = {own: first_names[id(parameter)] for own, parameter in holder.named_parameters()}
        layouts = storage or whole.storage
        self._layouts = {own: layouts[first] for own, first in self.first_names.items()}
        if is_pipelined and whole.stages:
            stages = {own: whole.stages.params[first] for own, first in self.first_names.items()}
            self.stages = replace(whole.stages, params=stages)
        # `recompute` and `offload activations` on an eager module apply to the parts inside it.
        reached = {outer: self.path for outer in whole._modules if is_within(name, outer)} | renamed
        self._recomputed = {reached[key]: keeps for key, keeps in whole._recomputed.items() if key in reached}
        self._offloaded = frozenset(reached[key] for key in whole._offloaded if key in reached)
        self._warned = whole._warned

    @property
    def family(self) -> str:
        """Equal for the parts that the passes treat alike."""
        strides = [parameter.stride() for parameter in self.model.parameters()]
        return repr((self._layouts, strides, self._recomputed, sorted(self._offloaded), self.spec.outputs))

    def _plan_batch(self, call: Call, shapes: Mapping[str, Shape], rows: Rows) -> Batch:
        # Microbatches are cut from the first input, which should be the activations and not the positions.
        order = sorted(
            shapes, key=lambda name: (not call.tensors[name].is_floating_point(), -len(shapes[name]))
        )
        return super()._plan_batch(call, {name: shapes[name] for name in order}, rows)

    def _trace(self, *args: Any, **kwargs: Any) -> CompileRequest:
        request = super()._trace(*args, **kwargs)
        flatten([write.value for write in request.trace.writes], "", written := dict[str, object]())
        for value in written.values():
            if isinstance(value, DroppedActivation):
                raise untraceable(
                    f"{self.path} stores an activation in {value.path}, for other code to read."
                )
        return replace(request, averages=self._averages)

    def _report(self, propagated: Propagated, idle_axes: Axes) -> None:
        super()._report(propagated, ())  # other parts may use the idle axes


def _spec_of_part(spec: Spec, holder: Holder, renamed: Mapping[str, str], is_pipelined: bool) -> Spec:
    def patterns(pattern: Pattern) -> list[Pattern]:
        return [Pattern(own, pattern.span) for name, own in renamed.items() if pattern.matches(name)]

    names = [name for name, _ in holder.named_parameters()]
    part = Spec(
        spec.mesh,
        inputs=(Annotation(Pattern("**"), LayoutSpec((spec.data_axes, None))),) if spec.data_axes else (),
        params=tuple(statement for statement in spec.params if any(map(statement.pattern.matches, names))),
        outputs=tuple(
            replace(statement, pattern=pattern)
            for statement in spec.outputs
            for pattern in patterns(statement.pattern)
        ),
        fsdp=spec.fsdp and replace(spec.fsdp, stage=spec.fsdp_stage),
        bucket=spec.bucket,
        prefetch=spec.prefetch,
        precision=spec.precision,
        attention=spec.attention,
        experts=spec.experts,
        overlap=spec.overlap,
    )
    if not (is_pipelined and spec.pipeline):
        return part
    split = tuple(own for pattern in spec.pipeline.split for own in patterns(pattern) or [pattern])
    return replace(part, pipeline=replace(spec.pipeline, split=split), microbatches=spec.microbatches)
