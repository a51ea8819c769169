"""Turns a block into one straight-line Python function.

def run(held, v2):
 v0, v1, = held; held.clear()
 v3 = g1(v0, v1, v2); del v1, v2    # an op, and the values that it was the last to use
 v4 = g2(v3, v0, out=v3); del v3, v0
 return [v4]
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from shardfx.compiler.ir.graph import body, info, is_getitem, outputs, placeholders
from shardfx.compiler.ir.inplace import OVERWRITING
from shardfx.compiler.ir.program import FusedKernel
from shardfx.compiler.torch_private import bare_call
from shardfx.runtime.execute.recorder import Recorder

aten = torch.ops.aten

# torch's Python functions take the same arguments as these ops, in about half the time.
_BINDINGS: dict[Any, Callable[..., torch.Tensor]] = OVERWRITING | {
    aten.mm.default: torch.mm,
    aten.bmm.default: torch.bmm,
    aten.cat.default: torch.cat,
    aten.reshape.default: torch.reshape,
    aten.permute.default: torch.permute,
    aten.expand.default: torch.Tensor.expand,
    aten.sum.dim_IntList: torch.sum,
    aten.mean.dim: torch.mean,
    aten.silu.default: functional.silu,
}
_FIRST_CALL_LINE = 3


class BlockFunction:
    """`run(tensors, *integers)` empties its list, so that it can free what nothing else holds."""

    def __init__(self, block: fx.Graph, recorder: Recorder | None = None) -> None:
        """Generate the Python function that runs `block`. With a `recorder`, it reports each of its calls."""
        self._recorder = recorder
        self._names = {node: f"v{index}" for index, node in enumerate(block.nodes)}
        self._scope: dict[str, Any] = {}
        tensors = "".join(
            f"{self._names[node]}, " for node in placeholders(block) if info(node).type is not None
        )
        integers = "".join(
            f", {self._names[node]}" for node in placeholders(block) if info(node).type is None
        )
        dying = _last_uses(block)
        lines = [f"def run(held{integers}):", f" ({tensors}) = held; held.clear()"]
        lines += [
            " " + "; ".join(self._statements(at, node, dying[node])) for at, node in enumerate(body(block))
        ]
        lines.append(f" return {self._text(outputs(block))}")
        exec(compile("\n".join(lines), "<shardfx block>", "exec"), self._scope)
        self.run: Callable[..., list[Any]] = self._scope.pop("run")

    def culprit(self, error: Exception) -> int | None:
        """The index of the call that raised `error`, if one did."""
        lines = (
            line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_globals is self._scope
        )
        return next((line - _FIRST_CALL_LINE for line in lines if line >= _FIRST_CALL_LINE), None)

    def _statements(self, index: int, node: fx.Node, dying: list[fx.Node]) -> list[str]:
        name = self._names[node]
        free = [f"del {', '.join(self._names[dead] for dead in dying)}"] if dying else []
        recorder = None if is_getitem(node) else self._recorder
        report = [f"{self._bind(recorder.after_op)}({index}, {name})"] if recorder else []
        if isinstance(kernel := node.target, FusedKernel):
            # Let go of the inputs first, so that the kernel can free each at its last use.
            consume = functools.partial(recorder.run_fused, index, kernel) if recorder else kernel.consume
            return [
                f"held = {self._text(list(node.args))}",
                *free,
                f"{name} = {self._bind(consume)}(held)",
                *report,
            ]
        return [f"{name} = {self._call(node)}", *report, *free]

    def _call(self, node: fx.Node) -> str:
        if is_getitem(node):
            return f"{self._text(node.args[0])}[{self._text(node.args[1])}]"
        arguments = [self._text(argument) for argument in node.args]
        arguments += [f"{name}={self._text(value)}" for name, value in node.kwargs.items()]
        if (taken := info(node).overwrites) is not None:
            arguments.append(f"out={arguments[taken]}")
        target: Any = node.target
        return f"{self._bind(_BINDINGS.get(target) or bare_call(target))}({', '.join(arguments)})"

    def _text(self, value: object) -> str:
        if isinstance(value, fx.Node):
            return self._names[value]
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if isinstance(value, list) and (
            not value or any(isinstance(element, fx.Node | list | tuple) for element in value)
        ):
            return f"[{', '.join(map(self._text, value))}]"
        if isinstance(value, tuple) and any(isinstance(item, fx.Node | list | tuple) for item in value):
            return f"({', '.join(map(self._text, value))},)"
        return self._bind(value)

    def _bind(self, value: object) -> str:
        name = f"g{len(self._scope)}"
        self._scope[name] = value
        return name


def _last_uses(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """For each call, the values that nothing needs after it."""
    needed = set(outputs(graph))
    dying = {}
    for node in reversed(body(graph)):
        dying[node] = [value for value in (node, *node.all_input_nodes) if value not in needed]
        needed.update(dying[node])
    return dying
