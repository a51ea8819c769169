"""Turns a rank's program into one straight-line Python function.

v3 = f3(v0, v1); del v1        # an op, and the values that it was the last to use
v4 = f4(v3, v0, out=v3); del v3
v5 = f5(v4); del v4            # a channel's `start`
"""

from __future__ import annotations

import functools
import itertools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from shardfx.compiler.errors import ShardfxError
from shardfx.compiler.ir import collectives, markers
from shardfx.compiler.ir.graph import body, info, is_getitem, outputs, placeholders
from shardfx.compiler.ir.inplace import BINDINGS
from shardfx.compiler.ir.program import Kernel, Program
from shardfx.compiler.torch_private import bare_call, below_autograd, profiling
from shardfx.runtime.cluster.world import World
from shardfx.runtime.execute.heap import HeapWatch
from shardfx.runtime.transport.channel import Channel

_FILE = "<shardfx program>"
# CPython keeps frames in chunks of 16 KiB. Below a frame that nearly fills one, every Python call would map
# and unmap a chunk. A frame that is too large for one gets its own, with room to spare.
_FRAME_SLOTS = 2048


class Executor:
    """Runs a program. The world must have prepared its groups."""

    def __init__(self, program: Program, world: World) -> None:
        self._graph = program.graph
        self._device_type = world.device.type
        self._heap = HeapWatch(on_cpu=self._device_type == "cpu")
        self._channels = {
            node: Channel(world, planned, world.group_for(program.mesh, planned))
            for node in body(program.graph)
            if node.target is collectives.start and (planned := info(node).exchange) is not None
        }
        self.first_communication = next((channel.activity for channel in self._channels.values()), "")
        self._plain = _Function(self._graph, self._channels, profiled=False)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        function = self._profiled if profiling() else self._plain
        try:
            # Any casts that autocast makes are in the graph already.
            with (
                self._heap,
                torch.no_grad(),
                torch.autocast(self._device_type, enabled=False),
                below_autograd(),
            ):
                return function.run(*inputs)
        except ShardfxError:
            raise
        except Exception as error:
            if node := function.culprit(error):
                error.add_note(f"The op is {info(node).origin}, in the {info(node).phase} pass.")
            raise

    @functools.cached_property
    def _profiled(self) -> _Function:
        return _Function(self._graph, self._channels, profiled=True)


class _Function:
    def __init__(self, graph: fx.Graph, channels: dict[fx.Node, Channel], profiled: bool) -> None:
        self._channels = channels
        self._profiled = profiled
        self._names = {node: f"v{index}" for index, node in enumerate(graph.nodes)}
        self._scope: dict[str, Any] = {"span": torch.profiler.record_function}
        self._node_at_line: dict[int, fx.Node] = {}
        dying = _last_uses(graph)
        lines = [f"def run({', '.join(self._names[node] for node in placeholders(graph))}):"]
        for label, nodes in itertools.groupby(body(graph), key=_label if profiled else lambda node: ""):
            if label:
                lines.append(f" with span({label!r}):")
            for node in nodes:
                lines.append(("  " if label else " ") + "; ".join(self._statements(node, dying[node])))
                self._node_at_line[len(lines)] = node
        lines.append(f" return {self._text(outputs(graph))}")
        exec(compile("\n".join(lines), _FILE, "exec"), self._scope)
        self.run: Callable[..., list[torch.Tensor]] = self._scope.pop("run")
        code = self.run.__code__
        self.run.__code__ = code.replace(co_stacksize=code.co_stacksize + _FRAME_SLOTS)

    def culprit(self, error: Exception) -> fx.Node | None:
        frames = traceback.walk_tb(error.__traceback__)
        return next(
            (self._node_at_line.get(line) for frame, line in frames if frame.f_globals is self._scope), None
        )

    def _statements(self, node: fx.Node, dying: list[fx.Node]) -> list[str]:
        name = self._names[node]
        free = [f"del {', '.join(self._names[dead] for dead in dying)}"] if dying else []
        if isinstance(node.target, Kernel):
            # Let go of the inputs first, so that the kernel can free each at its last use.
            run = f"{name} = {self._bind(node.target.consume)}(held)"
            return [f"held = {self._text(list(node.args))}", *free, run]
        return [f"{name} = {self._call(node)}", *free]

    def _call(self, node: fx.Node) -> str:
        if is_getitem(node):
            return f"{self._text(node.args[0])}[{self._text(node.args[1])}]"
        if node.target is markers.emit:
            return self._text(node.args[0])
        arguments = [self._text(argument) for argument in node.args]
        arguments += [f"{name}={self._text(value)}" for name, value in node.kwargs.items()]
        if (taken := info(node).overwrites) is not None:
            arguments.append(f"out={arguments[taken]}")
        return f"{self._bind(self._target(node))}({', '.join(arguments)})"

    def _target(self, node: fx.Node) -> Callable[..., Any]:
        target: Any = node.target
        if target not in (collectives.start, collectives.wait):
            return BINDINGS.get(target) or bare_call(target)
        starts = node.target is collectives.start
        channel = self._channels[node if starts else node.all_input_nodes[0]]
        method = channel.start if starts else channel.wait
        return _in_span(f"shardfx {method.__name__} {channel.activity}", method) if self._profiled else method

    def _text(self, value: object) -> str:
        if isinstance(value, fx.Node):
            return self._names[value]
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        if isinstance(value, list) and (
            not value or any(isinstance(it, fx.Node | list | tuple) for it in value)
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


def _label(node: fx.Node) -> str:
    """The profiler's name for the part of the step that a node belongs to."""
    facts = info(node)
    if facts.microbatch is not None:
        return f"shardfx {facts.action} stage {facts.stage} microbatch {facts.microbatch}"
    return f"shardfx {facts.action or facts.phase}"


def _in_span(label: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        with torch.profiler.record_function(label):
            return function(*arguments)

    return call
