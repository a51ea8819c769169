"""Layouts that the user asks for inside the model: `constrain` calls and `output` statements."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from shardfx.compiler.capture.module_calls import is_callable
from shardfx.compiler.errors import CompileError, SpecError
from shardfx.compiler.ir.constraint import Constrain
from shardfx.compiler.ir.mesh import Axes, Mesh
from shardfx.compiler.pytrees import first_tensor, flatten, unflatten
from shardfx.compiler.spec import Spec, match_layouts, parse_layout

ACTIVE: ContextVar[Constraints | None] = ContextVar("constraints", default=None)


class Constraints:
    """The constraints of one trace."""

    def __init__(self, model: nn.Module, spec: Spec, mesh: Mesh) -> None:
        self.sites: list[tuple[Axes, ...]] = []
        self.mesh, self.spec = mesh, spec
        self._names: dict[int, tuple[str, ...]] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            if is_callable(module):
                self._names[id(module)] = (*self._names.get(id(module), ()), name)
        names = [name for aliases in self._names.values() for name in aliases]
        for annotation in spec.outputs:
            if not any(map(annotation.pattern.matches, names)):
                raise annotation.pattern.unmatched([name for name in names if name], "module")
        self.modules = {  # those that an `output` statement matches, by their first name
            aliases[0]
            for aliases in self._names.values()
            if any(annotation.pattern.matches(name) for annotation in spec.outputs for name in aliases)
        }

    def apply(self, x: Tensor, dims: tuple[Axes, ...]) -> Tensor:
        if dims not in self.sites:
            self.sites.append(dims)
        constrained: Tensor = Constrain.apply(x, self.sites.index(dims))  # type: ignore[no-untyped-call]
        return constrained

    def on_output(self, _: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        """A hook that applies the spec's `output` statements to one of `modules`."""
        names = self._names[id(module)]
        leaves: dict[str, Any] = {}
        tree = flatten(output, "output", leaves)
        first = first_tensor(leaves)
        if first is None:
            return None
        shapes, aliases = {names[0]: tuple(first.shape)}, {names[0]: names}
        layouts = match_layouts(self.spec.outputs, shapes, "module", aliases=aliases, required=False)
        if not layouts:
            return None
        constrained = self.apply(first, layouts[names[0]])
        return unflatten(
            tree, {name: constrained if leaf is first else leaf for name, leaf in leaves.items()}
        )


def constrain(x: Tensor, layout: str) -> Tensor:
    """Ask for `x` and its gradient to have `layout`, like `"(dp, _, tp)"`. Outside a compile, return `x`."""
    constraints = ACTIVE.get()
    if constraints is None:
        return x
    try:
        dims = parse_layout(layout, constraints.mesh).dims("the tensor", tuple(x.shape))
    except SpecError as error:
        raise CompileError(f"constrain cannot use this layout. {error}") from None
    pipeline = constraints.spec.pipeline
    if pipeline is not None and any(pipeline.axis in axes for axes in dims):
        raise CompileError(f"constrain names {pipeline.axis}, which holds stages. Name another axis, or _.")
    return constraints.apply(x, dims)
