"""Where in the user's model each op, and each error, comes from."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import CodeType, FrameType

import torch
from torch import nn

from shardfx.compiler.ir.graph import Origin, Phase
from shardfx.compiler.torch_private import MODULE_CALL, next_autograd_number, running_autograd_number

_NOT_THE_USERS = frozenset({"torch", "shardfx", *sys.stdlib_module_names})


def is_users(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS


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
    """Follows a running model by reading Python's stack, as far out as the function `entry`."""

    def __init__(self, model: nn.Module, entry: CodeType) -> None:
        self.phase: Phase = "forward"
        self.latest = Origin()
        self._entry = entry
        self._names = {id(module): name for name, module in model.named_modules()}
        self._by_line: dict[tuple[str, str, int], list[Origin]] = {}
        self._by_number: dict[int, Origin] = {}
        self._next_number = next_autograd_number()

    def _outwards(self, frame: FrameType | None) -> Iterator[tuple[FrameType, int]]:
        while frame is not None and frame.f_code is not self._entry:
            yield frame, frame.f_lineno
            frame = frame.f_back

    def _place(self, frames: Sequence[tuple[FrameType, int]], op: str = "") -> Origin:
        called = (frame.f_locals["self"] for frame, _ in reversed(frames) if frame.f_code is MODULE_CALL)
        modules = tuple(filter(None, (self._names.get(id(module)) for module in called)))
        return Origin("forward", modules, op, *_line(frames), self.latest.position + 1)

    def of_autograd_number(self, number: int | None) -> Origin:
        return self.latest if number is None else self._by_number.get(number, self.latest)

    def here(self, op: str, operands: Sequence[torch.Tensor]) -> Origin:
        """The origin of the op that is being dispatched."""
        if self.phase == "forward":
            found = self._place(list(self._outwards(sys._getframe())), op)
            self._by_line.setdefault((op, found.file, found.line), []).append(found)
        else:
            found = self.of_autograd_number(running_autograd_number())
            # The engine turns gradients off, and checkpointing turns them on to recompute.
            if torch.is_grad_enabled():
                found = self._first_computed(self._place(list(self._outwards(sys._getframe())), op), found)
            found = replace(found, phase="backward", op=op)
        self._claim_autograd_nodes(found, any(operand.requires_grad for operand in operands))
        self.latest = found
        return found

    def _first_computed(self, repeat: Origin, asker: Origin) -> Origin:
        """The forward op that is repeated for the backward of `asker`. `repeat` lacks the outer modules."""
        candidates = [
            origin
            for origin in self._by_line.get((repeat.op, repeat.file, repeat.line), ())
            if origin.modules[len(origin.modules) - len(repeat.modules) :] == repeat.modules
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

    def of_frame(self, frame: FrameType, line: int) -> Origin:
        return self._place([(frame, line), *self._outwards(frame.f_back)])

    def of_error(self, error: BaseException) -> Origin:
        place = self._place(list(traceback.walk_tb(error.__traceback__))[::-1])
        return self.latest if self.phase == "backward" and not place.file else place
