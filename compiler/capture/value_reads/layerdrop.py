"""Branches on a random draw that skip a module, as in `if torch.rand(()) < p: continue`.

A program for each outcome would mean 2**layers of them. So the trace takes the branch that runs the module,
and keeps its input or its output with `where`. That is a guess at what the other branch does. It is checked
by tracing the model's own code under outcomes that show every pair of branches in all four ways.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from shardfx.compiler.capture.call import Call
from shardfx.compiler.capture.constant_values import reads_operands
from shardfx.compiler.capture.errors import NotLayerDrop, PlacedError, refusal
from shardfx.compiler.capture.module_calls import hooked
from shardfx.compiler.capture.random_ops import branch_off
from shardfx.compiler.capture.recorder import Recorder
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.digest import constant_key, expression_digests
from shardfx.compiler.ir.edit import reachable
from shardfx.compiler.ir.graph import Origin, Port, body, info, outputs, phase
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.ir.skips import Gate, Reach, Skips
from shardfx.compiler.ir.trace import WITH_LOSS, Trace

_OTHER = (
    "this branches on a random draw, and the branch does more than skip one module that maps a tensor to one "
    "of its shape. Compute both sides and choose with torch.where, or set the probability to 0."
)
_GRADS = {"param": "grad", "input": "input_grad"}


@dataclass
class LayerDrop:
    """How one trace treats branches on a random draw, and the branches that it met."""

    runs_on: bool = False  # the value of a condition for which its module runs
    outcomes: Sequence[bool] | None = None  # whether each is skipped; by default that is left to the draws
    literal: bool = False  # whether the model's code is told those outcomes
    origins: list[Origin] = field(default_factory=list)  # of each branch
    modules: list[str] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # of each gate's `where`


class Branches:
    """Follows one run of a model. It has hooks only from the first branch on a draw to the end of the run."""

    def __init__(
        self, model: nn.Module, recorder: Recorder, drop: LayerDrop, hooks: contextlib.ExitStack
    ) -> None:
        self._model, self._recorder, self._drop, self._hooks = model, recorder, drop, hooks
        # A run that only checks that the first can be repeated must not replace what that found.
        self._record = LayerDrop() if drop.origins else drop
        self._answers: dict[fx.Node, bool] = {}
        self._waiting: tuple[int, Tensor] | None = None
        self._gates: dict[str, tuple[int, Tensor]] = {}
        self._streams = _Streams()

    def read(self, condition: Tensor) -> bool:
        """Return the answer that the model gets for `bool(condition)`, where `is_draw(condition)` holds."""
        node = self._recorder.node(condition)
        if node not in self._answers:
            drop, number = self._drop, len(self._answers)
            self._record.origins.append(info(node).origin)
            if self._waiting or phase(node) == "backward" or (drop.outcomes and number >= len(drop.outcomes)):
                raise NotLayerDrop(_OTHER)
            if not number:
                self._hooks.enter_context(hooked(self._model.named_modules(), self._enter, self._leave))
            skips = bool(drop.literal and drop.outcomes and drop.outcomes[number])
            self._answers[node] = drop.runs_on != skips
            self._waiting = None if skips else (number, condition)
        return self._answers[node]

    def _enter(self, name: str, *_: object) -> None:
        if self._waiting:
            if name in self._gates:
                raise NotLayerDrop(_OTHER)
            self._gates[name], self._waiting = self._waiting, None
        if name in self._gates:
            self._streams.enter(name)

    def _leave(self, name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if name not in self._gates:
            return None
        self._streams.leave(name)
        if self._drop.literal:
            return None
        number, condition = self._gates[name]
        given = next(iter(tensors_in((args, kwargs))), None)
        result, *rest = output if type(output) is tuple else (output,)
        if given is None or not isinstance(result, Tensor) or given.shape != result.shape:
            raise NotLayerDrop(_OTHER)
        if self._drop.outcomes is not None:
            kept = given if self._drop.outcomes[number] else result
        else:
            kept = torch.where((~condition if self._drop.runs_on else condition).view(()), given, result)
        # Checkpointing calls the module again in backward.
        if name not in self._record.modules:
            self._record.modules.append(name)
            self._record.positions.append(info(self._recorder.node(kept)).origin.position)
        return (kept, *rest) if type(output) is tuple else kept


class _Streams:
    """Gives each skippable module random values of its own, so that skipping it changes no others."""

    def __init__(self) -> None:
        self._returns: dict[str, Callable[[], None]] = {}

    def enter(self, name: str, *_: object) -> None:
        self._returns[name] = branch_off(zlib.crc32(name.encode()))

    def leave(self, name: str, *_: object) -> None:
        self._returns.pop(name)()


def drawing_as_traced(model: nn.Module, skips: Skips | None) -> contextlib.AbstractContextManager[None]:
    """Return a context in which an eager run draws the same random values as the trace."""
    streams, names = _Streams(), skips.modules if skips else ()
    return hooked([(name, model.get_submodule(name)) for name in names], streams.enter, streams.leave)


def trace_with_skips(trace: Callable[[Call, LayerDrop, bool], Trace], call: Call, checked: bool) -> Trace:
    """Trace a model that may skip layers at random. A model that does not is traced only once."""
    errors = []
    for runs_on in (False, True):
        drop = LayerDrop(runs_on)
        try:
            traced = trace(call, drop, checked)
        except PlacedError as error:
            if not isinstance(error.reason, NotLayerDrop):
                raise
            errors.append(error)
            continue
        if not drop.origins:
            return traced
        if skips := _skips(traced, drop):
            forward = replace(call, mode="evaluate" if call.mode in WITH_LOSS else "forward")
            trials = _pairwise(len(drop.origins))
            if all(
                _holds(trace, forward, drop, skips, trial) for trial in (trials if checked else trials[:1])
            ):
                return replace(traced, skips=skips)
        errors.append(refusal(drop.origins[0], _OTHER))
    raise errors[0]


def _pairwise(count: int) -> list[tuple[bool, ...]]:
    """Return which branches to skip in each trial. The first trial skips all of them.

    Any two branch numbers differ in some bit, so each of a pair is skipped once while the other runs.
    """
    bits = range((count - 1).bit_length())
    apart = [tuple(branch >> bit & 1 == side for branch in range(count)) for bit in bits for side in (0, 1)]
    return [(True,) * count, *apart]


def _holds(
    trace: Callable[[Call, LayerDrop, bool], Trace],
    call: Call,
    drop: LayerDrop,
    skips: Skips,
    outcomes: tuple[bool, ...],
) -> bool:
    literal_drop = LayerDrop(drop.runs_on, outcomes, literal=True)
    try:
        literal = trace(call, literal_drop, False)
        guessed = trace(call, LayerDrop(drop.runs_on, outcomes), False)
    except CompileError:
        return False
    dropped = skips.without(outcomes)
    expected = {port: value for port, value in _expressions(guessed).items() if port not in dropped}
    return len(literal_drop.origins) == len(outcomes) and _expressions(literal) == expected


def _expressions(trace: Trace) -> dict[Port, int]:
    """Hashes that are equal for outputs that apply the same ops to the same values."""

    def leaf(node: fx.Node) -> Hashable | None:
        port = None if node.op == "output" else info(node).port
        return constant_key(trace.constants[port.name]) if port and port.kind == "constant" else port

    hashes = expression_digests(trace.graph.nodes, leaf)
    return {port: hashes[node] for port, node in zip(trace.outputs, outputs(trace.graph), strict=True)}


def _skips(trace: Trace, drop: LayerDrop) -> Skips | None:
    choices = {
        info(node).origin.position: node
        for node in body(trace.graph)
        if node.target is torch.ops.aten.where.self and phase(node) == "forward"
    }
    if len(drop.modules) != len(drop.origins) or not choices.keys() >= set(drop.positions):
        return None
    numbers = {choices[position]: number for number, position in enumerate(drop.positions)}
    leaving = dict(zip(trace.outputs, outputs(trace.graph), strict=True))
    changed = {port: info(node).origin.modules for port, node in leaving.items() if port.kind == "buffer"}
    gates = tuple(
        Gate(
            _reach(node.all_input_nodes[1:2], numbers),
            _reach(node.all_input_nodes[-1:], numbers),
            frozenset(port for port, modules in changed.items() if name in modules),
        )
        for node, name in zip(numbers, drop.modules, strict=True)
    )
    results = _reach([node for port, node in leaving.items() if port.kind == "result"], numbers)
    return Skips(tuple(drop.modules), _on_host([node.all_input_nodes[0] for node in numbers]), gates, results)


def _ancestors(nodes: Iterable[fx.Node], stops: Mapping[fx.Node, int]) -> set[fx.Node]:
    return reachable(
        nodes, lambda node: node.all_input_nodes if node not in stops and reads_operands(node) else ()
    )


def _reach(nodes: Iterable[fx.Node], gates: Mapping[fx.Node, int]) -> Reach:
    ancestors = _ancestors(nodes, gates)
    ports = [port for node in ancestors if (port := info(node).port) and port.kind in _GRADS]
    grads = frozenset(Port(_GRADS[port.kind], port.name) for port in ports)  # type: ignore[arg-type]
    return Reach(grads, frozenset(gates[node] for node in ancestors if node in gates))


def is_draw(node: fx.Node) -> bool:
    """Whether the node depends on the call's random key and on nothing else."""
    ancestors = _ancestors([node], {})
    closed = all(ancestors.issuperset(ancestor.all_input_nodes) for ancestor in ancestors)
    return closed and {port.kind for ancestor in ancestors if (port := info(ancestor).port)} == {"key"}


def _on_host(conditions: Sequence[fx.Node]) -> fx.Graph:
    graph, copies, needed = fx.Graph(), dict[fx.Node, fx.Node](), _ancestors(conditions, {})
    for node in filter(needed.__contains__, conditions[0].graph.nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if "device" in node.kwargs:
            copies[node].update_kwarg("device", torch.device("cpu"))
    graph.output(tuple(copies[node] for node in conditions))
    return graph
