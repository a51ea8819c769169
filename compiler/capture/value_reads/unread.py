"""What `.item()` gives in a trace, in place of a number."""

from __future__ import annotations

import functools
import operator
from typing import Any, NoReturn

from torch import Tensor

from shardfx.compiler.capture.constant_values import BRANCH
from shardfx.compiler.capture.errors import refusal
from shardfx.compiler.errors import CompileError
from shardfx.compiler.ir.graph import Origin


class Opaque:
    """A proxy for an unknown value, which raises when it is read. Slots hide its tensors from `flatten`."""

    __slots__ = ("message", "origin", "used")

    def __init__(self, origin: Origin, message: str | CompileError = BRANCH) -> None:
        self.origin, self.message, self.used = origin, message, False

    def refuse(self, *_: object) -> NoReturn:
        raise refusal(self.origin, self.message)

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __format__ = refuse


class Unread(Opaque):
    """A number that the model must compare, assert or use as a split's size before the run ends."""

    __slots__ = ("_all", "value")

    def __init__(self, value: Tensor, origin: Origin, everyone: list[Opaque]) -> None:
        super().__init__(origin)
        self.value, self._all = value, everyone
        everyone.append(self)

    def __bool__(self) -> bool:  # type: ignore[override]
        self.used = True
        return bool(self.value)

    def _compare(self, compare: Any, other: Any) -> Unread:
        self.used = True
        if isinstance(other, Unread):
            other.used, other = True, other.value
        return Unread(compare(self.value, other), self.origin, self._all)

    __lt__ = functools.partialmethod(_compare, operator.lt)
    __le__ = functools.partialmethod(_compare, operator.le)
    __eq__ = functools.partialmethod(_compare, operator.eq)
    __ne__ = functools.partialmethod(_compare, operator.ne)
    __ge__ = functools.partialmethod(_compare, operator.ge)
    __gt__ = functools.partialmethod(_compare, operator.gt)
