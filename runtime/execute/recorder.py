"""Records what one rank does inside `sharded.profile()`: one span after another, and the tensors' lifetimes.

A span ends where the next begins, so each takes one reading of the clock. On a GPU that is a CUDA event on
the current stream, and the host waits for none of them until the profile ends.
"""

from __future__ import annotations

import itertools
import os
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from shardfx.compiler.ir.graph import Origin
from shardfx.compiler.ir.operands import tensors_in
from shardfx.compiler.ir.program import FusedKernel
from shardfx.compiler.torch_private import OpOverload, TorchDispatchMode

# Outside the compiled step, "check" is a wait in a consistency check, "compile" is shardfx's compiling and
# auditing, and "script" is everything else.
Kind = Literal["op", "start", "wait", "check", "compile", "script"]


class Span(NamedTuple):
    kind: Kind
    name: str  # an op with its pass, or a collective with its cause
    module: str
    line: str  # like model.py:12
    start_seconds: float
    seconds: float
    live_bytes: int  # of the step's tensors, at its end


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.origins: tuple[Origin, ...] = ()  # of the calls of the block that is running
        self.executables: dict[Any, Any] = {}  # by their executor
        self.functions: dict[Any, list[Any]] = {}  # each executor's blocks, with calls of this recorder
        self.op_counts = Counter[tuple[Any, str]]()  # by executor and pass
        self.measured_in: dict[Origin, str] = {}  # for a fused op, the module that its kernel counts for
        self._storages: dict[int, weakref.ref[Any]] = {}
        self._changes: list[tuple[str, int]] = []  # a module, and the bytes that it gains or loses
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()  # so that the ranks' traces start together
        self._ends: list[tuple[Kind, Origin | str, Any, int]] = []
        self.end_span("script", "")

    def end_span(self, kind: Kind, what: Origin | str) -> None:
        now: Any = time.perf_counter()
        if self._device.type == "cuda":
            now = torch.cuda.Event(enable_timing=True)
            now.record(torch.cuda.current_stream(self._device))
        self._ends.append((kind, what, now, len(self._changes)))

    def track(self, values: Any, module: str) -> None:
        """Count the memory of these tensors for `module` until it is freed, unless it is counted already."""
        for tensor in tensors_in(values):
            if type(tensor) is Tensor and tensor.device == self._device and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                if id(storage) not in self._storages:
                    self._storages[id(storage)] = weakref.ref(storage, self._on_free(storage, module))
                    self._changes.append((module, storage.nbytes()))

    def _on_free(self, storage: torch.UntypedStorage, module: str) -> Callable[[Any], None]:
        key, change, storages, changes = (
            id(storage),
            (module, -storage.nbytes()),
            self._storages,
            self._changes,
        )

        def freed(_: Any) -> None:
            del storages[key]
            changes.append(change)

        return freed

    def after_op(self, index: int, result: Any) -> None:
        origin = self.origins[index]
        if origin.fused:
            shared = set(origin.modules).intersection(*(part.modules for part in origin.fused))
            modules = filter(shared.__contains__, origin.modules)
            origin, parts = replace(origin, modules=tuple(modules), op="fused kernel", fused=()), origin.fused
            for part in parts:
                self.measured_in.setdefault(part, origin.module)
        self.track(result, origin.module)
        self.end_span("op", origin)

    def run_fused(self, index: int, kernel: FusedKernel, operands: list[Tensor]) -> Any:
        """Run a compiled region. The custom ops that it calls get spans of their own."""
        custom: defaultdict[Any, deque[Origin]] = defaultdict(deque)
        for op, origin in zip(kernel.ops, self.origins[index].fused, strict=True):
            if isinstance(op, OpOverload) and op.namespace != "aten":
                custom[op].append(origin)
        if not custom:
            return kernel.consume(operands)

        def call(op: Any, args: Any, kwargs: Any) -> Any:
            if not custom.get(op):
                return op(*args, **kwargs)
            self.after_op(index, None)
            result, origin = op(*args, **kwargs), custom[op].popleft()
            self.measured_in[origin] = origin.module
            self.end_span("op", origin)
            return result

        with _Calling(call):
            return kernel.consume(operands)

    def waiting_in(self, exchange: Callable[..., Any]) -> Callable[..., Any]:
        """Return `exchange`, which carries a consistency check's messages, with a span around it."""

        def timed(*args: Any) -> Any:
            # Right after its own audit, a rank waits for those of the others.
            kind: Kind = "compile" if self._ends[-1][0] == "compile" else "check"
            self.end_span("script", "")
            result = exchange(*args)
            self.end_span(kind, "")
            return result

        return timed

    def spans(self) -> Iterator[Span]:
        """End the last span, and yield all of them. The host waits for the GPU."""
        self.end_span("script", "")
        self.functions.clear()  # which refer to this object
        if on_gpu := self._device.type == "cuda":
            self._ends[-1][2].synchronize()
        live, start = [0, *itertools.accumulate(nbytes for _, nbytes in self._changes)], 0.0
        for (_, _, before, _), (kind, what, now, changes) in itertools.pairwise(self._ends):
            seconds = before.elapsed_time(now) / 1e3 if on_gpu else now - before
            if isinstance(what, Origin):
                line = f"{os.path.basename(what.file)}:{what.line}" if what.file else ""
                yield Span(
                    kind, f"{what.op} ({what.phase})", what.module, line, start, seconds, live[changes]
                )
            else:
                yield Span(kind, what, "", "", start, seconds, live[changes])
            start += seconds

    def bytes_at_peak(self) -> Counter[str]:
        """Return what was alive at the peak, by module."""
        live = [0, *itertools.accumulate(nbytes for _, nbytes in self._changes)]
        totals = Counter[str]()
        for module, nbytes in self._changes[: live.index(max(live))]:
            totals[module] += nbytes
        return +totals


class _Calling(TorchDispatchMode):
    def __init__(self, call: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call = call

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(op, args, kwargs or {})
