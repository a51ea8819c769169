"""Where in the user's model each op, and each error, comes from."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType
from typing import NamedTuple

import torch
from torch import nn

from shardfx.compiler.capture.module_calls import FORWARD_CALL, forward_code
from shardfx.compiler.ir.graph import Origin, Phase
from shardfx.compiler.state.code import is_users
from shardfx.compiler.torch_private import MODULE_CALL, next_autograd_number, running_autograd_number


class _CallSite(NamedTuple):
    modules: tuple[str, ...] = ()
    file: str = ""
    line: int = 0
    is_users: bool = False


def _is_called_by_torch(frame: FrameType) -> bool:
    """Whether `nn.Module.__call__` is the caller, which spares reading the frame's variables."""
    return frame.f_back is not None and frame.f_back.f_code.co_filename == MODULE_CALL.co_filename


class Origins:
    """Follows a running model by reading Python's stack, as far out as the function `entry`.

    Forward hooks cannot stand in for that. While it compiles, torch skips them for a module that raises, as
    every module does that checkpointing stops early. Nor do they run for `module.forward(x)`.
    """

    def __init__(self, model: nn.Module, entry: CodeType) -> None:
        self.phase: Phase = "forward"
        self.latest = Origin()
        self._entry = entry
        self._names = {id(module): name for name, module in model.named_modules()}
        self._forwards = {id(code): code for code in map(forward_code, model.modules()) if code}
        self.unhooked: dict[str, Origin] = {}  # where the forward pass entered a module past any hooks
        self._calls: dict[FrameType | None, _CallSite] = {}
        self._by_line: dict[tuple[str, str, int], list[Origin]] = {}
        self._by_number: dict[int, Origin] = {}
        self._next_number = next_autograd_number()

    def release_frames(self) -> None:
        """Forget the cached frames, which would keep the user's batch and outputs alive."""
        self._calls.clear()

    def _site(self, frame: FrameType | None) -> _CallSite:
        """Return the call site of `frame`. The stack beyond the innermost module call is cached."""
        inner = []
        while frame is not None and frame.f_code is not self._entry and frame not in self._calls:
            inner.append((frame, frame.f_lineno))
            frame = frame.f_back
        return self._descend(self._calls.get(frame, _CallSite()), reversed(inner))

    def _descend(self, site: _CallSite, frames: Iterable[tuple[FrameType, int]]) -> _CallSite:
        """Extend `site` with the modules and the source line of `frames`.

        The line is the innermost one in the user's code or, if the model has only torch's modules, in a
        `forward`.
        """
        for frame, line in frames:
            code = frame.f_code
            if code is MODULE_CALL:
                if name := self._names.get(id(frame.f_locals["self"])):
                    site = site._replace(modules=(*site.modules, name))
                self._calls[frame] = site
            elif code is FORWARD_CALL:
                site = self._calls[frame] = self._entered(site, frame)
            elif id(code) in self._forwards and not _is_called_by_torch(frame):
                outer, site = site, self._entered(site, frame)
                if site is not outer and self.phase == "forward":
                    self.unhooked[site.modules[-1]] = self._place(outer)
            if is_users(frame.f_globals.get("__name__")):
                site = _CallSite(site.modules, code.co_filename, line, True)
            elif not site.is_users and code.co_name == "forward" and "torch" in code.co_filename:
                site = _CallSite(site.modules, code.co_filename, line)
        return site

    def _entered(self, site: _CallSite, frame: FrameType) -> _CallSite:
        """Add the module whose `forward` runs in `frame`, unless the call has entered it already."""
        name = self._names.get(id(frame.f_locals.get(frame.f_code.co_varnames[0])))
        return site._replace(modules=(*site.modules, name)) if name and name not in site.modules else site

    def _place(self, site: _CallSite, op: str = "") -> Origin:
        return Origin("forward", site.modules, op, site.file, site.line, self.latest.position + 1)

    def of_caller(self) -> Origin:
        return self._place(self._site(sys._getframe(1)))

    def of_autograd_number(self, number: int | None) -> Origin:
        return self.latest if number is None else self._by_number.get(number, self.latest)

    def here(self, op: str, operands: Sequence[torch.Tensor]) -> Origin:
        """The origin of the op that is being dispatched."""
        if self.phase == "forward":
            origin = self._place(self._site(sys._getframe(1)), op)
            self._by_line.setdefault((op, origin.file, origin.line), []).append(origin)
        else:
            origin = self.of_autograd_number(running_autograd_number())
            # The engine turns gradients off, and checkpointing turns them on to recompute.
            if torch.is_grad_enabled():
                origin = self._first_computed(self._place(self._site(sys._getframe(1)), op), origin)
            origin = Origin("backward", origin.modules, op, origin.file, origin.line, origin.position)
        self._claim_autograd_nodes(origin, any(operand.requires_grad for operand in operands))
        self.latest = origin
        return origin

    def _first_computed(self, repeat: Origin, asker: Origin) -> Origin:
        """Find the forward op that checkpointing repeats for `asker`. `repeat` lacks the outer modules."""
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
        """Record the origins of the autograd nodes created since the previous op.

        An op's node is created just before it runs, and the nodes of a write to a view just after.
        """
        stop = next_autograd_number()
        for number in range(self._next_number, stop):
            is_own = number == stop - 1 and (differentiable or not torch.is_grad_enabled())
            self._by_number[number] = origin if is_own else self.latest
        self._next_number = stop

    def of_error(self, error: BaseException) -> Origin:
        place = self._place(self._descend(_CallSite(), traceback.walk_tb(error.__traceback__)))
        return self.latest if self.phase == "backward" and not place.file else place
