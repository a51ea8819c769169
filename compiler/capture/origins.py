"""Where in the user's model each op, and each error, comes from."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import nn

from shardfx.compiler.graph import Origin, Phase
from shardfx.compiler.torch_private import next_autograd_number, running_autograd_number

_NOT_THE_USERS = frozenset({"torch", "shardfx", *sys.stdlib_module_names})
_ENTRY = "shardfx.compiler.capture.step"  # the module that calls the model


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS


def _outwards(frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
    while frame is not None and frame.f_globals.get("__name__") != _ENTRY:
        yield frame, frame.f_lineno
        frame = frame.f_back


def _line(frames: Iterable[tuple[FrameType, int]]) -> tuple[str, int]:
    """The innermost line of the user's, or in a model made only of torch's modules, of a `forward`."""
    fallback = None
    for frame, line in frames:
        if is_users(frame):
            return frame.f_code.co_filename, line
        if fallback is None and frame.f_code.co_name == "forward" and "torch" in frame.f_code.co_filename:
            fallback = frame.f_code.co_filename, line
    return fallback or ("", 0)


class Origins:
    """Follows a running model. `enter` and `leave` must be its modules' hooks."""

    def __init__(self, model: nn.Module) -> None:
        self.names = {id(module): name for name, module in model.named_modules()}
        self.phase: Phase = "forward"
        self.latest = Origin()
        self._stack: list[str] = []
        self._by_line: dict[tuple[str, str, int], list[Origin]] = {}
        self._by_number: dict[int, Origin] = {}
        self._next_number = next_autograd_number()

    def enter(self, module: nn.Module, args: Any) -> None:
        self._stack.append(self.names[id(module)])

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._stack.pop()

    def of_autograd_number(self, number: int | None) -> Origin:
        return self.latest if number is None else self._by_number.get(number, self.latest)

    def here(self, op: str, differentiable: bool) -> Origin:
        """The origin of the op that is being dispatched."""
        if self.phase == "forward":
            found = Origin("forward", tuple(self._stack), op, *self._line(), self.latest.position + 1)
            self._by_line.setdefault((op, found.file, found.line), []).append(found)
        else:
            found = self.of_autograd_number(running_autograd_number())
            # The engine turns gradients off, and checkpointing turns them on to recompute.
            if torch.is_grad_enabled() or self._stack:
                found = self._first_computed(op, found)
            found = replace(found, phase="backward", op=op)
        self._claim_autograd_nodes(found, differentiable)
        self.latest = found
        return found

    def _line(self) -> tuple[str, int]:
        return _line(_outwards(sys._getframe()))

    def _first_computed(self, op: str, asker: Origin) -> Origin:
        """The forward op that a recomputed op repeats for the backward of `asker`."""
        stack = tuple(self._stack)
        candidates = [
            origin
            for origin in self._by_line.get((op, *self._line()), ())
            if origin.modules[len(origin.modules) - len(stack) :] == stack
        ]
        earlier = [origin for origin in candidates if origin.position <= asker.position]
        # A reentrant checkpoint asks from the place of its first op, and any other from that of its last.
        same_block = [origin for origin in earlier[-1:] + candidates if origin.block == asker.block]
        return (same_block or earlier[-1:] or candidates or [asker])[0]

    def _claim_autograd_nodes(self, origin: Origin, differentiable: bool) -> None:
        """An op's autograd node is made just before it runs, and those of a write to a view just after."""
        stop = next_autograd_number()
        for number in range(self._next_number, stop):
            is_own = number == stop - 1 and (differentiable or not torch.is_grad_enabled())
            self._by_number[number] = origin if is_own else self.latest
        self._next_number = stop

    def _place(self, frames: list[tuple[FrameType, int]]) -> Origin:
        selves = (self.names.get(id(frame.f_locals.get("self"))) for frame, _ in frames)
        module = next(filter(None, selves), "")
        file, line = _line(frames)
        return Origin(modules=(module,), file=file, line=line)

    def of_frame(self, frame: FrameType, line: int) -> Origin:
        return self._place([(frame, line), *_outwards(frame.f_back)])

    def of_error(self, error: BaseException) -> Origin:
        return self._place(list(traceback.walk_tb(error.__traceback__))[::-1])
