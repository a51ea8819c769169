"""Check that one trace can stand for every later call.

A call may change Python state, as when it fills a cache. Then a second call is traced on top of the first.
It must change nothing more, and must compute the same function of its own inputs as the first did.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

from torch import Tensor, fx

from shardfx.compiler.capture.origins import is_users
from shardfx.compiler.capture.refusals import refusal
from shardfx.compiler.capture.state import State
from shardfx.compiler.capture.step import Step
from shardfx.compiler.graph import Origin, Port, info
from shardfx.compiler.torch_private import real_tensors, storage_id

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


def check_repeatable(
    step: Step, before: State, outputs: Mapping[Port, fx.Node], tensors_of: Callable[[Any], list[Tensor]]
) -> None:
    """`step` has run once from the state `before`. Its recorder is left as that run left it."""
    recorder, after = step.recorder, State(step.model, step.loss)
    for path in after.drawn_from(before):
        raise refusal(_locate(step, before, lambda a, b: b.drawn_from(a)), _RANDOM.format(path=path))
    changed = after.changes(before) + [path for path in after.replaced(before) if "._buffers." not in path]
    if not changed:
        return
    first, write_count, first_inputs = (
        dict.fromkeys(recorder.graph.nodes),
        len(recorder.writes),
        step.stand_ins,
    )
    first_writes = _buffer_writes(step, 0)
    step.swap_in()
    result = step.run(backward=False).result
    for path in State(step.model, step.loss).changes(after):
        place = _locate(step, after, lambda a, b, path=path: path in b.changes(a))  # type: ignore[misc]
        raise refusal(place, _CHANGING.format(path=path))

    again = {Port("result", str(at)): tensor for at, tensor in enumerate(tensors_of(result))}
    again |= {Port("buffer", name): value for name, value in step.changed_buffers().items()}
    # What the first call was given is out of date in the second, unless nothing ever changes it.
    stale = {
        node
        for node in first
        if (port := info(node).port)
        and port.kind != "constant"
        and (port.kind in ("input", "key") or port in outputs or first_inputs[port].requires_grad)
    }
    forward = [node for port, node in outputs.items() if port.kind != "grad"] + first_writes
    repeated = [recorder.node(tensor) for tensor in again.values()] + _buffer_writes(step, write_count)
    if _expressions(step, forward, set()) != _expressions(step, repeated, stale):
        place = _locate(step, before, lambda a, b: changed[0] in b.changes(a) + b.replaced(a))
        raise refusal(place, _CARRIED.format(path=changed[0].replace("._buffers.", ".")))

    for node in reversed(recorder.graph.nodes):
        port = info(node).port
        if node not in first and not (port and port.kind == "constant"):
            recorder.graph.erase_node(node)
    del recorder.writes[write_count:]


def _buffer_writes(step: Step, start: int) -> list[fx.Node]:
    buffers = {storage_id(fake) for port, fake in step.stand_ins.items() if port.kind == "buffer"}
    writes = [node for storage, node in step.recorder.writes[start:] if storage in buffers]
    return [node for node in writes if info(node).origin.phase == "forward"]


def _expressions(step: Step, roots: Iterable[fx.Node], stale: set[fx.Node]) -> list[int]:
    """Hashes that are equal for nodes that apply the same ops to the same ports."""
    hashes: dict[fx.Node, Any] = {}
    for node in step.recorder.graph.nodes:
        port = info(node).port
        if port is None:
            hashes[node] = hash((node.target, repr(fx.map_arg((node.args, node.kwargs), hashes.__getitem__))))
        elif port.kind == "constant":
            value = step.recorder.constants[port.name]
            with real_tensors():
                hashes[node] = hash((value.shape, value.is_meta or repr(value.tolist())))
        else:
            hashes[node] = hash((port, node in stale))
    return [hashes[root] for root in roots]


def _locate(step: Step, start: State, happened: Callable[[State, State], Any]) -> Origin:
    """The line of the user's at which `happened` becomes true, in a call from the state `start`.

    A snapshot is too slow to take after every line, so this bisects over the lines' count.
    """
    low, high, place = 0, _run_watched(step, start, happened, -1)[0], Origin()
    while low < high:
        middle = (low + high) // 2
        _, found = _run_watched(step, start, happened, middle)
        low, high, place = (middle + 1, high, place) if found is None else (low, middle, found)
    return place


class _Stop(BaseException):
    """Ends a watched call. The model's own handlers do not catch it."""


def _run_watched(
    step: Step, start: State, happened: Callable[[State, State], Any], stop_at: int
) -> tuple[int, Origin | None]:
    """Count the user's lines as they end. Stop after line `stop_at`, giving its place if it has `happened`."""
    count, found = 0, None
    lines: dict[FrameType, int] = {}
    latest: tuple[FrameType, int] | None = None

    def watch(frame: FrameType, event: str, arg: Any) -> Any:
        nonlocal count, found, latest
        if event == "call" and not is_users(frame):
            return None
        if latest is not None:
            if count == stop_at:
                found = (
                    step.origins.of_frame(*latest) if happened(base, State(step.model, step.loss)) else None
                )
                raise _Stop
            count += 1
        lines[frame] = frame.f_lineno
        running: FrameType | None = frame.f_back if event == "return" else frame
        while running is not None and running not in lines:
            running = running.f_back
        latest = running and (running, lines[running])
        return watch

    start.restore()
    step.swap_in()
    base, previous = State(step.model, step.loss), sys.gettrace()
    sys.settrace(watch)
    try:
        step.run(backward=False)
    except _Stop:
        pass
    finally:
        sys.settrace(previous)
    return count, found
