"""Check that one trace can stand for every later call.

A second call is traced on top of the first, which may have changed Python state, as by filling a cache.
The second must change nothing more, and must compute the same function of its own inputs as the first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NoReturn

from torch import Tensor, fx

from shardfx.compiler.capture.constant_values import reads_operands
from shardfx.compiler.capture.errors import refusal
from shardfx.compiler.capture.run_model import ModelRun, RunResult
from shardfx.compiler.ir.digest import by_node, constant_key, expression_digests, node_key
from shardfx.compiler.ir.graph import Origin, Port, body, info, tensor_type
from shardfx.compiler.state.python_state import State, differences
from shardfx.compiler.torch_private import FakeTensor, real_tensors, storage_id

_RANDOM = (
    "this draws from {path}, and a trace would keep the first draw for ever. "
    "Draw with torch.rand and select with torch.where, or draw outside the model and pass the result in."
)
_CHANGING = (
    "this changes {path} on every call, but Python state is read only when tracing. "
    "Keep it in a buffer (register_buffer), change it outside the model, or return it in the loss's aux."
)
_CARRIED = (
    "this sets {path}, which makes the next call compute something else, but Python state is read only when "
    "tracing. Keep it in a buffer of fixed shape (register_buffer), or set it before compiling."
)


_STRAY = (
    "this gives {path} a new shape or dtype, or registers it, but parameters and buffers are fixed when "
    "compiling. Register it in __init__ with its final shape and dtype, or call the model once beforehand."
)


_UNSTEADY = (
    "this computes something else on each call, from a Python value such as a clock or a new random "
    "generator. Draw with torch.rand, or pass the value in as a tensor."
)


def check_repeatable(
    step: ModelRun,
    before: State,
    draws: Mapping[str, bytes],
    outcome: RunResult,
    outputs: Mapping[Port, fx.Node],
    tensors_of: Callable[[Any], list[Tensor]],
    always: bool,
) -> None:
    """Raise if a second call of `step`, which gave `outcome` in the state `before`, would differ.

    With `always`, check even a call that changed no state, since it may still read a clock. The nodes of the
    second call are removed from the recorder afterwards.
    """
    recorder, after = step.recorder, before.now()

    def refuse(message: str, path: str) -> NoReturn:
        raise refusal(after.origin(path), message.format(path=path))

    for path in differences(draws, before.draws(always)):
        refuse(_RANDOM, path)
    buffers = set(map(id, step.changed_buffers().values()))
    replaced = [path for path in after.replaced(before) if id(after.values[path]) not in buffers]
    changed = after.changes(before) + replaced + [path for path, _ in step.strays()]
    if not changed and not always:
        return
    first, write_count, stale = set(recorder.graph.nodes), len(recorder.writes), _varying(step, outputs)
    for path, tensor in step.strays():
        if tensor.requires_grad or recorder.node(tensor) in stale:
            refuse(_STRAY, path)
    forward = [node for port, node in outputs.items() if port.kind == "result"] + outcome.buffers
    forward += [node for _, node in recorder.writes if node in stale and info(node).origin.phase == "forward"]
    kept = {storage_id(tensor) for tensor in after.tensors.values() if isinstance(tensor, FakeTensor)}

    step.swap_in()
    again = step.run(backward=False)
    repeated = [*map(recorder.node, [*tensors_of(again.result), *again.exchanged]), *again.buffers]
    for path in after.now().changes(after):
        refuse(_CHANGING, path)
    varying = _varying(step, outputs)
    writes = [node for storage, node in recorder.writes[write_count:] if node in varying or storage in kept]
    old, new = _expressions(step, first, set()), _expressions(step, set(recorder.graph.nodes), stale)
    if [old[node] for node in forward] != [new[node] for node in repeated + writes]:
        if changed:
            refuse(_CARRIED, changed[0])
        known = set(old.values())
        novel = (node for node in body(recorder.graph) if node not in first and new[node] not in known)
        raise refusal(next((info(node).origin for node in novel), Origin()), _UNSTEADY)

    for node in reversed(recorder.graph.nodes):
        port = info(node).port
        if node not in first and not (port and port.kind == "constant"):
            recorder.graph.erase_node(node)
    del recorder.writes[write_count:]


def activations(step: ModelRun, outputs: Mapping[Port, fx.Node]) -> Callable[[Tensor], bool]:
    """Return a test for whether a traced tensor differs from call to call and is not the model's own."""
    varying = functools.cache(lambda: _varying(step, outputs))
    own = {id(fake) for port, fake in step.fakes_by_port.items() if port.kind != "input"}
    return lambda tensor: id(tensor) not in own and step.recorder.node(tensor) in varying()


def _varying(step: ModelRun, outputs: Mapping[Port, fx.Node]) -> set[fx.Node]:
    """The nodes whose values can differ from call to call."""
    varying: set[fx.Node] = set()
    for node in step.recorder.graph.nodes:
        port = info(node).port
        if port is None:
            varies = reads_operands(node) and not varying.isdisjoint(node.all_input_nodes)
        else:
            trains = port.kind == "param" and step.originals[port].requires_grad
            varies = trains or port.kind in ("input", "key") or port in outputs
        if varies:
            varying.add(node)
    return varying


def _expressions(step: ModelRun, nodes: set[fx.Node], stale: set[fx.Node]) -> dict[fx.Node, int]:
    """Hashes that are equal for forward nodes that apply the same ops to the same ports."""

    def leaf(node: fx.Node) -> Hashable | None:
        if node not in nodes or info(node).origin.phase == "backward":
            return id(node)
        if (port := info(node).port) is None:
            return None if reads_operands(node) else node_key(node, by_node(tensor_type))
        if port.kind != "constant":
            return port, node in stale
        with real_tensors():
            return constant_key(step.recorder.constants[port.name])

    return expression_digests(step.recorder.graph.nodes, leaf)
